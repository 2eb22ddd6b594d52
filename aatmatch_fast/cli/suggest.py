"""`aatmatch suggest`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from aatmatch_fast.cli import hints
from aatmatch_fast.config.options import parse_assignments
from aatmatch_fast.terminal import command, visible


def suggest(
    data: Annotated[str, Argument(help="A folder of images, with or without labels, or a table such as labels.csv.")],
    count: Annotated[int, Option(help="How many to pick. Twice the number of classes is a good start.")] = 20,
    out: Annotated[Path, Option(metavar="FILE.csv", help="The table to fill in.")] = Path("labels.csv"),
    copy_to: Annotated[Path | None, Option(metavar="FOLDER", help="Also copy the picks here.")] = None,
    random: Annotated[bool, Option("--random", help="Draw a sample to validate on, for an unbiased error.")] = False,
    ignore_folders: Annotated[bool, Option("--ignore-folders", help="The subfolders are not classes.")] = False,
    sheet: Annotated[Path | None, Option(metavar="FILE.png", help="The contact sheet. By default, by --out.")] = None,
    model: Annotated[str | None, Option(help="A pretrained network, as for train.")] = None,
    weights: Annotated[Path | None, Option(help="A file with the pretrained weights of the --model.")] = None,
    image_size: Annotated[int | None, Option(help="The side that images are resized to.")] = None,
    device: Annotated[str | None, Option(help="auto (the default), cpu, cuda or cuda:N.")] = None,
    seed: Annotated[int | None, Option(help="Decides the sample of --random.")] = None,
    set: Annotated[list[str] | None, Option(metavar="SECTION.KEY=VALUE", help="Any setting. Repeatable.")] = None,
) -> None:
    """Pick the images that are most worth labeling next."""
    from aatmatch_fast.data.listing import counted
    from aatmatch_fast.runs import suggestion

    def say(line: str) -> None:
        print(visible(line), flush=True)

    found = suggestion.suggest(
        data,
        count,
        out,
        copy_to=copy_to,
        sheet=sheet,
        random=random,
        ignore_folders=ignore_folders,
        say=say,
        settings=parse_assignments(set or []),
        model=model,
        weights=weights,
        image_size=image_size,
        device=device,
        seed=seed,
    )
    say(f"Round {found.round}: fill in the label of the first {counted(len(found.paths), 'row')} of {out}")
    say(f"The pictures are in {found.sheet}")
    if copy_to is not None and found.class_home is not None:
        home = found.class_home / "CLASS"
        say(f"Or drag the copies from {copy_to} into a folder for each class, {home}, and give {data} as the data.")
    elif copy_to is not None:
        say(f"The copies in {copy_to} are numbered as the rows.")
    # With the same flags, the next command finds these features in the cache.
    flags = hints.as_flags({"model": model, "weights": weights, "image_size": image_size, "device": device, "set": set})
    train, more = command("train", out, *flags), command("suggest", out, *flags, "--out", out)
    hints.next_step(f"with the labels filled in, {train}, or for more picks: {more}")
