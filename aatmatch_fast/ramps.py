"""Weights that follow a run's progress, computed on the device."""

import torch
from torch import Tensor


def linear(progress: Tensor, share: float) -> Tensor:
    """From 0 to 1 over the first `share` of the run."""
    return (progress / share).clamp(max=1) if share else torch.ones_like(progress)


def gaussian(progress: Tensor, share: float, sharpness: float = 5.0) -> Tensor:
    """Laine and Aila's exp(−5(1 − x)²), with x going from 0 to 1 over the first `share` of the run."""
    return torch.exp(-sharpness * (1 - linear(progress, share)) ** 2)


def warmed_up(step: Tensor, decay: float) -> Tensor:
    """An average's decay, capped at (1 + t) / (10 + t), so that it spans about the last ninth of the steps so far."""
    return ((1 + step.double()) / (10 + step)).clamp(max=decay)
