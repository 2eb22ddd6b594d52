"""Keeps torch's CPU threads from spinning on cores that they have to share.

Between two ops an OpenMP thread spins for some milliseconds before it sleeps. That is fastest on idle cores, but on a
shared one it keeps out the very thread that it waits for. Nothing here lets the load change the number of threads,
since a run's bits depend on that.
"""

import ctypes
import logging
import math
import os
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from aatmatch_fast import linux
from aatmatch_fast.linux import cgroups

_LOOK_SECONDS = 0.25
_PATIENCE_SECONDS = 5.0
_SMALL_SHORTFALL, _LARGE_SHORTFALL = 0.25, 0.5  # In cores. The kernel counts in 10 ms, so a look can be 0.16 off.

_managed = _told = False


class Cores:
    """What other programs and a quota leave to this process."""

    def __init__(self, root: Path = Path("/")) -> None:
        self._root, self._quota = root, cgroups.cpu_limit(root)
        self._last = self._read()

    def left(self) -> float:
        """How many cores, on average since the last call."""
        before, self._last = self._last, self._read()
        (began, own_before, busy_before), (now, own, busy) = before, self._last
        allowed = linux.allowed_cpus()
        others = sum(busy[cpu] - busy_before[cpu] for cpu in allowed & busy.keys() & busy_before.keys())
        others -= own - own_before
        return min(len(allowed) - max(others, 0) / (now - began), self._quota)

    def _read(self) -> tuple[float, float, dict[int, float]]:
        """The time, this process's CPU time, and the time that each core has spent on any process."""
        lines = map(str.split, (self._root / "proc/stat").read_text().splitlines()[1:])
        ticks = {int(name[3:]): sum(map(int, times[:3])) for name, *times in lines if name.startswith("cpu")}
        busy = {cpu: count / os.sysconf("SC_CLK_TCK") for cpu, count in ticks.items()}
        return time.monotonic(), time.process_time(), busy


@contextmanager
def managed() -> Iterator[None]:
    """For the command line, which owns its process. Enter it before torch is imported."""
    global _managed
    if not linux.PRESENT:
        yield
        return
    cpus, quota = len(linux.allowed_cpus()), cgroups.cpu_limit()
    if quota < cpus:
        os.environ.setdefault("OMP_NUM_THREADS", str(math.ceil(quota)))
    done = threading.Event()
    watcher = threading.Thread(target=_watch, args=(Cores(), cpus, done), name="aatmatch-cores", daemon=True)
    _managed = True
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()
        _managed = False


def _watch(cores: Cores, cpus: int, done: threading.Event) -> None:
    while not done.wait(_LOOK_SECONDS):
        if _shortfall(cores.left()) > _SMALL_SHORTFALL:
            with brief_spins(cpus):
                while not done.wait(4 * _LOOK_SECONDS) and _shortfall(cores.left()) > _SMALL_SHORTFALL:
                    pass


@contextmanager
def brief_spins(cpus: int) -> Iterator[None]:
    """Make torch's threads sleep almost at once, in a process that began with this many CPUs.

    libgomp reads its wait policy only as it loads. But it spins 100 times, and not 300,000, while it has more threads
    than CPUs: see GOMP_SPINCOUNT in its manual. So a spare thread starts a team, which sleeps until that thread ends.
    """
    libraries = ctypes.CDLL(sys.modules["torch._C"].__file__)
    with ThreadPoolExecutor(1, "aatmatch-spare") as spare:
        spare.submit(libraries.GOMP_parallel, libraries.sched_yield, None, cpus + 1, 0).result()
        yield


class SlowdownNotice:
    """Tells a Python program, once, that its spinning threads are slowing it. It owns them, so they are left alone."""

    def __init__(self) -> None:
        self._cores, self._since = Cores(), time.monotonic()

    def check(self) -> None:
        global _told
        if _managed or _told or time.monotonic() - self._since < _PATIENCE_SECONDS:
            return
        left, self._since = self._cores.left(), time.monotonic()
        if (missing := _shortfall(left)) >= _LARGE_SHORTFALL:
            _told = True
            logging.getLogger(__name__).warning(
                f"Training is being slowed, perhaps many times over: torch's {left + missing:.0f} threads spin while "
                f"they wait, and other programs or a CPU quota leave them {left:.1f} cores. "
                "Start Python with OMP_WAIT_POLICY=PASSIVE, or with a lower OMP_NUM_THREADS."
            )


def _shortfall(cores: float) -> float:
    """How many cores the spinning threads lack. A wait policy that the user chose stands."""
    count = getattr(sys.modules.get("torch"), "get_num_threads", None)  # The command may not have imported it yet.
    if count is None or count() == 1 or "OMP_WAIT_POLICY" in os.environ or "GOMP_SPINCOUNT" in os.environ:
        return 0.0
    return count() - cores
