import copy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

from aatmatch_fast.models import NETWORKS
from aatmatch_fast.models.fused import fuse
from aatmatch_fast.models.layers import NormAct
from aatmatch_fast.models.wide_resnet import WideResNet
from tests.network.oracle import MODES, assert_as_good_as, assert_within, images, outcome, randomised

PLAIN = {
    "tiny": lambda: NETWORKS["tiny"](5, 3),
    "swift": lambda: NETWORKS["swift"](5, 3),
    "wrn-16-2": lambda: WideResNet(5, depth=16),
    "wrn-10-1": lambda: WideResNet(5, depth=10, width=1),
}


def networks(name):
    plain = randomised(PLAIN[name]())
    return fuse(copy.deepcopy(plain), "norm"), plain


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", PLAIN)
def test_matches_the_plain_network(device, name, mode):
    inputs = [images(3, 3, 12, 9)]
    found, exact = (outcome(network, inputs, mode, device, torch.float64) for network in networks(name))
    assert_within(found, exact, 1e-10, 1e-12)


@pytest.mark.parametrize("mode", MODES)
def test_bfloat16_is_as_accurate_as_stock_autocast(device, mode):
    fused, plain = networks("wrn-16-2")
    inputs = [images(7, 3, 16, 16)]
    found, stock = (outcome(network, inputs, mode, device, autocast=torch.bfloat16) for network in (fused, plain))
    assert_as_good_as(found, stock, outcome(plain, inputs, mode, dtype=torch.float64))


def test_keeps_the_keys_and_the_parameters():
    plain = PLAIN["wrn-16-2"]()
    before = plain.state_dict(keep_vars=True)
    after = fuse(plain, "norm").state_dict(keep_vars=True)
    assert list(after) == list(before)
    assert all(after[key] is before[key] for key in before)


def test_leaves_a_subclass_to_its_own_forward():
    class Doubled(NormAct):
        def forward(self, x):
            return 2 * super().forward(x)

    assert type(fuse(nn.Sequential(Doubled(4)), "norm")[0]) is Doubled


def test_a_traced_step_is_fused_and_replays():
    fused, plain = (network.double() for network in networks("wrn-16-2"))

    def step(network, x):
        loss = network(x).square().sum() + network(x.flip(3)[:2]).sum()
        return torch.autograd.grad(loss, list(network.parameters()))

    x = images(3, 3, 8, 8, dtype=torch.float64)
    trace = make_fx(lambda x: step(fused, x))(x)
    step(plain, x)
    x = torch.randn_like(x)
    torch.testing.assert_close(trace(x), step(plain, x))
    torch.testing.assert_close(fused.state_dict(), plain.state_dict())
    assert "batch_norm" not in trace.code
    assert "leaky_relu" not in trace.code


def test_large_activations_reuse_their_memory():
    """It changes the allocator, so it gets a process of its own. A result here has 8,192 pages."""
    program = """
import resource, torch
from aatmatch_fast.linux.heap import keeping_freed_memory
from aatmatch_fast.models.fused import FusedNormAct
norm, x = FusedNormAct(32), torch.ones(256, 32, 32, 32).permute(0, 3, 1, 2)
with keeping_freed_memory():
    for _ in range(20):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        norm(x)
        print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""
    faults = subprocess.check_output([sys.executable, "-c", program], cwd=Path(__file__).parents[2]).split()
    assert min(map(int, faults)) < 10
