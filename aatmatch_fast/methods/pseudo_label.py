"""Pseudo-Label (Lee, 2013): a confident prediction is the label of the view that it was made on."""

from torch.nn import functional as F

from aatmatch_fast.augment.batch import Batch
from aatmatch_fast.methods.base import EQUAL_BATCHES, Losses, Method, RampedSettings, Share, Weight
from aatmatch_fast.methods.context import Context
from aatmatch_fast.methods.rows import by_view
from aatmatch_fast.methods.targets import hard_label_loss


class PseudoLabelSettings(RampedSettings):
    tau: Share = 0.95
    """The confidence that a pseudo-label needs, τ."""
    weight: Weight = 1.0
    """The full weight of the unlabeled loss."""


class PseudoLabel(Method):
    Settings = PseudoLabelSettings
    settings: PseudoLabelSettings
    usual = EQUAL_BATCHES
    unlabeled_views = ("weak",)

    def forward(self, batch: Batch, context: Context) -> Losses:
        labeled, weak = by_view(context.student(batch.images), batch)
        unlabeled, mask = hard_label_loss(weak, weak.detach().softmax(1), self.settings.tau, context)
        weight = self.settings.weight * self.settings.ramp_at(context.progress, context.step)
        terms = {"supervised": F.cross_entropy(labeled, batch.labels), "unlabeled": weight * unlabeled}
        return Losses(terms, {"mask_rate": mask.mean()}, (weak.argmax(1), mask))
