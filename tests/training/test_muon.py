"""Muon's direction against the singular values that it is defined by, and its update against torch's."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from aatmatch_fast.config.optimizer import OptimizerSettings
from aatmatch_fast.ranks import Ranks
from aatmatch_fast.reference import muon as plain
from aatmatch_fast.training import muon as fast
from aatmatch_fast.training.fused_update import FusedUpdate
from aatmatch_fast.training.update import PlainUpdate
from tests.training import cases

each_direction = pytest.mark.parametrize(
    "direction", [fast.muon_direction, plain.muon_direction], ids=["fast", "plain"]
)


def by_decomposition(gradient):
    left, values, right = torch.linalg.svd(gradient.double().flatten(1), full_matrices=False)
    values = values / values.norm()
    for _ in range(3):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    return (0.2 * max(len(left), right.shape[1]) ** 0.5 * left * values @ right).view(gradient.shape)


@each_direction
@given(shape=st.lists(st.integers(1, 9), min_size=2, max_size=4), scale=st.sampled_from([1e-6, 1.0, 1e6]))
def test_any_shape_and_scale(direction, shape, scale):
    gradient = scale * torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(direction(gradient), by_decomposition(gradient), rtol=0, atol=1e-10)


@pytest.mark.parametrize("rank", [1, 8, 160])
def test_float32_is_enough_at_any_rank(device, rank):
    torch.manual_seed(0)
    gradient = (torch.randn(160, rank) @ torch.randn(rank, 1152)).view(160, 128, 3, 3)
    found = fast.muon_direction(gradient.to(device, memory_format=torch.channels_last))
    assert found.is_contiguous(memory_format=torch.channels_last)
    exact = by_decomposition(gradient)
    assert (found.cpu() - exact).norm() <= 1e-4 * exact.norm()


@each_direction
def test_no_gradient_gives_no_step(direction):
    assert not direction(torch.zeros(3, 4)).any()


@pytest.mark.parametrize("update", [FusedUpdate, PlainUpdate])
@pytest.mark.parametrize("nesterov", [True, False])
def test_the_update_is_torchs_but_for_its_bfloat16(update, nesterov):
    torch.manual_seed(0)
    ours = nn.Linear(24, 16, bias=False)
    theirs, start = copy.deepcopy(ours), ours.weight.detach().clone()
    shared = {"lr": 0.01, "momentum": 0.8, "weight_decay": 4.0, "nesterov": nesterov}
    apply = update(ours, copy.deepcopy(ours), nn.Module(), OptimizerSettings(name="muon", **shared), Ranks())
    stock = torch.optim.Muon(theirs.parameters(), ns_steps=3, adjust_lr_fn="match_rms_adamw", **shared)
    for _ in range(4):
        theirs.weight.grad = torch.randn_like(start)
        apply([theirs.weight.grad], *torch.tensor([0.01, 0.5], dtype=torch.float64))
        stock.step()
    assert (ours.weight - theirs.weight).norm() <= 0.03 * (theirs.weight - start).norm()


def test_it_is_for_the_hidden_weights_alone():
    slots = cases.trainer({"optimizer.name": "muon"}, method="comatch").step.update.state()
    by_muon = [name.removeprefix("momentum_buffer.") for name in slots if name.startswith("momentum_buffer.")]
    assert by_muon == [f"student.network.{layer}.weight" for layer in (0, 2, 4, 6)]
