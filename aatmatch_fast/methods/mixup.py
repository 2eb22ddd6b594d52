"""MixMatch's form of mixup, which ReMixMatch uses too."""

import torch
from torch import Tensor
from torch.distributions import Dirichlet


def mixup(images: Tensor, targets: Tensor, alpha: float) -> tuple[Tensor, Tensor]:
    """Blend each row with one of a shuffle of the rows. It keeps the share max(λ, 1 − λ), λ ~ Beta(α, α)."""
    concentration = torch.full((len(images), 2), alpha, device=images.device, dtype=torch.float64)
    kept = Dirichlet(concentration, validate_args=False).sample().amax(1)
    partner = torch.rand_like(kept).argsort(stable=True)
    return (
        images.lerp(images[partner], (1 - kept).to(images.dtype).view(-1, 1, 1, 1)),
        targets.lerp(targets[partner], (1 - kept).to(targets.dtype).view(-1, 1)),
    )
