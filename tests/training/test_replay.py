"""A step is safe to capture once and replay, and one that is not is found out."""

import itertools
import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from aatmatch_fast import TrainingError, check_replay, methods
from aatmatch_fast.methods import Losses, Method
from aatmatch_fast.methods.fixmatch import FixMatch
from aatmatch_fast.runs.replay_check import ReplayError
from aatmatch_fast.training import generators
from aatmatch_fast.training.graph import launcher
from aatmatch_fast.training.rehearsal import rehearsal, replay_obstacle
from tests.reliability.processes import exit_code, spawn
from tests.training import cases

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


class Weighted(Method):
    """A supervised loss times a weight, which each faulty subclass works out in its own way."""

    def __init__(self, settings, task):
        super().__init__(settings, task)
        self.calls = 0
        self.register_buffer("level", torch.ones(()))

    def weight(self, losses):
        return self.level.mul_(0.9).clone()

    def forward(self, batch, context):
        losses = F.cross_entropy(context.student(batch.images), batch.labels, reduction="none")
        return Losses({"supervised": self.weight(losses.detach()) * losses.mean()})


def python_counter(self, losses):
    self.calls += 1
    return 1 / self.calls


def late_counter(self, losses):
    self.calls += 1
    return 1.0 if self.calls < 1000 else 0.5


def rebound_buffer(self, losses):
    self.level = self.level * 0.9
    return self.level


FAULTS = {
    "counter": (python_counter, r"Replay and eager steps differ.*method\.calls"),
    "late counter": (late_counter, r"method\.calls changes on the host"),
    "rebound buffer": (rebound_buffer, r"Replay and eager steps differ.*method\.level"),
    "item": (lambda self, losses: losses.max().item(), "read on the host"),
    "mask": (lambda self, losses: losses[losses > 0].mean(), "shape that depends on the data"),
    "masked write": (lambda self, losses: losses.clone().index_put_([losses > -1], losses).sum(), "depends on the"),
    "nonzero": (lambda self, losses: losses.nonzero().sum(), "shape that depends on the data"),
    "host values": (lambda self, losses: torch.tensor([1.0, 2.0]).sum(), "built from Python values"),
    "host random": (lambda self, losses: random.random(), "Python's random generator"),
}


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"optimizer.name": "adam", "optimizer.ramp_up": 0.9, "train.precision": "bf16"},
        {"model.name": "wrn-28-2", "method.tau": 0.4, "method.epsilon": 0.01, "method.attack_steps": 2},
        {"train.weak_pass": "own", "method.epsilon": 0.01},
        {"train.weak_pass": "own", "method.attack_every": 2},
        {"model.name": "swift", "method.tau": 0.1, "train.precision": "bf16"},
        {"augment.storage": "disk"},
        {"augment.pipeline": "dali"},
    ],
    ids=["default", "adam", "wrn", "own pass", "half attacked", "swift", "streamed", "dali"],
)
def test_a_traced_aatmatch_step_replays_as_eager(settings):
    check_replay("aatmatch", settings)


def test_state_that_changes_in_place_passes(monkeypatch):
    monkeypatch.setitem(methods.METHODS, "weighted", Weighted)
    check_replay("weighted", network=nn.Sequential(nn.Flatten(), nn.Dropout(), nn.Linear(768, 3)))


@pytest.mark.parametrize("fault", FAULTS)
def test_a_method_with_work_on_the_host_fails(fault, monkeypatch):
    weight, message = FAULTS[fault]
    monkeypatch.setitem(methods.METHODS, "faulty", type("Faulty", (Weighted,), {"weight": weight}))
    with pytest.raises(ReplayError, match=message):
        check_replay("faulty")


class Counting(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Flatten(), nn.Dropout(), nn.Linear(768, 3))
        self.seen = []

    def forward(self, images):
        self.seen.append(len(images))
        return super().forward(images)


def test_a_rehearsal_leaves_no_trace(device):
    step = cases.trainer(network=Counting(), device=str(device)).step
    before, seen = cases.snapshot(step) | generators.state(step.device), list(step.student.network.seen)
    with rehearsal(step):
        step.advance()
        assert cases.differing(before, cases.snapshot(step) | generators.state(step.device))
    assert not cases.differing(before, cases.snapshot(step) | generators.state(step.device))
    assert step.student.network.seen == seen


def test_the_reason_that_a_network_cannot_be_captured_is_named(device):
    assert replay_obstacle(cases.trainer(device=str(device)).step) is None
    assert "network.seen" in replay_obstacle(cases.trainer(network=Counting(), device=str(device)).step)
    averaging = nn.Sequential(nn.BatchNorm2d(3, momentum=None), nn.Flatten(), nn.Linear(768, 3))
    assert "read on the host" in replay_obstacle(cases.trainer(network=averaging, device=str(device)).step)


@needs_gpu
@pytest.mark.parametrize("method", methods.METHODS)
def test_graph_replay_equals_eager_steps(method):
    states = []
    for graph in (True, False):
        settings = {"train.graph": graph, "train.deterministic": True}
        trainer = cases.trainer(settings, device="cuda", method=method, steps=300, log_every=100)
        said = []
        with launcher(trainer.step, said.append) as launch:
            assert (launch is trainer.step) == (not graph), said
        trainer.fit()
        states.append(trainer.step.state())
    assert not cases.differing(*states)


@needs_gpu
def test_a_network_that_cannot_be_captured_runs_eagerly_and_says_so_once():
    step, said = cases.trainer(network=Counting(), device="cuda").step, []
    with launcher(step, said.append) as launch:
        assert launch is step
    assert len(said) == 1 and "network.seen" in said[0]


def unused_graph_memory():
    return [part for part in torch.cuda.memory_snapshot() if any(part["segment_pool_id"]) and not part["active_size"]]


def train_through_a_graph():
    with launcher(cases.trainer(device="cuda").step, print) as launch:
        launch()
        assert unused_graph_memory()
    assert not unused_graph_memory()


@needs_gpu
def test_a_graphs_memory_is_given_back():
    assert exit_code(spawn(train_through_a_graph)) == 0


class Waiting(nn.Sequential):
    """Breaks a capture in a way that no rehearsal sees."""

    def forward(self, images):
        torch.cuda.synchronize()
        return super().forward(images)


def train_after_a_failed_capture():
    step, said = cases.trainer(network=Waiting(nn.Flatten(), nn.Dropout(), nn.Linear(768, 3)), device="cuda").step, []
    with launcher(step, said.append) as launch:
        assert launch is step and len(said) == 1
        assert not unused_graph_memory()
    step.advance()
    assert step.number == 1 and step.meter.failed_step() is None


@needs_gpu
def test_training_goes_on_after_a_cuda_capture_that_fails():
    assert exit_code(spawn(train_after_a_failed_capture)) == 0


@needs_gpu
@pytest.mark.parametrize("method", methods.METHODS)
def test_a_step_never_waits_for_the_gpu(method):
    step = cases.trainer(device="cuda", method=method).step
    step.advance()
    torch.cuda.set_sync_debug_mode("error")
    try:
        step.feed.prepare(1)
        step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert step.number == 2


def test_a_run_that_goes_nan_is_not_called_a_mismatch():
    with pytest.raises(TrainingError, match="not finite"):
        check_replay("supervised", {"optimizer.lr": 1e30})


def test_a_fault_behind_the_mask_is_found(monkeypatch):
    counter = itertools.count(1)

    class Drifting(FixMatch):
        def forward(self, batch, context):
            terms = super().forward(batch, context).terms
            return Losses(terms | {"unlabeled": next(counter) * terms["unlabeled"]})

    monkeypatch.setitem(methods.METHODS, "drifting", Drifting)
    check_replay("drifting", {"method.tau": 1.0})
    with pytest.raises(ReplayError, match="differ"):
        check_replay("drifting")
    with pytest.warns(match="went unchecked"):
        check_replay("fixmatch", {"method.tau": 1.0})
