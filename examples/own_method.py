"""A method of your own: FixMatch whose pseudo-labels come from the momentum model.

aatmatch compare --plugin examples/own_method.py --methods fixmatch,teacher-match --out runs/own
"""

import torch
from pydantic import Field
from torch.nn import functional as F

from aatmatch_fast.methods import Losses, Method, MethodSettings, register


class TeacherMatchSettings(MethodSettings):
    tau: float = Field(0.95, ge=0, le=1)
    """The confidence that a pseudo-label needs. `--set method.tau=0.9` changes it."""


@register("teacher-match")
class TeacherMatch(Method):
    Settings = TeacherMatchSettings
    labeled_views = ("weak",)
    unlabeled_views = ("strong", "weak")

    def __init__(self, settings, task):
        super().__init__(settings, task)
        # A buffer is checkpointed, and moves to the device with the method.
        self.register_buffer("thresholds", torch.full((task.classes,), settings.tau))

    def forward(self, batch, context):
        confidence, pseudo_labels = context.momentum_model(batch.unlabeled[1]).softmax(1).max(1)

        # `batch.images` is the views end to end, so the student's rows are its first two.
        rows = [len(batch.labels), len(batch.index)]
        labeled, strong = context.student(batch.images[: sum(rows)]).split(rows)
        unlabeled = context.ops.masked_cross_entropy(strong, pseudo_labels, confidence, self.thresholds, "none")
        return Losses(
            terms={"supervised": F.cross_entropy(labeled, batch.labels), "unlabeled": unlabeled},
            metrics={"mask_rate": (confidence >= self.settings.tau).float().mean()},
        )
