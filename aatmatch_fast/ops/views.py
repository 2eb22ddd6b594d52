"""Weak and strong views of uint8 images. `csrc/views/plan.h` declares the same records for C++."""

from enum import IntEnum

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from aatmatch_fast.ops.library import fake, native

OPERATIONS_PER_VIEW = 3
BLEND_ONE = 256
AFFINE_ONE = 2**16
CUTOUT_LEVEL = 128


class Kind(IntEnum):
    """What an operation does. Pillow defines each one."""

    IDENTITY = 0
    AUTOCONTRAST = 1
    EQUALIZE = 2
    BRIGHTNESS = 3
    COLOR = 4
    CONTRAST = 5
    SHARPNESS = 6
    POSTERIZE = 7
    SOLARIZE = 8
    AFFINE = 9


OPERATION_RECORD = np.dtype([("kind", np.int32), ("amount", np.int32), ("affine", np.int32, (2, 3))])
"""`amount` is posterize's bits, solarize's threshold, or a factor of at most `BLEND_ONE`.

Output pixel (x, y) of an affine operation is input pixel `affine @ (x, y, 1) // AFFINE_ONE`, or black.
"""

VIEW_RECORD = np.dtype(
    [
        *[(name, np.int32) for name in ("image", "flip", "shift_x", "shift_y")],
        ("operations", np.int32, (OPERATIONS_PER_VIEW,)),
        *[(name, np.int32) for name in ("cutout_x", "cutout_y", "cutout_side")],
    ]
)
"""The stages of a view, in order. `operations` are rows of the table; the cutout is placed by its corner."""


def as_words(records: NDArray[np.void]) -> Tensor:
    """Contiguous records as the int32 tensor that `make_views` takes, in the same memory."""
    return torch.from_numpy(records[..., None].view(np.int32))


def make_views(images: Tensor, plan: Tensor, operations: Tensor, channels_last: bool = False) -> Tensor:
    """Flip, shift, transform and cut out images as a plan says, in one launch.

    Args:
        images: uint8 [N, height, width, 1 or 3].
        plan: A `VIEW_RECORD` for each view, through `as_words`.
        operations: The `OPERATION_RECORD`s that the plan points to, through `as_words`.
        channels_last: The memory format of the result.

    Returns:
        float32 [views, channels, height, width] in [0, 1], equal to Pillow's pixels divided by 255.
    """
    return native.make_views.default(images, plan, operations, channels_last)


@fake("make_views")
def _(images: Tensor, plan: Tensor, operations: Tensor, channels_last: bool) -> Tensor:
    _, height, width, channels = images.shape
    return torch.empty(
        (plan.shape[0], channels, height, width),
        dtype=torch.float32,
        device=images.device,
        memory_format=torch.channels_last if channels_last else torch.contiguous_format,
    )
