"""Batch norm and leaky ReLU in one op, with the residual sum that comes before them."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from aatmatch_fast.ops.library import fake, native


def norm_act(
    x: Tensor,
    norm: nn.BatchNorm2d,
    slope: float,
    residual: Tensor | None = None,
    moments: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Compute `total = x + residual` and `leaky_relu(norm(total), slope)`.

    Args:
        x: Images, [N, C, H, W]. They are copied first unless they are channels-last.
        norm: The layer whose parameters, statistics and mode apply. Its running statistics are updated as its
            own forward would update them. It is float64 for float64 images, and float32 for the rest.
        slope: The activation's slope below 0.
        residual: Images like `x`, or None.
        moments: The statistics of `x`, where the fused convolution that made it has gathered them.

    Returns:
        The activations, channels-last, and `total`. The gradients of the two are added in the same pass.
    """
    if residual is None:
        return _NormAct.apply(x, None, moments, norm.weight, norm.bias, norm, slope)[0], x
    return _NormAct.apply(x, residual, moments, norm.weight, norm.bias, norm, slope)


def uses_batch_statistics(norm: nn.BatchNorm2d) -> bool:
    return norm.training or norm.running_mean is None


def norm_arguments(norm: nn.BatchNorm2d) -> tuple[Tensor | float | None, ...]:
    """What the native ops need of the layer in its mode."""
    if norm.momentum is None or not norm.affine:
        raise ValueError("a fused batch norm needs affine=True and a momentum that is not None")
    frozen = norm.training and not norm.track_running_stats
    running = (None,) * 3 if frozen else (norm.running_mean, norm.running_var, norm.num_batches_tracked)
    return norm.weight, norm.bias, *running, norm.momentum, norm.eps


class _NormAct(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        residual: Tensor | None,
        moments: Tensor | None,
        weight: Tensor,
        bias: Tensor,
        norm: nn.BatchNorm2d,
        slope: float,
    ) -> tuple[Tensor, Tensor]:
        mode = uses_batch_statistics(norm)
        activated, total, affine = native.norm_act.default(
            x, residual, moments if mode else None, *norm_arguments(norm), slope, mode
        )
        ctx.save_for_backward(x if residual is None else total, affine)
        ctx.set_materialize_grads(False)
        ctx.settings = mode, slope
        return activated, total

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor | None, skip: Tensor | None) -> tuple[Tensor | None, ...]:
        grad_x, grad_weight, grad_bias = skip, None, None
        if grad is not None:
            x, affine = ctx.saved_tensors
            grad_x, totals = native.norm_act_backward.default(grad, x, skip, None, affine, *ctx.settings)
            grad_bias, grad_weight = totals.unbind()
        return grad_x, grad_x if ctx.needs_input_grad[1] else None, None, grad_weight, grad_bias, None, None


def _images_like(x: Tensor, wanted: bool = True) -> Tensor:
    """An op's result, or the empty tensor that stands for one that is not wanted."""
    return torch.empty_like(x, memory_format=torch.channels_last) if wanted else x.new_empty(0)


@fake("norm_act")
def _(x: Tensor, residual: Tensor | None, moments: Tensor | None, weight: Tensor, *others: Any) -> Any:
    return _images_like(x), _images_like(x, residual is not None), weight.new_empty(4, x.shape[1])


@fake("norm_act_backward")
def _(grad: Tensor, x: Tensor, skip: Tensor | None, sums: Tensor | None, affine: Tensor, *others: Any) -> Any:
    return _images_like(x), affine.new_empty(2, x.shape[1])
