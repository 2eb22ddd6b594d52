"""`aatmatch export`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from aatmatch_fast.cli import hints


def export(
    run: Annotated[Path, Argument(help="A finished run's folder.")],
    out: Annotated[str, Option(metavar="FILE", help="FILE.onnx for ONNX, or FILE.pt2 for torch.export.")],
) -> None:
    """Write a run's model as one file that runs without this package."""
    from aatmatch_fast.inference import export as inference
    from aatmatch_fast.inference.model_file import load_model

    model = load_model(run)
    inference.export(model, out)
    format = model.format
    print(
        f"Wrote {out}. It takes float32 pixels in [0, 1], shaped [batch, {format.channels}, {format.height}, "
        f"{format.width}], and gives the probabilities of {len(model.classes)} classes."
    )
    loader = "onnxruntime.InferenceSession" if out.lower().endswith(".onnx") else "torch.export.load"
    hints.next_step(f"open it with {loader}({out!r}).")
