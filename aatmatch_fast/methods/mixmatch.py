"""MixMatch (Berthelot et al., 2019): guess sharp labels from several views, then mix all the images up."""

import torch
from pydantic import Field
from torch.nn import functional as F

from aatmatch_fast.augment.batch import Batch
from aatmatch_fast.methods.base import EQUAL_BATCHES, Losses, Method, Positive, RampedSettings, Task, Weight
from aatmatch_fast.methods.context import Context
from aatmatch_fast.methods.mixup import mixup
from aatmatch_fast.methods.targets import one_hot, sharpen


class MixMatchSettings(RampedSettings):
    weight: Weight = 75.0
    """The full weight of the unlabeled loss, λ_U."""
    temperature: Positive = 0.5
    """Sharpens the guessed labels, T."""
    alpha: Positive = 0.75
    """Mixup's shares are drawn from Beta(α, α)."""
    views: int = Field(2, ge=1, le=16)
    """The weak views of each unlabeled image, K."""


class MixMatch(Method):
    Settings = MixMatchSettings
    settings: MixMatchSettings
    usual = EQUAL_BATCHES

    def __init__(self, settings: MixMatchSettings, task: Task) -> None:
        super().__init__(settings, task)
        self.unlabeled_views = tuple("weak" for _ in range(settings.views))

    def forward(self, batch: Batch, context: Context) -> Losses:
        settings, labeled = self.settings, len(batch.labels)
        with torch.no_grad():
            predicted = context.student(batch.images[labeled:], update_statistics=False).softmax(1)
        guess = sharpen(predicted.unflatten(0, (settings.views, -1)).mean(0), settings.temperature)

        targets = torch.cat([one_hot(batch.labels, guess), *[guess] * settings.views])
        images, targets = mixup(batch.images, targets, settings.alpha)
        logits = context.student(images)
        weight = settings.weight * settings.ramp_at(context.progress, context.step)
        return Losses(
            {
                "supervised": F.cross_entropy(logits[:labeled], targets[:labeled]),
                "unlabeled": weight * F.mse_loss(logits[labeled:].softmax(1), targets[labeled:]),
            },
            pseudo_labels=(guess.argmax(1), guess.new_ones(len(guess))),
        )
