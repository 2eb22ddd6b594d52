"""The baseline: the labeled images alone."""

from torch.nn import functional as F

from aatmatch_fast.augment.batch import Batch
from aatmatch_fast.methods.base import Losses, Method
from aatmatch_fast.methods.context import Context


class Supervised(Method):
    def forward(self, batch: Batch, context: Context) -> Losses:
        return Losses({"supervised": F.cross_entropy(context.student(batch.images), batch.labels)})
