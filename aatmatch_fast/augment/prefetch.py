"""Reading ahead of the steps."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, TypeVar

import torch

T = TypeVar("T")

STEPS_AHEAD = 2


class Prefetcher(Generic[T]):
    """Reads the inputs of the coming steps in a thread.

    `job_for(step)` runs in the caller's thread, and the job that it returns in the other. A job makes no CUDA
    call, since one would break a graph capture in progress.
    """

    def __init__(self, job_for: Callable[[int], Callable[[], T]], device: torch.device) -> None:
        self._job_for = job_for
        self._device = device
        self._thread = ThreadPoolExecutor(1, "aatmatch-prefetch")
        self._jobs: dict[int, Future[T]] = {}
        self._queued_work: deque[torch.cuda.Event] = deque()

    def take(self, step: int) -> T:
        wanted = range(step, step + 1 + STEPS_AHEAD)
        for passed in [other for other in self._jobs if other not in wanted]:
            self._jobs.pop(passed).cancel()
        for coming in wanted:
            if coming not in self._jobs:
                self._jobs[coming] = self._thread.submit(self._job_for(coming))
        if self._device.type == "cuda":
            # Each step that waits on the GPU holds its input's memory, so the host may lead by only a few.
            self._queued_work.append(torch.cuda.current_stream(self._device).record_event())
            if len(self._queued_work) > STEPS_AHEAD:
                self._queued_work.popleft().synchronize()
        return self._jobs[step].result()

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
        self._jobs.clear()
