"""CoMatch (Li, Xiong and Hoi, 2021): class predictions and embeddings teach each other."""

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from aatmatch_fast.augment.batch import Batch
from aatmatch_fast.methods.alignment import Alignment, remember
from aatmatch_fast.methods.base import Losses, Method, MethodSettings, Positive, Share, Task, Weight
from aatmatch_fast.methods.context import Context
from aatmatch_fast.methods.rows import by_view
from aatmatch_fast.methods.targets import normalised, one_hot, soft_label_loss


class CoMatchSettings(MethodSettings):
    tau: Share = 0.95
    """The confidence that a smoothed label needs, τ."""
    weight: Weight = 1.0
    """The weight of the unlabeled classification loss, λ_cls."""
    contrastive_weight: Weight = 1.0
    """The weight of the graph's contrastive loss, λ_ctr."""
    edge_threshold: Share = 0.8
    """The agreement of two smoothed labels that joins their images in the graph, T."""
    temperature: Positive = 0.2
    """Divides the similarity of embeddings, t."""
    alpha: Share = 0.9
    """The share of an image's own prediction in its smoothed label, α."""
    memory: int = Field(5, ge=1, le=4096)
    """The batches in the memory bank."""
    window: int = Field(32, ge=1, le=4096)
    """The batches that distribution alignment averages over."""
    embedding: int = Field(64, ge=2, le=4096)
    """The width of the embeddings."""


class CoMatch(Method):
    Settings = CoMatchSettings
    settings: CoMatchSettings
    unlabeled_views = ("weak", "strong", "strong")

    bank: Tensor
    """For each weak view of the last batches, its class distribution and then its embedding."""

    def __init__(self, settings: CoMatchSettings, task: Task) -> None:
        super().__init__(settings, task)
        width, rows = self.feature_width(), task.batch_size * (1 + task.mu)
        self.project = nn.Sequential(nn.Linear(width, width), nn.LeakyReLU(0.1), nn.Linear(width, settings.embedding))
        self.align = Alignment(torch.ones(task.classes), settings.window)
        self.register_buffer("bank", torch.zeros(settings.memory, rows, task.classes + settings.embedding))

    def forward(self, batch: Batch, context: Context) -> Losses:
        settings = self.settings
        logits, features = context.student_features(batch.images)
        labeled, weak, strong, _ = by_view(logits, batch)
        z_labeled, z_weak, z_strong, z_other = by_view(F.normalize(self.project(features)), batch)

        aligned = self.align(weak.detach().softmax(1), context)
        targets = self.smooth(aligned, z_weak.detach(), context.step)
        entries = ((one_hot(batch.labels, aligned), z_labeled), (aligned, z_weak))
        remember(self.bank, torch.cat([context.ranks.gather(torch.cat(entry, 1)) for entry in entries]), context.step)
        mask = targets.amax(1) >= settings.tau

        # The graph of pseudo-labels, with self-loops, is the target of the graph of embeddings.
        agreement = (targets @ targets.T).fill_diagonal_(1)
        edges = normalised(agreement * (agreement >= settings.edge_threshold))
        contrastive = F.cross_entropy(z_strong @ z_other.T / settings.temperature, edges)
        terms = {
            "supervised": F.cross_entropy(labeled, batch.labels),
            "unlabeled": settings.weight * soft_label_loss(strong, targets, mask),
            "contrastive": settings.contrastive_weight * contrastive,
        }
        return Losses(terms, {"mask_rate": mask.float().mean()}, (targets.argmax(1), mask))

    def smooth(self, predicted: Tensor, embeddings: Tensor, step: Tensor) -> Tensor:
        """Each prediction drawn towards those of its neighbours in the bank, once the bank is full."""
        distributions, neighbours = self.bank.flatten(0, 1).tensor_split([self.task.classes], dim=1)
        affinity = (embeddings @ neighbours.T / self.settings.temperature).softmax(1)
        smoothed = predicted.lerp(affinity @ distributions, 1 - self.settings.alpha)
        return torch.where(step >= len(self.bank), smoothed, predicted)
