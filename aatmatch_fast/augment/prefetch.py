"""Reading ahead of the steps."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from aatmatch_fast.host_lead import HostLead

STEPS_AHEAD = 2


class Prefetcher[T]:
    """Reads the inputs of the coming steps in a thread.

    `job_for(step)` runs in the caller's thread, and the job that it returns in the other. A job makes no CUDA
    call, since one would break a graph capture in progress.
    """

    def __init__(self, job_for: Callable[[int], Callable[[], T]], device: torch.device) -> None:
        self._job_for = job_for
        self._thread = ThreadPoolExecutor(1, "aatmatch-prefetch")
        self._jobs: dict[int, Future[T]] = {}
        self._lead = HostLead(device)

    def take(self, step: int) -> T:
        wanted = range(step, step + 1 + STEPS_AHEAD)
        for passed in [other for other in self._jobs if other not in wanted]:
            self._jobs.pop(passed).cancel()
        for coming in wanted:
            if coming not in self._jobs:
                self._jobs[coming] = self._thread.submit(self._job_for(coming))
        self._lead.add_step(most=STEPS_AHEAD)  # Each step that waits on the GPU holds its input's memory.
        return self._jobs[step].result()

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
        self._jobs.clear()
