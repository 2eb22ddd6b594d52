"""Max pooling that keeps a byte for each result, where stock PyTorch keeps eight and the input."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from aatmatch_fast.ops.library import fake, native


def max_pool(x: Tensor) -> Tensor:
    """`max_pool2d(x, 2, ceil_mode=True)`, channels-last."""
    return _MaxPool.apply(x)


class _MaxPool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        out, places = native.max_pool.default(x)
        ctx.save_for_backward(places)
        ctx.sides = x.shape[2:]
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return native.max_pool_backward.default(grad, *ctx.saved_tensors, *ctx.sides)


def _resized(x: Tensor, height: int, width: int) -> Tensor:
    return torch.empty(*x.shape[:2], height, width, dtype=x.dtype, device=x.device, memory_format=torch.channels_last)


@fake("max_pool")
def _(x: Tensor) -> tuple[Tensor, Tensor]:
    out = _resized(x, (x.shape[2] + 1) // 2, (x.shape[3] + 1) // 2)
    return out, torch.empty_like(out, dtype=torch.uint8)


@fake("max_pool_backward")
def _(grad: Tensor, places: Tensor, height: int, width: int) -> Tensor:
    return _resized(grad, height, width)
