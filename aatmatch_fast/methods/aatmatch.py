"""AatMatch: adaptive adversarial training with class-wise thresholds and confidence weights."""

from collections.abc import Callable
from functools import partial
from typing import ClassVar, Literal

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional as F

from aatmatch_fast.augment.batch import Batch
from aatmatch_fast.methods.alignment import Alignment
from aatmatch_fast.methods.base import Losses, Method, MethodSettings, Task
from aatmatch_fast.methods.context import Context, Loss
from aatmatch_fast.methods.curriculum import Curriculum
from aatmatch_fast.methods.rows import student_views


class AatMatchSettings(MethodSettings):
    at_most: ClassVar = {"threshold_floor": "tau"}
    switches: ClassVar = dict.fromkeys(("epsilon", "radius", "attack_steps", "attack_every"), "attack")

    tau: float = Field(0.95, ge=0, le=1)
    """The confidence above which an image counts as learned, and the largest threshold, τ."""
    threshold_floor: float = Field(0.0, ge=0, le=1)
    """The smallest threshold. The paper has none. A recipe's floor comes down with a lower `tau`."""
    least_share: float = Field(0.0, ge=0, le=1)
    """Align the pseudo-labels so that each class is due this share of them, or 1/C if that is less. The paper has 0."""
    window: int = Field(64, ge=1, le=4096)
    """The batches that distribution alignment averages over."""
    adaptive_weight: bool = True
    """Weight each pseudo-label by its confidence."""
    weight_map: Literal["linear", "concave", "convex"] = "convex"
    """The weight λ of a relative confidence γ: γ, γ / (2 − γ) or 1 − exp(−kγ)."""
    k: float = Field(5.0, gt=0)
    """The steepness of the convex map."""
    attack: bool = True
    """Train on adversarial views too. Giving any of its settings turns it on again after a recipe or a file."""
    epsilon: float = Field(3.1e-6, ge=0, le=1)
    """The largest step of the attack, ε, on pixels in [0, 1]."""
    radius: float = Field(8 / 255, ge=0, le=1)
    """How far the attack may move a pixel in all, r."""
    attack_steps: int = Field(1, ge=1, le=100)
    """The attack's iterations, K."""
    attack_every: int = Field(1, ge=1, le=65536)
    """Attack only every so many images of a batch. The paper attacks all."""


class AatMatch(Method):
    Settings = AatMatchSettings
    settings: AatMatchSettings
    unlabeled_views = ("weak", "strong")

    def __init__(self, settings: AatMatchSettings, task: Task) -> None:
        super().__init__(settings, task)
        self.curriculum = Curriculum(
            task.pool_size, task.classes, settings.tau, settings.epsilon, settings.threshold_floor
        )
        self.attacks = settings.attack and settings.attack_every == 1
        strength = min(settings.least_share * task.classes, 1)
        self.align = Alignment(torch.ones(task.classes), settings.window, strength) if strength else None

    def forward(self, batch: Batch, context: Context) -> Losses:
        settings, ops, ranks, count = self.settings, context.ops, context.ranks, len(batch.labels)

        # The first passes do not depend on each other. One of the weak views' own is the attack's first one too.
        clean = batch.images[: count + len(batch.index)]
        judged = context.beside(partial(context.momentum_model, batch.unlabeled[0]))
        made, first_gradient = judged if context.weak_pass == "momentum" else None, None
        if self.attacks and context.weak_pass == "own":
            logits, first_gradient = context.traced(clean)
            made = partial(logits.narrow, 0, count, len(batch.index))
        views = context.beside(partial(student_views, batch, context, made))
        if self.attacks and first_gradient is None:
            first_gradient = context.traced(clean, update_statistics=False)[1]
        labeled, weak, strong = views()

        # Eq. 2, 3: the momentum model (Eq. 1, which the trainer applies) judges how well each class is learned.
        self.curriculum.update(ranks.gather(judged()), ranks.gather(batch.index), ops.update_class_counts)
        thresholds, step_sizes = self.curriculum()

        # Eq. 4, 9, 10, 13: pseudo-labels from the weak view, masked and weighted by their confidence.
        predicted = weak.softmax(1)
        confidence, guesses = (predicted if self.align is None else self.align(predicted, context)).max(1)
        unlabeled_loss = partial(
            ops.masked_cross_entropy,
            thresholds=thresholds,
            weight_map=settings.weight_map if settings.adaptive_weight else "none",
            k=settings.k,
            max_confidence=ranks.maximum(confidence.max()),
        )
        labels = batch.labels
        terms = {
            "supervised": F.cross_entropy(labeled, labels),
            "unlabeled": unlabeled_loss(strong, guesses, confidence),
        }
        kept = (confidence >= thresholds[guesses]).float()
        metrics, pseudo_labels = {"mask_rate": kept.mean()}, (guesses, kept)

        # Eq. 7, 8, 11: the same two losses on the weak views' adversarial versions. Eq. 12 sums the terms.
        if settings.attack:
            if (every := settings.attack_every) > 1:
                clean = torch.cat([batch.labeled[0][::every], batch.unlabeled[0][::every]])
                labels, guesses, confidence = (rows[::every].contiguous() for rows in (labels, guesses, confidence))
            target = torch.cat([labels, guesses])
            attack = partial(self.attack, first_gradient=first_gradient) if first_gradient else self.attack
            attacked, metrics["attack_gain"] = attack(clean, target, step_sizes, context)
            labeled, weak = context.student(attacked, update_statistics=False).split([len(labels), len(guesses)])
            terms["supervised_adversarial"] = F.cross_entropy(labeled, labels)
            terms["unlabeled_adversarial"] = unlabeled_loss(weak, guesses, confidence)
        return Losses(terms, metrics, pseudo_labels)

    def attack(
        self,
        clean: Tensor,
        target: Tensor,
        step_sizes: Tensor,
        context: Context,
        first_gradient: Callable[[Loss], Tensor] | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Eq. 5, 6: the adversarial images, and the first-order rise of an image's loss, g · (a − a₀)."""
        attacked, loss = clean, partial(F.cross_entropy, target=target, reduction="sum")
        for step in range(self.settings.attack_steps):
            gradient = first_gradient(loss) if first_gradient and not step else context.input_gradient(attacked, loss)
            attacked = context.ops.adversarial_step(attacked, clean, gradient, target, step_sizes, self.settings.radius)
        return attacked, (gradient * (attacked - clean)).sum() / len(clean)

    def per_class(self) -> dict[str, Tensor]:
        return {"threshold": self.curriculum()[0], "pseudo_labels": self.curriculum.counts}

    def extra_views(self, batch: Batch, context: Context) -> dict[str, Tensor]:
        if not self.settings.attack:
            return {}
        # The whole batch is attacked, since batch norm makes each image's gradient depend on the others.
        labeled, weak = len(batch.labels), batch.unlabeled[0]
        target = torch.cat([batch.labels, context.momentum_model(weak).argmax(1)])
        attacked, _ = self.attack(batch.images[: len(target)], target, self.curriculum()[1], context)
        return {"Adversarial view": attacked[labeled:]}
