"""Batch norm, leaky ReLU and the residual sum, against stock PyTorch, in each of the step's modes."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from aatmatch_fast.ops.norm_act import norm_act
from bench.sizes import on_a_gpu

SHAPES = [on_a_gpu((960, 32, 32, 32)), (512, 128, 8, 8), on_a_gpu((512, 512, 8, 8)), (77, 24, 28, 28)]
# Reads and writes of an activation. Forward: the sum takes 3 and the norm 2. Backward: 2, and then 4.
PASSES = {"eval": 4, "forward": 5, "forward and backward": 11}


def close_in_norm(results, others):
    """Single gradients may differ, where a rounding flips an activation."""
    for result, other in zip(results, others, strict=True):
        assert (result.float() - other.float()).norm() <= 5e-2 * other.float().norm()


@pytest.mark.parametrize("work", PASSES)
@pytest.mark.parametrize("shape", SHAPES, ids=lambda shape: "x".join(map(str, shape)))
def test_norm_act(race, record, compiled, device, graph, shape, work):
    x, residual, *grads = (
        torch.randn(shape, device=device).to(torch.bfloat16, memory_format=torch.channels_last) for _ in range(4)
    )
    backward = work.endswith("backward")

    def stock(x, norm, slope, residual):
        total = x + residual
        return F.leaky_relu(norm(total), slope, inplace=True), total

    def rival(function):
        norm = nn.BatchNorm2d(shape[1]).to(device).train(work != "eval").requires_grad_(backward)

        def run():
            leaf = x.detach().requires_grad_(backward)
            outputs = function(leaf, norm, 0.1, residual)
            return torch.autograd.grad(outputs, [leaf, norm.weight, norm.bias], grads) if backward else outputs

        return run

    source, destination = torch.rand(2, PASSES[work] * x.nbytes // 8, device=device)
    rivals = {"fast": rival(norm_act), "eager": rival(stock), "compiled": rival(compiled(stock))}
    rivals["copy"] = lambda: destination.copy_(source)
    timings = race(rivals, check=close_in_norm, yardsticks=["copy"], graph=graph, rounds=7)
    record(share_of_copy_bandwidth=round(timings["copy"].ms / timings["fast"].ms, 2))
