"""One step of the attack."""

import torch
from torch import Tensor


@torch.no_grad()
def adversarial_step(
    x_adv: Tensor,
    x: Tensor,
    grad: Tensor,
    target: Tensor,
    class_eps: Tensor,
    radius: float,
    bounds: tuple[float, float] | None = (0.0, 1.0),
) -> Tensor:
    """Eq. 5 and 6: step along the gradient's sign, then clip to `x` ± `radius` and to `bounds`."""
    eps = class_eps.gather(0, target).to(x_adv.dtype).view(-1, *[1] * (x_adv.dim() - 1))
    moved = (x_adv + eps * grad.sign()).clamp(x - radius, x + radius)
    return moved if bounds is None else moved.clamp(*bounds)
