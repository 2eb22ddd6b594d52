"""ReMixMatch (Berthelot et al., 2020): MixMatch with aligned guesses, strong views and a rotation head."""

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from aatmatch_fast.augment.batch import Batch, View
from aatmatch_fast.methods.alignment import Alignment
from aatmatch_fast.methods.base import EQUAL_BATCHES, Losses, Method, Positive, RampedSettings, Share, Task, Weight
from aatmatch_fast.methods.context import Context
from aatmatch_fast.methods.mixup import mixup
from aatmatch_fast.methods.targets import normalised, one_hot, sharpen


class ReMixMatchSettings(RampedSettings):
    ramp_up: Share = 1 / 64
    """The share of the run over which the two unlabeled losses' weights rise to their full values."""
    weight: Weight = 1.5
    """The full weight of the loss on the mixed unlabeled views, λ_U."""
    unmixed_weight: Weight = 0.5
    """The full weight of the loss on the first strong view before mixup."""
    rotation_weight: Weight = 0.5
    """The weight of the rotation loss, λ_r."""
    temperature: Positive = 0.5
    """Sharpens the guessed labels, T."""
    alpha: Positive = 0.75
    """Mixup's shares are drawn from Beta(α, α)."""
    views: int = Field(2, ge=1, le=16)
    """The strong views of each unlabeled image, K. The paper has 8."""
    labeled_view: View = "strong"
    """The view of the labeled images. A short run learns too little from the paper's strong one."""
    window: int = Field(128, ge=1, le=4096)
    """The batches that distribution alignment averages over."""


class ReMixMatch(Method):
    Settings = ReMixMatchSettings
    settings: ReMixMatchSettings
    usual = EQUAL_BATCHES
    labeled_views: tuple[View, ...] = ("strong",)

    def __init__(self, settings: ReMixMatchSettings, task: Task) -> None:
        super().__init__(settings, task)
        self.labeled_views = tuple(settings.labeled_view if view == "strong" else view for view in self.labeled_views)
        self.unlabeled_views = tuple("strong" if view else "weak" for view in range(1 + settings.views))
        self.align = Alignment(normalised(torch.tensor(task.label_counts, dtype=torch.float64)), settings.window)
        self.rotation_head = nn.Linear(self.feature_width(), 4)

    def forward(self, batch: Batch, context: Context) -> Losses:
        settings, labeled = self.settings, len(batch.labels)
        weak, strong = batch.unlabeled[:2]

        # Augmentation anchoring: the weak view's guess is the target of every view.
        with torch.no_grad():
            predicted = context.student(weak, update_statistics=False).softmax(1)
        guess = sharpen(self.align(predicted, context), settings.temperature)
        targets = torch.cat([one_hot(batch.labels, guess), *[guess] * len(batch.unlabeled)])
        images, targets = mixup(batch.images, targets, settings.alpha)
        mixed = context.student(images)

        rotated, turns = _rotate(strong)
        logits, features = context.student_features(torch.cat([strong, rotated]), update_statistics=False)
        unmixed, rotation = logits[: len(strong)], self.rotation_head(features[len(strong) :])
        ramp = settings.ramp_at(context.progress, context.step)
        return Losses(
            {
                "supervised": F.cross_entropy(mixed[:labeled], targets[:labeled]),
                "unlabeled": settings.weight * ramp * F.cross_entropy(mixed[labeled:], targets[labeled:]),
                "unmixed": settings.unmixed_weight * ramp * F.cross_entropy(unmixed, guess),
                "rotation": settings.rotation_weight * F.cross_entropy(rotation, turns),
            },
            pseudo_labels=(guess.argmax(1), guess.new_ones(len(guess))),
        )


def _rotate(images: Tensor) -> tuple[Tensor, Tensor]:
    """Equal shares of the rows, which are in random order, at each quarter turn that keeps their shape."""
    angles = (0, 1, 2, 3) if images.shape[2] == images.shape[3] else (0, 2)
    parts = list(zip(angles, images.tensor_split(len(angles)), strict=True))
    rotated = [torch.empty_like(part).copy_(part.rot90(angle, (2, 3))) for angle, part in parts]
    turns = [part.new_full((len(part),), angle, dtype=torch.int64) for angle, part in parts]
    return torch.cat(rotated), torch.cat(turns)
