"""SoftMatch (Chen et al., 2023): every pseudo-label counts, with a weight that falls off below the mean confidence."""

import torch
from torch import Tensor
from torch.nn import functional as F

from aatmatch_fast.augment.batch import Batch
from aatmatch_fast.methods.base import AveragingSettings, Losses, Method, Positive, Task, Weight
from aatmatch_fast.methods.context import Context
from aatmatch_fast.methods.rows import student_views
from aatmatch_fast.methods.targets import TINY, normalised


class SoftMatchSettings(AveragingSettings):
    weight: Weight = 1.0
    """The weight of the unlabeled loss, λ_max."""
    sigmas: Positive = 2.0
    """The Gaussian is this many times narrower than the confidences' own spread."""


class SoftMatch(Method):
    Settings = SoftMatchSettings
    settings: SoftMatchSettings
    unlabeled_views = ("weak", "strong")

    mean: Tensor
    """μ̂: the running mean of the weak views' confidence."""
    variance: Tensor
    """σ̂²: its running variance."""
    prediction: Tensor
    """The running mean of their probabilities."""

    def __init__(self, settings: SoftMatchSettings, task: Task) -> None:
        super().__init__(settings, task)
        self.register_buffer("mean", torch.tensor(1 / task.classes, dtype=torch.float64))
        self.register_buffer("variance", torch.ones(()))
        self.register_buffer("prediction", self.mean.repeat(task.classes))

    def forward(self, batch: Batch, context: Context) -> Losses:
        labeled, weak, strong = student_views(batch, context)
        predicted = weak.softmax(1)
        self.observe(context.ranks.gather(predicted), self.settings.share_at(context.step))

        # Uniform alignment decides the weight alone. The label is the plain prediction's.
        confidence, guesses = normalised(predicted / self.prediction.clamp(min=TINY)).amax(1), predicted.argmax(1)
        shortfall = self.settings.sigmas * (confidence - self.mean).clamp(max=0)
        weights = torch.exp(-(shortfall**2) / (2 * self.variance.clamp(min=TINY)))

        # With no threshold and the linear map, the fused loss weights each row by what it is given as confidence.
        unlabeled = context.ops.masked_cross_entropy(
            strong, guesses, weights, torch.zeros_like(self.prediction), "linear", max_confidence=1.0
        )
        terms = {"supervised": F.cross_entropy(labeled, batch.labels), "unlabeled": self.settings.weight * unlabeled}
        return Losses(terms, {"mask_rate": weights.mean()}, (guesses, weights))

    def observe(self, predicted: Tensor, share: Tensor | float) -> None:
        variance, mean = torch.var_mean(predicted.amax(1), correction=min(1, len(predicted) - 1))
        self.mean.lerp_(mean, share)
        self.variance.lerp_(variance, share)
        self.prediction.lerp_(predicted.mean(0), share)
