"""One step of the attack."""

import math

import torch
from torch import Tensor

from aatmatch_fast.ops.library import fake, native, not_differentiable


def adversarial_step(
    x_adv: Tensor,
    x: Tensor,
    grad: Tensor,
    target: Tensor,
    class_eps: Tensor,
    radius: float,
    bounds: tuple[float, float] | None = (0.0, 1.0),
) -> Tensor:
    """Move each image along the sign of its gradient, by its class's step size, and clip it (Eq. 5 and 6).

    Args:
        x_adv: The images so far, [N, ...], in float32 or float64.
        x: The clean images.
        grad: The gradient of the loss at `x_adv`.
        target: Each image's class, int64 [N].
        class_eps: Each class's step size E, [C].
        radius: How far a pixel may be from `x`.
        bounds: The range of a pixel, or None for images that are already normalised.

    Returns:
        The next `x_adv`, detached. It is channels-last if `x_adv` is, and contiguous otherwise.
    """
    low, high = (-math.inf, math.inf) if bounds is None else bounds
    return native.adversarial_step.default(x_adv, x, grad, target, class_eps, radius, low, high)


@fake("adversarial_step")
def _(x_adv: Tensor, *others: object) -> Tensor:
    channels_last = not x_adv.is_contiguous() and x_adv.is_contiguous(memory_format=torch.channels_last)
    return torch.empty_like(x_adv, memory_format=torch.channels_last if channels_last else torch.contiguous_format)


not_differentiable("adversarial_step")
