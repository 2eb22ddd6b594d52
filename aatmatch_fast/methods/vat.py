"""Virtual adversarial training (Miyato et al., 2018): a prediction should survive the worst small perturbation."""

import math
from functools import partial

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional as F

from aatmatch_fast.augment.batch import Batch
from aatmatch_fast.methods.base import EQUAL_BATCHES, Losses, Method, Positive, RampedSettings, Share, Weight
from aatmatch_fast.methods.context import Context
from aatmatch_fast.methods.targets import TINY


class VatSettings(RampedSettings):
    weight: Weight = 0.3
    """The full weight of the smoothness loss, α."""
    entropy_weight: Weight = 0.06
    """The weight of the predictions' entropy."""
    epsilon: Share = 0.027
    """The perturbation's root mean square over an image, on pixels in [0, 1]."""
    xi: Positive = 0.01
    """The same for the power iteration's probe, ξ. The paper's 1e-6 would be lost to rounding."""
    iterations: int = Field(1, ge=1, le=100)
    """The steps of the power iteration."""


class Vat(Method):
    Settings = VatSettings
    settings: VatSettings
    usual = EQUAL_BATCHES
    unlabeled_views = ("weak",)

    def forward(self, batch: Batch, context: Context) -> Losses:
        # Every pass takes all the rows, so that only the perturbation sets their batch statistics apart.
        settings, images = self.settings, batch.images
        logits = context.student(images)
        predicted = logits.log_softmax(1)
        perturbed = images.add(self.worst_direction(images, predicted.detach(), context), alpha=settings.epsilon)
        smoothness = _divergence(predicted.detach(), context.student(perturbed, update_statistics=False))
        return Losses(
            {
                "supervised": F.cross_entropy(logits[: len(batch.labels)], batch.labels),
                "consistency": settings.weight * settings.ramp_at(context.progress, context.step) * smoothness,
                "entropy": -settings.entropy_weight * (predicted.exp() * predicted).sum(1).mean(),
            }
        )

    def worst_direction(self, images: Tensor, predicted: Tensor, context: Context) -> Tensor:
        """The top eigenvector of the divergence's Hessian, by power iteration with finite differences."""
        direction = _unit(images.new_empty(images.shape).normal_())
        for _ in range(self.settings.iterations):
            probe = images.add(direction, alpha=self.settings.xi)
            direction = _unit(context.input_gradient(probe, partial(_divergence, predicted)))
        return direction


def _divergence(log_target: Tensor, logits: Tensor) -> Tensor:
    return F.kl_div(logits.log_softmax(1), log_target, reduction="batchmean", log_target=True)


def _unit(directions: Tensor) -> Tensor:
    """Each image's direction at a root mean square of 1."""
    length = torch.linalg.vector_norm(directions, dim=(1, 2, 3), keepdim=True)
    return directions * (math.sqrt(directions[0].numel()) / length.clamp(min=TINY))
