"""Keeps a CPU step from paying page faults for its views, activations and gradients."""

import ctypes
from functools import cache

import torch

_LARGE_BYTES = 8 * 2**20
"""With tensors of this size, glibc gives a step's memory back to the system and faults it in again."""

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def expect_each_step(size: int, device: torch.device) -> None:
    """Say that a step allocates and frees a block of this many bytes."""
    if size >= _LARGE_BYTES and device.type == "cpu":
        _keep_freed_memory()


@cache
def _keep_freed_memory() -> None:
    """Make `malloc` reuse freed memory, and not return it to the system, for the rest of the process."""
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_MMAP_MAX, 0)
    mallopt(_M_TRIM_THRESHOLD, -1)
