"""Whole networks and whole steps on the fused convolutions."""

import copy
from collections import Counter
from functools import partial

import pytest
import torch

from aatmatch_fast.errors import InputError
from aatmatch_fast.models import NETWORKS
from aatmatch_fast.models.fused import fuse
from aatmatch_fast.models.wide_resnet import WideResNet
from tests.network.oracle import MODES, assert_as_good_as, images, outcome, randomised
from tests.training import test_parity


@pytest.mark.parametrize(("mode", "width"), [*((mode, 2) for mode in MODES), ("train", 1), ("train", 4), ("train", 8)])
def test_is_as_accurate_as_stock_autocast(hopper, mode, width):
    """At other widths than 2, some blocks keep the stock convolutions."""
    plain, inputs = randomised(WideResNet(5, depth=16, width=width)), [images(7, 3, 16, 16)]
    networks = fuse(copy.deepcopy(plain), "conv"), plain
    found, stock = (outcome(network, inputs, mode, hopper, autocast=torch.bfloat16) for network in networks)
    assert_as_good_as(found, stock, outcome(plain, inputs, mode, dtype=torch.float64))


@pytest.mark.parametrize(
    ("level", "bfloat16", "chained"), [("auto", True, 6), ("conv", True, 6), ("auto", False, 0), ("norm", True, 0)]
)
def test_the_level_decides_what_is_fused(hopper, level, bfloat16, chained):
    """The network was fused at another level before."""
    network = fuse(fuse(WideResNet(5, depth=10).to(hopper), "conv"), level)
    activities = [torch.profiler.ProfilerActivity.CPU]
    with (
        torch.profiler.profile(activities=activities) as profile,
        torch.autocast(hopper.type, torch.bfloat16, bfloat16),
    ):
        network(images(2, 3, 4, 4).to(hopper))
    assert Counter(event.name for event in profile.events())["aatmatch::conv_forward"] == chained


@pytest.mark.parametrize("uneven", [False, True], ids=["fresh", "uneven"])
def test_one_bfloat16_step(hopper, monkeypatch, uneven):
    monkeypatch.setattr(test_parity, "Twins", partial(test_parity.Twins, extra={"model.fusion": "conv"}, side=32))
    test_parity.test_one_bfloat16_step_is_no_worse_than_twice_autocast(hopper, uneven)


@pytest.mark.parametrize("network", [NETWORKS["tiny"], partial(WideResNet, depth=10, width=3)])
def test_refuses_a_network_with_nothing_to_fuse(network):
    with pytest.raises(InputError, match="need a Wide ResNet"):
        fuse(network(5, 3), "conv")


def test_refuses_where_it_cannot_run():
    with pytest.raises(InputError, match=r'Hopper GPU.*model.fusion = "norm"'), torch.autocast("cpu"):
        fuse(WideResNet(5, depth=10), "conv")(images(2, 3, 8, 8))
