"""Residual blocks on Hopper's tensor cores, with each norm, activation and sum inside a convolution.

A run of blocks is one autograd node, because its layers hand each other unfinished work: statistics that are yet to
be pooled going forward, and a gradient that is yet to pass through its batch norm coming back.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from aatmatch_fast.ops.library import native
from aatmatch_fast.ops.norm_act import norm_arguments, uses_batch_statistics

SHAPES = [(16, 32, 1), (32, 32, 1), (32, 64, 2), (64, 64, 1), (64, 128, 2), (128, 128, 1), (16, 128, 1)]
"""The inputs, outputs and stride of each layer that csrc/conv/layer.h has kernels for."""


class Layer(NamedTuple):
    """conv(leaky_relu(norm(x), slope)), for a 3×3 `weight` with zero padding and no bias."""

    norm: nn.BatchNorm2d
    slope: float
    weight: Tensor
    stride: int = 1
    shortcut: Tensor | None = None
    """The 1×1 filters with which a block that changes shape projects the same activations."""


def obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
    """Why the kernels cannot run on such activations."""
    if device.type != "cuda" or torch.cuda.get_device_capability(device)[0] != 9:
        return f"fused convolutions need a Hopper GPU (H100, H200), which {device} is not"
    if dtype not in (torch.bfloat16, torch.float16):
        return f"fused convolutions need bfloat16 or float16, not {dtype}"
    return None


def conv_chain(x: Tensor, blocks: Sequence[tuple[Layer, Layer]]) -> tuple[Tensor, Tensor | None]:
    """`x = second(first(x)) + x` for each block, with the projection in place of the last `x` if `first` has one.

    Returns:
        The result, and its moments for `norm_act` if the last norm uses batch statistics.
    """

    def ready(tensor: Tensor | None) -> Tensor | None:
        return None if tensor is None else tensor.to(x.dtype).contiguous(memory_format=torch.channels_last)

    layers = [layer for block in blocks for layer in block]
    parameters = [p for n, _, weight, _, shortcut in layers for p in (n.bias, n.weight, ready(weight), ready(shortcut))]
    out, moments = _Chain.apply(ready(x), layers, *parameters)
    return out, moments if len(moments) else None


class _Unfinished(NamedTuple):
    """A gradient that has come back to a norm's result, and what it takes to get it to the norm's input."""

    grad: Tensor
    x: Tensor
    skip: Tensor | None
    sums: Tensor
    affine: Tensor
    batch_statistics: bool


class _Chain(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, layers: Sequence[Layer], *parameters: Tensor | None) -> tuple[Tensor, Tensor]:
        modes = [uses_batch_statistics(layer.norm) for layer in layers]
        ctx.settings = [(layer.slope, layer.stride, mode) for layer, mode in zip(layers, modes, strict=True)]
        saved: list[Tensor | None] = []
        moments, residual = native.norm_moments.default(x) if modes[0] else None, None
        for i, (norm, slope, _, stride, _) in enumerate(layers):
            weight, shortcut = parameters[4 * i + 2 : 4 * i + 4]
            gather = modes[min(i + 1, len(layers) - 1)]
            layer = *norm_arguments(norm), slope, weight, shortcut, stride
            out, projected, moments, affine = native.conv_forward.default(
                x, moments if modes[i] else None, *layer, residual, gather, i
            )
            if any(ctx.needs_input_grad):
                saved += x, affine, weight, shortcut
            x, residual = out, None if i % 2 else x if shortcut is None else projected
        ctx.save_for_backward(*saved)
        ctx.mark_non_differentiable(moments)
        ctx.set_materialize_grads(False)
        assert moments is not None
        return x, moments

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor, _: None) -> tuple[Tensor | None, ...]:
        saved, wanted = ctx.saved_tensors, ctx.needs_input_grad[2:]
        grads: list[Tensor | None] = [None] * len(wanted)
        grad_block = grad.contiguous(memory_format=torch.channels_last)
        after, place = None, 0
        for i, (slope, stride, batch_statistics) in reversed(list(enumerate(ctx.settings))):
            x, affine, weight, shortcut = saved[4 * i : 4 * i + 4]
            ends_block, learns = i % 2 == 1, any(wanted[4 * i + 2 : 4 * i + 4])
            grad_projected = None if shortcut is None else grad_block
            keep = after is not None and (ends_block or learns)
            grad, sums, grad_out, totals = native.conv_input_gradient.default(
                x, affine, slope, weight, shortcut, stride, grad_projected, keep, place, *(after or [grad_block])
            )
            if after is None:
                grad_out = grad_block
            else:
                grads[4 * i + 4 : 4 * i + 6] = totals.unbind()
            if learns:
                square, projection = native.conv_weight_gradient.default(
                    x, affine, slope, stride, grad_out, grad_projected, place + 1
                )
                grads[4 * i + 2 : 4 * i + 4] = square, None if shortcut is None else projection
            place += 1 + learns
            grad_block = grad_out if ends_block else grad_block
            skip = None if ends_block or shortcut is not None else grad_block
            after = _Unfinished(grad, x, skip, sums, affine, batch_statistics)
        assert after is not None
        grad_x, totals = native.norm_act_backward.default(*after, 1.0)
        grads[:2] = totals.unbind()
        return grad_x, None, *grads
