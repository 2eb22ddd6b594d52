"""FreeMatch (Wang et al., 2023): thresholds that follow the model's own confidence, overall and by class."""

import torch
from torch import Tensor
from torch.nn import functional as F

from aatmatch_fast.augment.batch import Batch
from aatmatch_fast.methods.base import AveragingSettings, Losses, Method, Task, Weight
from aatmatch_fast.methods.context import Context
from aatmatch_fast.methods.rows import student_views
from aatmatch_fast.methods.targets import TINY, hard_label_loss, normalised, one_hot


class FreeMatchSettings(AveragingSettings):
    weight: Weight = 1.0
    """The weight of the unlabeled loss, w_u."""
    fairness_weight: Weight = 0.001
    """The weight of the fairness term, w_f."""


class FreeMatch(Method):
    Settings = FreeMatchSettings
    settings: FreeMatchSettings
    unlabeled_views = ("weak", "strong")

    confidence: Tensor
    """τ_t: the running mean of the weak views' confidence."""
    prediction: Tensor
    """p̃: the running mean of their probabilities."""
    histogram: Tensor
    """h̃: the running share of each class among their pseudo-labels."""

    def __init__(self, settings: FreeMatchSettings, task: Task) -> None:
        super().__init__(settings, task)
        for name, shape in (("confidence", ()), ("prediction", (task.classes,)), ("histogram", (task.classes,))):
            self.register_buffer(name, torch.full(shape, 1 / task.classes, dtype=torch.float64))

    def forward(self, batch: Batch, context: Context) -> Losses:
        settings = self.settings
        labeled, weak, strong = student_views(batch, context)
        predicted = weak.softmax(1)
        self.observe(context.ranks.gather(predicted), settings.share_at(context.step))
        unlabeled, mask = hard_label_loss(strong, predicted, self.thresholds(), context)
        terms = {
            "supervised": F.cross_entropy(labeled, batch.labels),
            "unlabeled": settings.weight * unlabeled,
            "fairness": settings.fairness_weight * self.fairness(strong.softmax(1), mask),
        }
        return Losses(terms, {"mask_rate": mask.mean()}, (predicted.argmax(1), mask))

    def observe(self, predicted: Tensor, share: Tensor | float) -> None:
        confidence, labels = predicted.max(1)
        self.confidence.lerp_(confidence.mean(), share)
        self.prediction.lerp_(predicted.mean(0), share)
        self.histogram.lerp_(one_hot(labels, predicted).mean(0), share)

    def thresholds(self) -> Tensor:
        return self.confidence * self.prediction / self.prediction.max()

    def fairness(self, strong: Tensor, mask: Tensor) -> Tensor:
        """−H(SumNorm(p̃ / h̃), SumNorm(p̄ / h̄)), over the classes that some kept row predicts."""
        histogram = mask @ one_hot(strong.argmax(1), strong)
        expected, found = _balanced(self.prediction, self.histogram), _balanced(mask @ strong, histogram)
        return ((histogram > 0) * expected * found.clamp(min=TINY).log()).sum()

    def per_class(self) -> dict[str, Tensor]:
        return {"threshold": self.thresholds()}


def _balanced(probabilities: Tensor, histogram: Tensor) -> Tensor:
    return normalised(probabilities * ((histogram > 0) / histogram.clamp(min=TINY)))
