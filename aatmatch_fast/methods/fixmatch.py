"""FixMatch (Sohn et al., 2020): a confident weak view's class is the strong view's label."""

from torch import Tensor
from torch.nn import functional as F

from aatmatch_fast.augment.batch import Batch
from aatmatch_fast.methods.base import Losses, Method, MethodSettings, Share, Weight
from aatmatch_fast.methods.context import Context
from aatmatch_fast.methods.rows import student_views
from aatmatch_fast.methods.targets import hard_label_loss


class FixMatchSettings(MethodSettings):
    tau: Share = 0.95
    """The confidence that a pseudo-label needs, τ."""
    weight: Weight = 1.0
    """The weight of the unlabeled loss, λ_u."""


class FixMatch(Method):
    Settings = FixMatchSettings
    settings: FixMatchSettings
    unlabeled_views = ("weak", "strong")

    def forward(self, batch: Batch, context: Context) -> Losses:
        labeled, weak, strong = student_views(batch, context)
        predicted = weak.softmax(1)
        unlabeled, mask = hard_label_loss(strong, predicted, self.thresholds(), context)
        self.observe(predicted, batch, context)
        terms = {"supervised": F.cross_entropy(labeled, batch.labels), "unlabeled": self.settings.weight * unlabeled}
        return Losses(terms, {"mask_rate": mask.mean()}, (predicted.argmax(1), mask))

    def thresholds(self) -> Tensor | float:
        """One threshold, or one for each class."""
        return self.settings.tau

    def observe(self, predicted: Tensor, batch: Batch, context: Context) -> None:
        """Where a subclass learns its next thresholds from the weak views' probabilities."""
