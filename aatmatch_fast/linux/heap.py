"""Keeps a CPU step from paying page faults for its views, activations and gradients."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

from aatmatch_fast import linux

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4


@contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """Make glibc's `malloc` reuse large freed blocks, and afterwards give them back to the system."""
    if not linux.PRESENT:
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)
    try:
        yield
    finally:
        # glibc no longer adapts its thresholds once one was set. These are the highest that it would adapt to.
        libc.mallopt(_M_MMAP_MAX, 65536)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 64 << 20)
        libc.malloc_trim(0)
