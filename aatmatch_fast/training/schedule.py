"""The learning rate and the momentum model's decay at each step, computed on the device."""

import math

import torch
from torch import Tensor

from aatmatch_fast import ramps
from aatmatch_fast.config.model import ModelSettings
from aatmatch_fast.config.optimizer import OptimizerSettings


def learning_rate(progress: Tensor, total: Tensor, settings: OptimizerSettings) -> Tensor:
    if settings.schedule == "cosine":
        factor = torch.cos(7 * math.pi / 16 * progress)
    else:
        factor = 1 - progress if settings.schedule == "linear" else torch.ones_like(progress)
    if settings.ramp_up:
        factor = factor * ramps.gaussian(progress, settings.ramp_up)
    if settings.ramp_down:
        factor = factor * ramps.gaussian(1 - progress, settings.ramp_down, sharpness=12.5)
    if settings.rated_steps:
        factor = factor * (settings.rated_steps / total).clamp(max=1).sqrt()
    return settings.lr * factor


def model_momentum(step: Tensor, settings: ModelSettings) -> Tensor:
    decay = settings.momentum
    return ramps.warmed_up(step, decay) if settings.momentum_warmup else torch.full_like(step, decay)
