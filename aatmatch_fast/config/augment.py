"""The `[augment]` section."""

from typing import Literal, get_args

from pydantic import Field

from aatmatch_fast.config.section import Section

Operation = Literal[
    "identity",
    "autocontrast",
    "equalize",
    "brightness",
    "color",
    "contrast",
    "sharpness",
    "posterize",
    "solarize",
    "rotate",
    "shear_x",
    "shear_y",
    "translate_x",
    "translate_y",
]


class AugmentSettings(Section):
    pipeline: Literal["native", "dali"] = "native"
    """What makes the views. The two differ a little in their pixels."""
    flip: bool = True
    """Mirror half of the views. Turn it off where direction is the class."""
    shift: float = Field(0.125, ge=0, le=0.5)
    """The largest shift of a view, as a share of the side."""
    operations: tuple[Operation, ...] = get_args(Operation)
    """The operations that a strong view draws from."""
    cutout: float = Field(0.5, ge=0, le=1)
    """The largest side of a strong view's grey square, as a share of the image's."""
    balance_classes: bool = False
    """Draw each class equally often in the labeled batch."""
    storage: Literal["auto", "memory", "disk"] = "auto"
    """Where the native pipeline keeps decoded images. `auto` goes by free memory. The views are the same."""
    scratch_folder: str = "/var/tmp"
    """The folder for decoded images that are kept on disk."""
