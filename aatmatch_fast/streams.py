"""Independent work on several CUDA streams. A captured graph keeps the branches."""

from collections.abc import Callable, Sequence
from functools import cache

import torch

_STREAMS = 8


def side_by_side[T](device: torch.device, tasks: Sequence[Callable[[], T]]) -> list[T]:
    """The tasks' results. On a GPU their kernels may overlap, so no task may write what another uses.

    Memory that a task takes goes back to its stream, whose next use again waits for the caller's stream first.
    """
    if device.type != "cuda":
        return [task() for task in tasks]
    current = torch.cuda.current_stream(device)
    branches = _branches(device)[: len(tasks)]
    for branch in branches:
        branch.wait_stream(current)
    results = []
    try:
        for i, task in enumerate(tasks):
            with torch.cuda.stream(branches[i % len(branches)]):
                results.append(task())
    finally:
        for branch in branches:
            current.wait_stream(branch)
    return results


@cache
def _branches(device: torch.device) -> list[torch.cuda.Stream]:
    """Always the same ones, since libraries set up their workspaces per stream."""
    return [torch.cuda.Stream(device) for _ in range(_STREAMS)]
