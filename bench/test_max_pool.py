"""Pooling, forward and backward, against stock PyTorch's."""

from functools import partial

import pytest
import torch

from aatmatch_fast import hardware
from aatmatch_fast.models.layers import MaxPool
from aatmatch_fast.ops.max_pool import max_pool
from bench.sizes import on_a_gpu


@pytest.mark.parametrize("shape", [(128, 31, 31, 32), on_a_gpu((512, 31, 31, 128)), (33, 7, 7, 20)], ids=str)
def test_max_pool(race, device, graph, shape):
    x = torch.randn(shape, device=device).to(hardware.fast_dtype(device)).permute(0, 3, 1, 2)

    def both_ways(pool):
        out = pool(leaf := x.detach().requires_grad_())
        return torch.autograd.grad(out, leaf, out)

    race({"fast": partial(both_ways, max_pool), "eager": partial(both_ways, MaxPool())}, graph=graph)
