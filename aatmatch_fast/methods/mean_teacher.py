"""Mean Teacher (Tarvainen and Valpola, 2017): agree with the momentum model's prediction on another view."""

from torch.nn import functional as F

from aatmatch_fast.augment.batch import Batch
from aatmatch_fast.methods.base import EQUAL_BATCHES, Losses, Method, RampedSettings, Weight
from aatmatch_fast.methods.context import Context


class MeanTeacherSettings(RampedSettings):
    weight: Weight = 50.0
    """The full weight of the consistency loss."""
    batch_statistics: bool = False
    """Let the teacher's batch norm use the batch's statistics, as in the paper, and not its averaged ones."""


class MeanTeacher(Method):
    Settings = MeanTeacherSettings
    settings: MeanTeacherSettings
    usual = EQUAL_BATCHES
    unlabeled_views = ("weak", "weak")

    def forward(self, batch: Batch, context: Context) -> Losses:
        rows = [len(batch.labels), len(batch.index)]
        teacher = context.momentum_model(batch.unlabeled[1], batch_statistics=self.settings.batch_statistics)
        labeled, student = context.student(batch.images[: sum(rows)]).split(rows)
        difference = F.mse_loss(student.softmax(1), teacher.softmax(1))
        weight = self.settings.weight * self.settings.ramp_at(context.progress, context.step)
        return Losses({"supervised": F.cross_entropy(labeled, batch.labels), "consistency": weight * difference})
