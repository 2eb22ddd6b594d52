"""A run's place in its plan."""

from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from aatmatch_fast.augment.batch import Batch
from aatmatch_fast.augment.plan import Plan
from aatmatch_fast.ops.views import as_words

_VIEWS_PER_CHUNK = 2**15  # Enough to hide the cost of NumPy's calls, and few enough to stay in the cache.
_MOST_STEPS_PER_CHUNK = 256


class Cursor:
    """Draws the plan a chunk of steps at a time, and keeps the current chunk on the device.

    A refill is queued on the stream of the steps, behind those that still read the old chunk. Its source is
    pinned memory, which torch does not reuse until the copy is done. So the host never waits.
    """

    def __init__(self, plan: Plan, device: torch.device) -> None:
        self.plan = plan
        self.device = device
        self.chunk_steps = steps = min(max(_VIEWS_PER_CHUNK // sum(plan.view_rows), 1), _MOST_STEPS_PER_CHUNK)
        # Two, because a prefetching feed reads into the next chunk while the steps are in this one.
        self._chunk = lru_cache(2)(lambda number: plan.draw(number * steps, steps))
        self._loaded = 0
        self._views, self._targets = (part.to(device, copy=True) for part in self._tensors(0))

    def move_to(self, step: int) -> None:
        number = step // self.chunk_steps
        if number != self._loaded:
            for buffer, part in zip((self._views, self._targets), self._tensors(number), strict=True):
                buffer.copy_(part.pin_memory() if buffer.is_cuda else part, non_blocking=True)
            self._loaded = number

    def records(self, step: int) -> NDArray[np.void]:
        """The views of any step, on the host."""
        number, row = divmod(step, self.chunk_steps)
        return self._chunk(number).views[row]

    def views(self, step: Tensor) -> Tensor:
        """The views of the current step, on the device, in memory of their own."""
        return self._row(self._views, step)

    def batch(self, step: Tensor, images: Tensor) -> Batch:
        """The current step's batch, around its finished views."""
        plan = self.plan
        labels, index, pool_labels = self._row(self._targets, step).split(
            [plan.labeled_rows, plan.unlabeled_rows, plan.unlabeled_rows]
        )
        views, labeled = images.split(plan.view_rows), len(plan.layout.labeled_views)
        return Batch(images, views[:labeled], views[labeled:], labels, index, pool_labels)

    def _tensors(self, number: int) -> tuple[Tensor, Tensor]:
        steps = self._chunk(number)
        targets = np.concatenate([steps.labels, steps.index, steps.pool_labels], axis=1)
        return as_words(steps.views), torch.from_numpy(targets)

    def _row(self, chunk: Tensor, step: Tensor) -> Tensor:
        return chunk.index_select(0, (step % self.chunk_steps).reshape(1))[0]
