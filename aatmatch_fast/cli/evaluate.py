"""`aatmatch evaluate`."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from aatmatch_fast.cli import hints
from aatmatch_fast.cli.flags import Device
from aatmatch_fast.terminal import command, visible


def evaluate(
    run: Annotated[Path, Argument(help="A finished run's folder.")],
    data: Annotated[str | None, Argument(help="The data to score. By default, the run's own test images.")] = None,
    device: Device = "auto",
) -> None:
    """Print a run's error rate, and its recall on each class."""
    from aatmatch_fast.inference import evaluation
    from aatmatch_fast.inference.uncertainty import error_text

    scores = evaluation.evaluate(run, data, device=device, quiet=True)
    print(f"error {error_text(scores.error, scores.interval)} on {len(scores.labels)} images")
    print(f"balanced {error_text(scores.balanced_error, scores.balanced_interval)}")
    for name, recall, interval in zip(scores.classes, scores.recall, scores.recall_intervals, strict=True):
        if recall is not None:
            print(f"{recall:6.1f}% recall {f'({interval})':>18}  {visible(name)}")
    if scores.warning:
        print(visible(f"Warning: {scores.warning}"))
    hints.next_step(f"classify new images: {command('predict', run, 'IMAGES', '--sort-into', 'sorted')}")
