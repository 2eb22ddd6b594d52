"""Room for many tensors in one allocation, so that one collective can carry them all."""

from collections.abc import Sequence
from itertools import accumulate

from torch import Tensor

ALIGNMENT = 4  # In elements. A kernel moves 16 bytes at a time where it can.


class FlatBuffer:
    """`data` is zero at first. `views` are parts of it, with the shapes and strides of the dense tensors `like`."""

    def __init__(self, like: Sequence[Tensor]) -> None:
        *offsets, size = accumulate((t.numel() + -t.numel() % ALIGNMENT for t in like), initial=0)
        self.data = like[0].new_zeros(size)
        self.views = [
            self.data.as_strided(t.shape, t.stride(), offset) for t, offset in zip(like, offsets, strict=True)
        ]
