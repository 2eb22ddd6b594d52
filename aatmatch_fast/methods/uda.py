"""UDA (Xie et al., 2020): a confident weak view's sharpened prediction is the strong view's target."""

from torch.nn import functional as F

from aatmatch_fast.augment.batch import Batch
from aatmatch_fast.methods.base import Losses, Method, MethodSettings, Positive, Share, Weight
from aatmatch_fast.methods.context import Context
from aatmatch_fast.methods.rows import student_views
from aatmatch_fast.methods.targets import soft_label_loss


class UdaSettings(MethodSettings):
    tau: Share = 0.8
    """The confidence that a target needs before it is sharpened, β in the paper."""
    temperature: Positive = 0.4
    """Sharpens the targets."""
    weight: Weight = 1.0
    """The weight of the unlabeled loss, λ."""


class Uda(Method):
    Settings = UdaSettings
    settings: UdaSettings
    unlabeled_views = ("weak", "strong")

    def forward(self, batch: Batch, context: Context) -> Losses:
        settings = self.settings
        labeled, weak, strong = student_views(batch, context)
        mask = weak.softmax(1).amax(1) >= settings.tau
        unlabeled = soft_label_loss(strong, (weak / settings.temperature).softmax(1), mask)
        terms = {"supervised": F.cross_entropy(labeled, batch.labels), "unlabeled": settings.weight * unlabeled}
        return Losses(terms, {"mask_rate": mask.float().mean()}, (weak.argmax(1), mask))
