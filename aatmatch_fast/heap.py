"""Keeps a CPU step from paying page faults for its views and activations."""

import ctypes
from functools import cache

LARGE_BYTES = 8 * 2**20
"""With tensors of this size, glibc gives a step's memory back to the system and faults it in again."""

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


@cache
def keep_freed_memory() -> None:
    """Make `malloc` reuse freed memory, and not return it to the system, for the rest of the process."""
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_MMAP_MAX, 0)
    mallopt(_M_TRIM_THRESHOLD, -1)
