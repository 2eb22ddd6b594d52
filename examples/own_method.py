"""A method of your own: FixMatch whose pseudo-labels come from the momentum model.

Run this file for a table against FixMatch on digits, in minutes, or paste it into a notebook. It is a plugin too:

    aatmatch train --recipe cifar10-250 --plugin examples/own_method.py --method teacher-match
"""

import torch
from pydantic import Field
from torch.nn import functional as F

from aatmatch_fast import check_replay, compare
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
        kept = (confidence >= self.settings.tau).float()
        return Losses(
            terms={"supervised": F.cross_entropy(labeled, batch.labels), "unlabeled": unlabeled},
            metrics={"mask_rate": kept.mean()},
            pseudo_labels=(pseudo_labels, kept),  # The log then says how many are right.
        )


if __name__ == "__main__":
    check_replay("teacher-match")  # It would give the same result as a CUDA graph.
    print(compare("digits", methods=["supervised", "fixmatch", "teacher-match"], steps=300, out="runs/own"))
