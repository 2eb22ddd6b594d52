"""The loss on pseudo-labels."""

import torch
from torch import Tensor
from torch.nn import functional as F


def masked_cross_entropy(
    logits: Tensor,
    target: Tensor,
    confidence: Tensor,
    thresholds: Tensor,
    weight_map: str = "convex",
    k: float = 5.0,
    max_confidence: Tensor | float | None = None,
) -> Tensor:
    """Eq. 9 and 11: the mean over all rows of mask · λ · H, in float32 or float64."""
    dtype = torch.promote_types(logits.dtype, torch.float32)
    mask = confidence >= thresholds.gather(0, target)

    confidence = confidence.detach().to(dtype)
    if max_confidence is None:
        max_confidence = confidence.max()
    elif not isinstance(max_confidence, Tensor):
        max_confidence = confidence.new_full((), max_confidence)
    gamma = confidence / max_confidence.detach().to(dtype).clamp(min=torch.finfo(dtype).tiny)
    match weight_map:
        case "none":
            weight = torch.ones_like(gamma)
        case "linear":
            weight = gamma
        case "concave":
            weight = gamma / (2 - gamma)
        case "convex":
            weight = -torch.expm1(-k * gamma)
        case _:
            raise ValueError(f"weight_map must be one of none, linear, concave, convex, not {weight_map!r}")

    entropy = F.cross_entropy(logits.to(dtype), target, reduction="none")
    return torch.where(mask, weight * entropy, 0).mean()
