import json
import math

import numpy as np
import pytest
import torch
from torch import nn

from aatmatch_fast import InputError, data, evaluate, load_model, models
from aatmatch_fast.config.model import ModelSettings
from aatmatch_fast.config.optimizer import OptimizerSettings
from aatmatch_fast.training.schedule import learning_rate, model_momentum
from tests.training import cases


@pytest.mark.parametrize(("name", "classes", "count"), [("wrn-28-2", 10, 1_467_610), ("wrn-28-8", 100, 23_401_012)])
def test_the_wide_resnets_have_the_papers_sizes(name, classes, count):
    with torch.device("meta"):
        network = models.build(name, classes, data.ImageFormat(32, 32, 3))
    assert sum(parameter.numel() for parameter in network.parameters()) == count


def test_the_schedules_follow_their_formulas():
    def lr(progress, total=100, **settings):
        return float(
            learning_rate(*torch.tensor([progress, total], dtype=torch.float64), OptimizerSettings(**settings))
        )

    assert lr(0.5) == pytest.approx(0.03 * math.cos(7 * math.pi / 32))
    assert lr(0.25, schedule="linear") == pytest.approx(0.0225)
    assert [lr(0, total, rated_steps=25) for total in (9, 25, 400)] == pytest.approx([0.03, 0.03, 0.0075])
    ramped = {"schedule": "constant", "lr": 1.0, "ramp_up": 0.2, "ramp_down": 0.1}
    assert [lr(x, **ramped) for x in (0.1, 0.5, 0.95)] == pytest.approx([math.exp(-1.25), 1, math.exp(-3.125)])
    steps = torch.tensor([0.0, 10.0, 1e6], dtype=torch.float64)
    assert model_momentum(steps, ModelSettings()).tolist() == pytest.approx([0.1, 0.55, 0.999])
    assert model_momentum(steps, ModelSettings(momentum_warmup=False)).tolist() == [0.999] * 3


@pytest.mark.parametrize("backend", ["fast", "reference"])
def test_training_learns_and_its_folder_rebuilds_the_model(backend, device, tmp_path):
    floor = {"method.threshold_floor": 0.95}  # With the paper's zero thresholds, so short a run is erratic.
    trainer = cases.trainer(
        floor, cases.dataset(labeled=30), backend=backend, device=str(device), steps=80, batch_size=8, log_every=30
    )
    summary = trainer.fit(tmp_path)
    assert summary.test_error <= 15, "chance is 67%"
    assert (summary.labeled, summary.unlabeled, summary.steps, summary.ranks) == (30, 18, 80, 1)
    assert json.loads((tmp_path / "summary.json").read_text())["test_error"] == summary.test_error

    records = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert [record["step"] for record in records] == [30, 60, 80]
    terms = ("supervised", "unlabeled", "supervised_adversarial", "unlabeled_adversarial")
    assert records[0]["loss"] == pytest.approx(sum(records[0][term] for term in terms))
    assert records[0]["lr"] == pytest.approx(np.mean(0.03 * np.cos(7 * np.pi / 16 * np.arange(30) / 80)))

    stored = load_model(tmp_path).classifier.state_dict()
    assert not cases.differing(stored, {k: v.cpu() for k, v in trainer.step.momentum_model.state_dict().items()})
    assert evaluate(tmp_path, cases.save_npz(tmp_path / "data.npz"), device=str(device)).error == summary.test_error


class Awkward(nn.Module):
    """Frozen, tied, unused and lazy parameters, and a `view` that channels-last would break."""

    def __init__(self):
        super().__init__()
        self.frozen = nn.Conv2d(3, 8, 3, padding=1).requires_grad_(False)
        self.first, self.second = nn.Conv2d(8, 8, 3, padding=1), nn.Conv2d(8, 8, 3, padding=1)
        self.second.weight = self.first.weight
        self.norm = nn.BatchNorm2d(8)
        self.unused = nn.Linear(4, 4)
        self.head = nn.LazyLinear(3)

    def forward(self, images):
        features = self.norm(self.second(self.first(self.frozen(images)).relu())).relu()
        return self.head(features.view(len(images), -1).view(len(images), 8, -1).mean(2))


def test_any_module_trains(device, tmp_path):
    torch.manual_seed(0)
    network = Awkward()
    frozen, unused = network.frozen.weight.clone(), network.unused.weight.clone()
    summary = cases.trainer(network=network, device=str(device), steps=150, batch_size=8, log_every=50).fit(tmp_path)
    assert summary.test_error <= 20
    assert torch.equal(network.frozen.weight.cpu(), frozen) and torch.equal(network.unused.weight.cpu(), unused)
    assert network.first.weight is network.second.weight
    assert torch.equal(load_model(tmp_path, Awkward()).classifier.network.frozen.weight, frozen)
    with pytest.raises(InputError, match="module of your own"):
        load_model(tmp_path)


@pytest.mark.parametrize(
    ("network", "message"),
    [
        (nn.Sequential(nn.Flatten(), nn.Linear(768, 5)), r"\[2, 3\] logits, not shape \[2, 5\]"),
        (nn.Conv2d(1, 3, 16), "cannot take images of shape"),
        (nn.Sequential(nn.Flatten(), nn.Linear(768, 3)).requires_grad_(False), "no parameter to train"),
    ],
)
def test_a_module_that_does_not_fit_is_refused(network, message):
    with pytest.raises(InputError, match=message):
        cases.trainer(network=network).fit()


def test_the_smallest_batch_with_every_row_masked_is_finite_and_says_so(device):
    trainer = cases.trainer({"method.threshold_floor": 1.0}, batch_size=1, mu=1, device=str(device))
    assert "no prediction reached its threshold" in trainer.fit().warnings[0]
    assert all(tensor.isfinite().all() for tensor in trainer.step.state().values())


def test_pseudo_labels_in_one_class_are_reported():
    network = nn.Sequential(nn.Flatten(), nn.Linear(768, 3))
    with torch.no_grad():
        network[1].bias[1] = 1000
    assert "fell into one class" in cases.trainer(network=network, steps=1, lr=1e-6).fit().warnings[0]


def test_a_run_without_unlabeled_or_test_images_says_so():
    lines = list(cases.trainer(images=data.from_arrays(*cases.stripes())).fit().lines())
    assert "no unlabeled image" in lines[0] and "no error rate" in lines[-1]


def test_evaluating_logging_and_saving_change_no_training_state(tmp_path):
    quiet, busy = cases.trainer(log_every=100), cases.trainer(log_every=1, eval_every=1, checkpoint_every=1)
    quiet.fit()
    busy.fit(tmp_path)
    assert not cases.differing(quiet.step.state(), busy.step.state())
    assert all("test_error" in line for line in (tmp_path / "metrics.jsonl").read_text().splitlines())


def test_training_leaves_the_callers_generator_alone():
    before = torch.get_rng_state()
    cases.trainer().fit()
    assert torch.equal(before, torch.get_rng_state())


def test_minutes_become_steps_once_and_timing_them_leaves_no_trace(tmp_path, monkeypatch):
    monkeypatch.setattr("aatmatch_fast.training.clock._SHARE_USED", 0.01)
    timed = cases.trainer(steps=None, minutes=2)
    steps = timed.fit(tmp_path).steps
    assert cases.trainer(steps=None, minutes=2).fit(tmp_path).steps == steps
    counted = cases.trainer(steps=steps)
    counted.fit()
    assert not cases.differing(timed.step.state(), counted.step.state())
    with pytest.raises(InputError, match="too short"):
        cases.trainer(steps=None, minutes=1e-6).fit()


def test_tensorboard_gets_the_metrics(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    cases.trainer({"train.tensorboard": True}).fit(tmp_path)
    board = events.EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [event.step for event in board.Scalars("loss")] == [2, 4, 6]
