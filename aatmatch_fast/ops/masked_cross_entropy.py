"""The loss on pseudo-labels."""

from typing import Any

import torch
from torch import Tensor

from aatmatch_fast.ops.library import fake, native, when_loaded

WEIGHT_MAPS = ("none", "linear", "concave", "convex")  # In the order of the kernels' WeightMap.


def masked_cross_entropy(
    logits: Tensor,
    target: Tensor,
    confidence: Tensor,
    thresholds: Tensor,
    weight_map: str = "convex",
    k: float = 5.0,
    max_confidence: Tensor | float | None = None,
) -> Tensor:
    """The mean over all rows, masked ones included, of mask · weight · cross-entropy (Eq. 9 and 11).

    Args:
        logits: [N, C]. The gradient goes to these alone.
        target: Each row's pseudo-label, int64 [N].
        confidence: Each pseudo-label's probability, [N].
        thresholds: T, [C]. A row is kept if its confidence is at least its class's threshold.
        weight_map: How γ = confidence / `max_confidence` becomes the weight λ: 1 ("none"), γ ("linear"),
            γ / (2 − γ) ("concave") or 1 − exp(−kγ) ("convex").
        k: The steepness of the convex map.
        max_confidence: The batch's largest confidence by default. Several ranks pass the largest of all.

    Returns:
        A float32 scalar, or a float64 one for float64 logits.
    """
    if weight_map not in WEIGHT_MAPS:
        raise ValueError(f"weight_map must be one of {', '.join(WEIGHT_MAPS)}, not {weight_map!r}")
    if max_confidence is not None and not isinstance(max_confidence, Tensor):
        max_confidence = logits.new_full((), max_confidence, dtype=torch.float64)
    return native.masked_cross_entropy.default(
        logits, target, confidence, thresholds, WEIGHT_MAPS.index(weight_map), k, max_confidence
    )[0]


@fake("masked_cross_entropy")
def _(logits: Tensor, *others: object) -> tuple[Tensor, Tensor]:
    dtype = torch.promote_types(logits.dtype, torch.float32)
    return logits.new_empty((), dtype=dtype), logits.new_empty((logits.shape[0], 3), dtype=dtype)


@fake("masked_cross_entropy_backward")
def _(grad_loss: Tensor, logits: Tensor, target: Tensor, saved: Tensor) -> Tensor:
    return logits.new_empty(logits.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    logits, target, saved = inputs[0], inputs[1], output[1]
    ctx.save_for_backward(logits, target, saved)
    ctx.mark_non_differentiable(saved)
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, grad_loss: Tensor | None, grad_saved: None) -> tuple[Tensor | None, ...]:
    if torch.is_grad_enabled():
        raise RuntimeError("masked_cross_entropy has no second derivative. Use the one in `reference`.")
    if grad_loss is None:
        return (None,) * 7
    return native.masked_cross_entropy_backward.default(grad_loss, *ctx.saved_tensors), *(None,) * 6


when_loaded(lambda: torch.library.register_autograd("aatmatch::masked_cross_entropy", _backward, setup_context=_save))
