"""Keeps a CPU step from paying page faults for its views and activations."""

import ctypes
from functools import cache

MAPPED_BYTES = 32 * 2**20
"""glibc maps an allocation of this size afresh each time, and unmaps it when it is freed."""

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


@cache
def keep_freed_memory() -> None:
    """Make `malloc` reuse freed memory, and not return it to the system, for the rest of the process."""
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_MMAP_MAX, 0)
    mallopt(_M_TRIM_THRESHOLD, -1)
