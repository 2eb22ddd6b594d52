"""`aatmatch predict`."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from aatmatch_fast.cli import hints
from aatmatch_fast.cli.flags import Device
from aatmatch_fast.errors import InputError
from aatmatch_fast.inference.output import Output


def predict(
    run: Annotated[Path, Argument(help="A finished run's folder.")],
    images: Annotated[list[Path], Argument(help="Image files, or folders to search for them.")],
    out: Annotated[
        str | None, Option(metavar="FILE", help="The CSV file to write. By default the rows are printed.")
    ] = None,
    least_confident_first: Annotated[
        bool, Option("--least-confident-first", help="Start with the images that are most worth labeling.")
    ] = False,
    sort_into: Annotated[
        Path | None, Option(metavar="FOLDER", help="Copy each image into a subfolder for its class.")
    ] = None,
    link: Annotated[bool, Option("--link", help="With --sort-into, make symbolic links and no copies.")] = False,
    device: Device = "auto",
) -> None:
    """Classify images, into the columns path, prediction, confidence, runner_up and strangeness."""
    from aatmatch_fast.data.listing import counted, some
    from aatmatch_fast.data.progress import with_progress
    from aatmatch_fast.data.walk import find_images
    from aatmatch_fast.hardware import find_device
    from aatmatch_fast.inference import predict as inference
    from aatmatch_fast.inference import sorting
    from aatmatch_fast.inference.model_file import load_model
    from aatmatch_fast.terminal import visible

    output = None if out is None else Output(out, inference.is_prediction_file)
    if sort_into is not None:
        sorting.check_sort_folder(sort_into)
    elif link:
        raise InputError("--link goes with --sort-into.")
    if output is not None and output.path.parent.resolve() != Path.cwd():
        images = [path.absolute() for path in images]  # A table's relative paths start from its own folder.
    paths, notes = find_images(images)
    model = load_model(run)
    model.classifier.to(find_device(device))
    for note in notes:
        print(visible(note), file=sys.stderr)
    unreadable = 0

    def reported(row: inference.Prediction) -> inference.Prediction:
        nonlocal unreadable
        if row.error:
            unreadable += 1
            print(visible(f"Cannot read {row.path}: {row.error}"), file=sys.stderr)
        return row

    rows = map(reported, with_progress(inference.predict(model, paths), len(paths), "Predicting"))
    predictions = inference.least_confident_first(rows) if least_confident_first else list(rows)
    text = inference.csv_text(predictions)
    if unreadable == len(paths):
        raise InputError("No image could be read.")
    try:
        if sort_into is not None:
            done = sorting.sort_into(sort_into, predictions, model.classes, link=link)
            before = f", beside {done.present:,} that were there already" * bool(done.present)
            print(visible(f"Sorted {counted(done.added, 'image')} into {sort_into}{before}"))
            if left := [str(path) for path in done.elsewhere]:
                where = f"in the folder of another class than is predicted now: {some(left)}"
                print(visible(f"Left {counted(len(left), 'image')} {where}. A new folder gets all."), file=sys.stderr)
    finally:  # A fault in the sorting must not cost the predictions.
        if output is not None:
            output.write(text)
            print(f"Wrote {counted(len(paths), 'row')} to {out}")
    if output is None and sort_into is None:
        print(*map(visible, text.removesuffix("\r\n").split("\r\n")), sep="\n")
    if unreadable:
        print(f"No prediction for {counted(unreadable, 'image')} that cannot be read.", file=sys.stderr)
    if sort_into is not None:
        hints.next_step(f"look through {sort_into}. Label the mistakes in your own data, and train again.")
    elif out is not None:
        hints.next_step(f"add a column called label to {out}, fill in some rows, and train on that table.")
    else:
        hints.next_step("add --sort-into FOLDER for a folder of each class, or --out FILE.csv for a table.")
