"""Targets made from a network's own predictions, and the losses on them."""

import torch
from torch import Tensor
from torch.nn import functional as F

from aatmatch_fast.methods.context import Context

TINY = 1e-12
"""Keeps a denominator or a logarithm finite."""


def one_hot(labels: Tensor, like: Tensor) -> Tensor:
    """Labels as distributions, with the classes and type of `like`. `F.one_hot` reads the labels on the host."""
    return (labels[:, None] == torch.arange(like.shape[-1], device=like.device)).to(like.dtype)


def normalised(weights: Tensor) -> Tensor:
    """Each row scaled to sum to 1."""
    return F.normalize(weights, p=1, dim=-1, eps=TINY)


def sharpen(probabilities: Tensor, temperature: float) -> Tensor:
    """p^(1/T), normalised. It goes through logarithms, since the power underflows at a low temperature."""
    return (probabilities.log() / temperature).softmax(1)


def hard_label_loss(
    logits: Tensor, probabilities: Tensor, thresholds: Tensor | float, context: Context
) -> tuple[Tensor, Tensor]:
    """The mean over all rows of mask · H(argmax p, logits), and the mask: max p ≥ its class's threshold."""
    if not isinstance(thresholds, Tensor):
        thresholds = torch.full_like(probabilities[0], thresholds)
    confidence, labels = probabilities.max(1)
    loss = context.ops.masked_cross_entropy(logits, labels, confidence, thresholds, weight_map="none")
    return loss, (confidence >= thresholds[labels]).to(logits.dtype)


def soft_label_loss(logits: Tensor, targets: Tensor, mask: Tensor) -> Tensor:
    """The mean over all rows of mask · H(target, logits)."""
    return F.cross_entropy(logits, mask[:, None] * targets)
