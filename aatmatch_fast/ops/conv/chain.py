"""A run of fused convolutions, with its autograd.

The run is one autograd node because its layers hand each other unfinished work: statistics that are yet to be
pooled going forward, and a gradient that is yet to pass through its batch norm coming back.
"""

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from aatmatch_fast.ops.conv import launch
from aatmatch_fast.ops.conv.tiles import TILES
from aatmatch_fast.ops.library import native
from aatmatch_fast.ops.norm_act import run_norm, uses_batch_statistics


class Layer(NamedTuple):
    """conv(leaky_relu(norm(x), slope)), for a 3×3 `weight` with stride 1, zero padding and no bias."""

    norm: nn.BatchNorm2d
    slope: float
    weight: Tensor


def check_runnable(device: torch.device, dtype: torch.dtype) -> None:
    """Raise ValueError unless the kernels can run on activations of this device and dtype."""
    if os.environ.get("TRITON_INTERPRET") == "1":
        if dtype not in (torch.float16, torch.float32):
            raise ValueError(f"Triton's interpreter runs fused convolutions in float16 or float32, not {dtype}")
    elif device.type != "cuda" or torch.cuda.get_device_capability(device)[0] != 9:
        raise ValueError(f"fused convolutions need a Hopper GPU (H100, H200), which {device} is not")
    elif dtype not in (torch.bfloat16, torch.float16):
        raise ValueError(f"fused convolutions need bfloat16 or float16, not {dtype}")


def conv_chain(x: Tensor, residual: Tensor, layers: Sequence[Layer]) -> tuple[Tensor, Tensor | None]:
    """Run the last layer of a residual block, and then whole blocks of two layers with identity shortcuts.

    That is `x = layers[0](x) + residual`, and `x = second(first(x)) + x` for each further pair of layers.

    Returns:
        The result, and its moments for `norm_act` if the last norm uses batch statistics.
    """
    check_runnable(x.device, x.dtype)
    if len(layers) % 2 == 0 or any(layer.slope < 0 for layer in layers):
        raise ValueError("a chain has an odd number of layers, and no negative slope")
    parameters = [p for norm, _, weight in layers for p in (norm.bias, norm.weight, _channels_last(weight))]
    out, moments = _Chain.apply(_channels_last(x), _channels_last(residual), layers, *parameters)
    return out, moments if len(moments) else None


def _channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


class Unfinished(NamedTuple):
    """A gradient that has come back to a norm's result, and what it takes to get it to the norm's input."""

    grad: Tensor
    x: Tensor
    skip: Tensor | None
    sums: Tensor
    affine: Tensor
    batch_statistics: bool

    def finish(self) -> tuple[Tensor, Tensor]:
        """The gradient of `x`, and those of the norm's bias and weight."""
        return native.norm_act_backward.default(*self, 1.0)


def continue_backward(
    x: Tensor, affine: Tensor, weight: Tensor, slope: float, after: Unfinished, keep: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Finish the next norm's backward and take it through a layer.

    Returns what `launch.input_gradient` does, and the gradients of the next norm's bias and weight.
    """
    if TILES["input_gradient", x.shape[1]].folds_norm:
        totals = after.sums.sum(0)
        folded = after.x, after.affine, totals, after.batch_statistics, after.skip
        grad_norm, sums, grad_out = launch.input_gradient(x, affine, keep, weight, after.grad, slope, *folded)
    else:
        grad_out, totals = after.finish()
        grad_norm, sums, _ = launch.input_gradient(x, affine, False, weight, grad_out, slope)
    return grad_norm, sums, grad_out, totals


class _Chain(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, residual: Tensor, layers: Sequence[Layer], *parameters: Tensor
    ) -> tuple[Tensor, Tensor]:
        ctx.settings = [(layer.slope, uses_batch_statistics(layer.norm)) for layer in layers]
        saved: list[Tensor] = []
        moments = x.new_empty(0)
        for i, ((norm, slope, _), weight) in enumerate(zip(layers, parameters[2::3], strict=True)):
            affine = run_norm(x, None, moments if len(moments) else None, norm, slope, activate=False)[2]
            if any(ctx.needs_input_grad):
                saved += x, affine, weight
            ends_block, gather = i % 2 == 0, uses_batch_statistics(norm)
            x, moments = launch.forward(x, affine, gather, weight, residual if ends_block else None, slope)
            residual = x if ends_block else residual
        ctx.save_for_backward(*saved)
        ctx.mark_non_differentiable(moments)
        ctx.set_materialize_grads(False)
        return x, moments

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor, _: None) -> tuple[Tensor | None, ...]:
        saved, wanted = ctx.saved_tensors, ctx.needs_input_grad[3:]
        grads: list[Tensor | None] = [None] * len(wanted)
        grad_out = grad_residual = _channels_last(grad)
        after = None
        for i, (slope, batch_statistics) in reversed(list(enumerate(ctx.settings))):
            x, affine, weight = saved[3 * i : 3 * i + 3]
            ends_block, learns = i % 2 == 0, wanted[3 * i + 2]
            if after is None:
                grad, sums, _unused = launch.input_gradient(x, affine, False, weight, grad_out, slope)
            else:
                grad, sums, grad_out, totals = continue_backward(
                    x, affine, weight, slope, after, keep=ends_block or learns
                )
                grads[3 * i + 3 : 3 * i + 5] = totals.unbind()
            if learns:
                grads[3 * i + 2] = launch.weight_gradient(x, affine, grad_out, slope)
            grad_residual = grad_out if ends_block else grad_residual
            after = Unfinished(grad, x, None if ends_block else grad_residual, sums, affine, batch_statistics)
        assert after is not None
        grad_x, totals = after.finish()
        grads[:2] = totals.unbind()
        return grad_x, grad_residual, None, *grads
