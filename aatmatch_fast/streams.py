"""Independent work on several CUDA streams. A captured graph keeps the branches."""

from collections.abc import Callable
from functools import cache
from itertools import count

import torch
from torch import Tensor

_STREAMS = 8

type Results = Tensor | tuple[Tensor, ...]


def at_once[T: Results](task: Callable[[], T]) -> Callable[[], T]:
    """As `Branches.start`, with no stream of its own."""
    result = task()
    return lambda: result


class Branches:
    """One step's. Each step must start its tasks in the same order, since libraries keep a workspace per stream."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._started = device, count()

    def start[T: Results](self, task: Callable[[], T]) -> Callable[[], T]:
        """Launch the task behind the work so far, and give a function that waits for its result.

        Until that is called, the task's inputs must stay alive, and nothing else may use what it writes. Its backward
        pass runs on its stream too.
        """
        if self._device.type != "cuda":
            return at_once(task)
        branch = _streams(self._device)[next(self._started) % _STREAMS]
        branch.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(branch):
            result = task()

        def wait() -> T:
            (current := torch.cuda.current_stream(self._device)).wait_stream(branch)
            for tensor in [result] if isinstance(result, Tensor) else result:
                tensor.record_stream(current)
            return result

        return wait


@cache
def _streams(device: torch.device) -> list[torch.cuda.Stream]:
    return [torch.cuda.Stream(device) for _ in range(_STREAMS)]
