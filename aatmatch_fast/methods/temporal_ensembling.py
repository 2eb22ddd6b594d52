"""Temporal ensembling (Laine and Aila, 2017): the Π model, with an image's past predictions as its second view."""

import torch
from torch import Tensor
from torch.nn import functional as F

from aatmatch_fast.augment.batch import Batch
from aatmatch_fast.methods.base import Decay, Task
from aatmatch_fast.methods.context import Context
from aatmatch_fast.methods.pi import Pi, PiSettings
from aatmatch_fast.methods.rows import last_rows
from aatmatch_fast.methods.targets import TINY


class TemporalEnsemblingSettings(PiSettings):
    decay: Decay = 0.6
    """How much of an image's ensemble each new prediction leaves, α."""


class TemporalEnsembling(Pi):
    Settings = TemporalEnsemblingSettings
    settings: TemporalEnsemblingSettings
    unlabeled_views = ("weak",)

    ensemble: Tensor
    """Z: each pool image's running mean of predictions, from 0."""

    def __init__(self, settings: TemporalEnsemblingSettings, task: Task) -> None:
        super().__init__(settings, task)
        self.register_buffer("ensemble", torch.zeros(task.pool_size, task.classes))

    def difference(self, predictions: list[Tensor], batch: Batch, context: Context) -> Tensor:
        (prediction,) = predictions

        # After n predictions a row of Z sums to 1 − αⁿ, the paper's bias correction. With none there is no target.
        past = self.ensemble[batch.index]
        correction = past.sum(1, keepdim=True)
        errors = F.mse_loss(prediction, past / correction.clamp(min=TINY), reduction="none")

        index, latest = context.ranks.gather(batch.index), context.ranks.gather(prediction)
        self.ensemble[index] = self.ensemble[index].lerp(latest[last_rows(index)], 1 - self.settings.decay)
        return (errors * (correction > 0)).mean()
