import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

from aatmatch_fast.config.optimizer import OptimizerSettings
from aatmatch_fast.ops.fused_update import fused_update
from aatmatch_fast.ops.library import native
from aatmatch_fast.ranks import Ranks
from aatmatch_fast.training.fused_update import FusedUpdate
from aatmatch_fast.training.update import PlainUpdate, trainable
from tests.ops.checks import assert_within_float32, spread_out, threads

SETTINGS = {
    "nesterov": OptimizerSettings(weight_decay=0.1),
    "momentum": OptimizerSettings(weight_decay=0.1, nesterov=False),
    "sgd": OptimizerSettings(weight_decay=0.1, momentum=0),
    "adam": OptimizerSettings(name="adam", weight_decay=0.1, beta2=0.95, eps=1e-3),
    "adamw": OptimizerSettings(name="adamw", weight_decay=0.1),
    "muon": OptimizerSettings(name="muon", weight_decay=0.1),
    "muon without Nesterov": OptimizerSettings(name="muon", nesterov=False, head_lr_factor=3),
}


class Trainee:
    """A network with frozen, tied, empty, sliced and channels-last parameters, a head, and an update for them."""

    def __init__(self, update, settings, device, dtype, ranks=None):
        torch.manual_seed(0)
        layers = [
            nn.Conv2d(3, 5, 3),
            nn.BatchNorm2d(5),
            nn.Linear(67, 71),
            nn.Linear(67, 71),
            nn.Linear(3, 1),
        ]
        self.student = nn.Sequential(*layers).double().to(device, dtype, memory_format=torch.channels_last)
        self.student[3].weight = self.student[2].weight
        self.student[4].weight.requires_grad_(False)
        self.student.empty = nn.Parameter(torch.zeros(0, device=device, dtype=dtype))
        self.student.sliced = nn.Parameter(spread_out(torch.randn(4, 3).to(device, dtype)))
        self.student.unaligned = nn.Parameter(torch.randn(300).to(device, dtype)[1:])
        self.student.register_buffer("mask", torch.zeros(4099, dtype=torch.bool, device=device))
        self.momentum_model = copy.deepcopy(self.student).requires_grad_(False)
        self.heads = nn.Linear(5, 2).to(device, dtype)
        new = set(self.heads.parameters())
        self.update = update(self.student, self.momentum_model, self.heads, settings, ranks or Ranks(), new)
        self.device = device

    def arguments(self, seed, unused=0.0):
        """Move the buffers as a forward pass would, and draw the arguments of an update."""
        torch.manual_seed(seed)
        for buffer in self.student.buffers():
            buffer.copy_(torch.randint(3, buffer.shape))
        parameters = trainable(self.student, self.heads).values()
        gradients = [None if torch.rand(()) < unused else torch.randn(p.shape).to(p) for p in parameters]
        return gradients, *torch.rand(2).to(self.device, torch.float64)

    def state(self):
        modules = nn.ModuleDict({"student": self.student, "average": self.momentum_model, "heads": self.heads})
        return modules.state_dict() | self.update.state()


def assert_same_state(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-11, atol=1e-12, check_device=False)


@pytest.mark.parametrize("rule", SETTINGS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_matches_torch_optim(device, rule, dtype):
    fused = Trainee(FusedUpdate, SETTINGS[rule], device, dtype)
    plain = Trainee(PlainUpdate, SETTINGS[rule], "cpu", torch.float64)
    for seed, unused in enumerate([0.4, 0.0, 1.0, 0.4]):
        for trainee in (fused, plain):
            trainee.update(*trainee.arguments(seed, unused))
    actual, expected = fused.state(), plain.state()
    assert list(actual) == list(expected)
    if dtype == torch.float64:
        assert_same_state(actual, expected)
    for name in expected:
        assert_within_float32(actual[name], expected[name].double())


@pytest.mark.parametrize("rule", ["nesterov", "adam", "muon"])
def test_a_trace_replays(rule):
    traced, eager = (Trainee(FusedUpdate, SETTINGS[rule], "cpu", torch.float32) for _ in range(2))
    replay = make_fx(lambda *arguments: traced.update(*arguments))(*traced.arguments(0))
    eager.update(*eager.arguments(0))
    for seed in (1, 2):
        replay(*traced.arguments(seed))
        eager.update(*eager.arguments(seed))
    torch.testing.assert_close(traced.state(), eager.state(), rtol=0, atol=0)


def test_a_graph_from_before_the_update_is_refused():
    trainee = Trainee(FusedUpdate, SETTINGS["sgd"], "cpu", torch.float32)
    loss = trainee.heads.weight.square().sum()
    trainee.update(*trainee.arguments(0))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


class TwoRanks:
    """Stands in for the all-reduce. The first rank's call is recorded, and the second's gets the mean of both."""

    count = 2

    def __init__(self):
        self.sent = []

    def average_(self, values):
        self.sent.append(values.clone())
        values.copy_(torch.stack(self.sent).mean(0))


@pytest.mark.parametrize("rule", ["nesterov", "adam", "muon"])
def test_one_all_reduce_averages_gradients_and_buffers(device, rule):
    ranks = TwoRanks()
    first, second = (Trainee(FusedUpdate, SETTINGS[rule], device, torch.float64, ranks) for _ in range(2))
    alone = Trainee(PlainUpdate, SETTINGS[rule], device, torch.float64)
    for seed in (0, 2):
        ranks.sent.clear()
        theirs, *_ = first.arguments(seed)
        ours, *scalars = second.arguments(seed + 1)
        theirs = [None if (i + seed) % 2 else gradient for i, gradient in enumerate(theirs)]
        ours = [None if (i + seed) % 3 else gradient for i, gradient in enumerate(ours)]
        pairs = list(zip(theirs, ours, strict=True))
        assert len({(a is None, b is None) for a, b in pairs}) == 4
        mean = [None if a is b is None else sum(g for g in (a, b) if g is not None) / 2 for a, b in pairs]
        for shared, a, b in zip(*(t.student.buffers() for t in (alone, first, second)), strict=True):
            shared.copy_((a + b) / 2 if a.is_floating_point() else b)

        first.update(theirs, *scalars)
        second.update(ours, *scalars)
        alone.update(mean, *scalars)
        assert len(ranks.sent) == 2
        assert_same_state(second.state(), alone.state())


def make_inputs(device, sizes=(5, 7)):
    torch.manual_seed(0)
    lists = {
        name: [torch.randn(size).to(device) for size in sizes] for name in ("tensors", "gradients", "state", "averages")
    }
    scalars = {"lr": torch.tensor(0.5, device=device), "momentum": torch.tensor(0.75, device=device)}
    return lists | scalars | {"rule": "sgd", "weight_decays": [0.0] * len(sizes)}


def check_plain_sgd(device, sizes):
    inputs = make_inputs(device, sizes)
    values = [value - 0.5 * grad for value, grad in zip(inputs["tensors"], inputs["gradients"], strict=True)]
    averages = [old + 0.25 * (value - old) for old, value in zip(inputs["averages"], values, strict=True)]
    fused_update(**inputs)
    assert all(map(torch.equal, inputs["tensors"] + inputs["averages"], values + averages))


@given(sizes=st.lists(st.integers(0, 9) | st.integers(4090, 4100) | st.integers(0, 9000), max_size=3))
def test_any_sizes(device, sizes):
    check_plain_sgd(device, sizes)


@pytest.mark.parametrize("count", [1, 3])
def test_more_tensors_than_one_launch_takes(device, count):
    with threads(count):
        check_plain_sgd(device, [5000, *range(1, 260), 5000])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"gradients": [torch.zeros(5), torch.zeros(6)]}, r"a gradient must have shape \[7\], not \[6\]"),
        ({"tensors": [torch.zeros(5), torch.zeros(7).double()]}, "must be float32, not float64"),
        ({"tensors": [torch.zeros(5), torch.zeros(14)[::2]]}, "gaps or overlaps"),
        ({"averages": [torch.zeros(14)[::2]]}, "an average must have its tensor's strides"),
        ({"averages": [torch.zeros(7)] * 3}, "more gradients or averages than tensors"),
        ({"rule": "adam"}, "3 tensors of state"),
        ({"rule": "lion"}, "rule must be one of"),
        ({"lr": torch.zeros(2)}, "lr must hold one number"),
    ],
)
def test_bad_arguments(change, message):
    with pytest.raises((RuntimeError, ValueError), match=message):
        fused_update(**make_inputs("cpu") | change)


def test_opcheck(device):
    *lists, lr, momentum, _, decays = make_inputs(device).values()
    arguments = (*lists, None, lr, momentum, decays, 2, 0.9, 0.999, 1e-8)
    torch.library.opcheck(native.fused_update, arguments)
