"""FlexMatch (Zhang et al., 2021): FixMatch with lower thresholds for the classes that are learned less well."""

import torch
from torch import Tensor

from aatmatch_fast.augment.batch import Batch
from aatmatch_fast.methods.base import Task
from aatmatch_fast.methods.context import Context
from aatmatch_fast.methods.fixmatch import FixMatch, FixMatchSettings
from aatmatch_fast.methods.rows import last_rows


class FlexMatch(FixMatch):
    table: Tensor
    """Each pool image's last confident class, or -1. Unlike AatMatch's, an entry is never cleared."""
    counts: Tensor
    """σ: how often each class is in the table."""

    def __init__(self, settings: FixMatchSettings, task: Task) -> None:
        super().__init__(settings, task)
        self.register_buffer("table", torch.full((task.pool_size,), -1))
        self.register_buffer("counts", torch.zeros(task.classes, dtype=torch.int64))

    def thresholds(self) -> Tensor:
        """τβ / (2 − β). While most images are unused they set the scale of β, which is the warm-up."""
        unused = len(self.table) - self.counts.sum()
        beta = self.counts / torch.maximum(self.counts.max(), unused)
        return self.settings.tau * beta / (2 - beta)

    def observe(self, predicted: Tensor, batch: Batch, context: Context) -> None:
        index = context.ranks.gather(batch.index)
        confidence, labels = context.ranks.gather(predicted).max(1)
        confident = confidence > self.settings.tau
        last = last_rows(index, confident)
        old = self.table[index]
        new = torch.where(confident, labels, old)[last]
        self.table[index] = new

        # Only the batch's entries are recounted, each image's once.
        once = last == torch.arange(len(last), device=last.device)
        for entries, change in ((old, -1), (new, 1)):
            self.counts.index_add_(0, entries.clamp(min=0), change * (once & (entries >= 0)))

    def per_class(self) -> dict[str, Tensor]:
        return {"threshold": self.thresholds(), "pseudo_labels": self.counts}
