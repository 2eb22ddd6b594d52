"""The loss, forward and backward. No row is masked, which is the fused op's slowest case."""

from functools import partial

import pytest
import torch

from aatmatch_fast import ops, reference
from bench.sizes import on_a_gpu


@pytest.mark.parametrize(("rows", "classes"), [(448, 10), on_a_gpu(448, 100), (448, 1000), on_a_gpu(77, 2), (3001, 37)])
def test_masked_cross_entropy(race, compiled, device, graph, rows, classes):
    logits = 3 * torch.randn(rows, classes, device=device)
    confidence, target = (logits + torch.randn_like(logits)).softmax(1).max(1)
    thresholds = torch.zeros(classes, device=device)

    def run(function):
        leaf = logits.detach().requires_grad_()
        loss = function(leaf, target, confidence, thresholds)
        return loss.detach(), *torch.autograd.grad(loss, leaf)

    functions = {"fast": ops.masked_cross_entropy, "eager": reference.masked_cross_entropy}
    functions["compiled"] = compiled(reference.masked_cross_entropy)
    check = partial(torch.testing.assert_close, rtol=1e-5, atol=1e-8)
    race({name: partial(run, function) for name, function in functions.items()}, check=check, graph=graph)
