"""AatMatch's class curriculum, which a training loop of your own can hold and checkpoint."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from aatmatch_fast import ops


class Curriculum(nn.Module):
    """Scales each class's threshold and attack by how well it has been learned (Eq. 2 and 3)."""

    table: Tensor
    """Each pool image's last confident class, or -1."""
    counts: Tensor
    """σ: how often each class is in the table."""

    def __init__(
        self, pool_size: int, classes: int, tau: float = 0.95, epsilon: float = 3.1e-6, floor: float = 0.0
    ) -> None:
        super().__init__()
        self.tau, self.epsilon, self.floor = tau, epsilon, floor
        self.register_buffer("table", torch.full((pool_size,), -1))
        self.register_buffer("counts", torch.zeros(classes, dtype=torch.int64))

    def update(self, logits: Tensor, index: Tensor, count: Callable[..., None] = ops.update_class_counts) -> None:
        """Enter the momentum model's logits for the pool images at `index`."""
        count(logits, index, self.table, self.counts, self.tau)

    def forward(self) -> tuple[Tensor, Tensor]:
        """Each class's threshold T and attack step size E."""
        beta = self.counts / self.counts.max().clamp(min=1)
        return (beta * self.tau).clamp(min=self.floor), beta * self.epsilon
