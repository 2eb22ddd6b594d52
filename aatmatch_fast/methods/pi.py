"""The Π model (Laine and Aila, 2017): two noisy views of an image should get the same prediction."""

from torch import Tensor
from torch.nn import functional as F

from aatmatch_fast.augment.batch import Batch, View
from aatmatch_fast.data.image_set import UNLABELED
from aatmatch_fast.methods.base import EQUAL_BATCHES, Losses, Method, RampedSettings, Share, Task, Weight
from aatmatch_fast.methods.context import Context
from aatmatch_fast.methods.rows import by_view


class PiSettings(RampedSettings):
    weight: Weight = 10.0
    """The full weight of the consistency loss."""
    scale_by_labels: bool = False
    """Multiply the weight by the share of the pool that is labeled, as Laine and Aila do for a mixed batch."""
    mixed_batch: bool = False
    """Draw one batch of μB pool images, with whatever labels they have, and no labeled batch beside it."""
    noise: Share = 0.0
    """The deviation of Gaussian noise on each view's pixels, which are then clipped to [0, 1]."""


class Pi(Method):
    Settings = PiSettings
    settings: PiSettings
    usual = EQUAL_BATCHES
    unlabeled_views: tuple[View, ...] = ("weak", "weak")

    def __init__(self, settings: PiSettings, task: Task) -> None:
        super().__init__(settings, task)
        self.labeled_views = () if settings.mixed_batch else ("weak",)
        self.weight = settings.weight * (sum(task.label_counts) / task.pool_size if settings.scale_by_labels else 1)

    def forward(self, batch: Batch, context: Context) -> Losses:
        images = batch.images
        if self.settings.noise:
            images = images.add(images.new_empty(images.shape).normal_(), alpha=self.settings.noise).clamp(0, 1)
        if context.weak_pass == "joint" or self.settings.mixed_batch:
            views = by_view(context.student(images), batch)
        else:
            labeled, pool = images.tensor_split([len(batch.labels)])
            views = (context.student(labeled, update_statistics=False), *context.student(pool).split(len(batch.index)))

        # A mixed batch's cross-entropy is a mean over all its rows, with 0 for those that have no label.
        labels = batch.pool_labels if self.settings.mixed_batch else batch.labels
        supervised = F.cross_entropy(views[0], labels, ignore_index=UNLABELED, reduction="sum") / len(labels)
        difference = self.difference([view.softmax(1) for view in views[len(batch.labeled) :]], batch, context)
        weight = self.weight * self.settings.ramp_at(context.progress, context.step)
        return Losses({"supervised": supervised, "consistency": weight * difference})

    def difference(self, predictions: list[Tensor], batch: Batch, context: Context) -> Tensor:
        """The squared difference, averaged over rows and classes. Both views get its gradient."""
        first, second = predictions
        return F.mse_loss(first, second)
