"""The optimiser's step and the momentum model's, in one pass over a list of tensors."""

from collections.abc import Sequence

from torch import Tensor

from aatmatch_fast.ops.library import fake, native, not_differentiable

RULES = ("sgd", "momentum", "nesterov", "adam", "adamw")  # In the order of the kernels' Rule.


def fused_update(
    tensors: Sequence[Tensor],
    gradients: Sequence[Tensor],
    state: Sequence[Tensor],
    averages: Sequence[Tensor],
    lr: Tensor,
    momentum: Tensor,
    *,
    rule: str,
    weight_decays: Sequence[float],
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    used: Tensor | None = None,
) -> None:
    """Apply the gradients as `torch.optim` does, then move the averages towards the results (Eq. 1).

    Args:
        tensors: Parameters and buffers, each dense in memory. The floating-point ones are all float32 or
            all float64.
        gradients: One for each of the first tensors.
        state: For each gradient in turn: SGD's momentum buffer, or Adam's two moments and then its float64
            count of steps, which the caller has already advanced.
        averages: One for each of the last tensors, which may have gradients too. An integer one gets a copy.
        lr: A scalar on the tensors' device.
        momentum: The share of itself that an average keeps, also such a scalar.
        rule: One of `RULES`. The first three are SGD with no momentum, plain momentum and Nesterov's.
        weight_decays: One for each gradient.
        betas: Adam's two decays. The first is also SGD's momentum.
        eps: The term that keeps Adam's denominator above 0.
        used: One number for each gradient. Where it is 0, the tensor and its state are left alone.
    """
    if rule not in RULES:
        raise ValueError(f"rule must be one of {', '.join(RULES)}, not {rule!r}")
    native.fused_update.default(
        tensors, gradients, state, averages, used, lr, momentum, weight_decays, RULES.index(rule), *betas, eps
    )


@fake("fused_update")
def _(*arguments: object) -> None:
    return None


not_differentiable("fused_update")
