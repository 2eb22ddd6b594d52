"""Callbacks, and the accuracy of the pseudo-labels."""

import gc
import json
from types import FunctionType, ModuleType

import numpy as np
import pytest
import torch

from aatmatch_fast import InputError, StopTraining, Trainer, data, methods
from aatmatch_fast.methods import Losses
from aatmatch_fast.methods.fixmatch import FixMatch
from aatmatch_fast.training.hidden_labels import HiddenLabels
from tests.training import cases

IMAGES, LABELS = cases.stripes()


def watched(*callbacks, **flags):
    return Trainer(cases.config(**flags), cases.dataset(), callbacks=callbacks, quiet=True)


def logged(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def test_a_callback_gets_what_is_logged_and_changes_nothing(tmp_path):
    seen = []

    def noisy(step, metrics):
        torch.rand(3), metrics.clear()
        return True

    trainer = watched(
        noisy, lambda step, metrics: seen.append({"step": step, **metrics}), method="mixmatch", eval_every=3
    )
    trainer.fit(tmp_path / "run")
    assert seen == logged(tmp_path / "run") and [record["step"] for record in seen] == [2, 3, 4, 6]
    (plain := watched(method="mixmatch")).fit()
    torch.testing.assert_close(
        trainer.model.classifier.state_dict(), plain.model.classifier.state_dict(), atol=0, rtol=0
    )


def test_a_callback_ends_the_run_with_a_whole_result(tmp_path):
    def stop(step, metrics):
        if step == 4:
            raise StopTraining

    later = []
    summary = watched(stop, lambda step, _: later.append(step)).fit(tmp_path / "run")
    assert summary.steps == 4 and later == [2, 4] and "after 4 of 6 steps" in summary.warnings[0]
    assert summary.test_error is not None and (tmp_path / "run/report.html").exists()
    assert watched().fit(tmp_path / "run") == summary


def test_a_callback_that_fails_costs_no_step(tmp_path):
    with pytest.raises(ZeroDivisionError):
        watched(lambda step, _: 1 / (4 - step)).fit(tmp_path / "run")
    steps = []
    watched(lambda step, _: steps.append(step)).fit(tmp_path / "run")
    watched().fit(tmp_path / "whole")
    assert steps == [6] and len({(tmp_path / run / "model.safetensors").read_bytes() for run in ("run", "whole")}) == 1


def test_callbacks_must_be_functions():
    with pytest.raises(InputError, match="list of functions"):
        watched("print")


def test_the_accuracies_count_the_hidden_rows_of_each_interval(monkeypatch):
    seen, records = [], []

    class Guessing(FixMatch):
        def forward(self, batch, context):
            seen.append(batch.index.numpy().copy())
            return Losses(super().forward(batch, context).terms, {}, (batch.index // 2 % 3, batch.index % 4 == 0))

    monkeypatch.setitem(methods.METHODS, "guessing", Guessing)
    config = cases.config(method="guessing", labels=9, log_every=3)
    trainer = Trainer(config, data.from_arrays(IMAGES, LABELS), callbacks=[lambda _, m: records.append(m)], quiet=True)
    trainer.fit()
    for rows, metrics in zip(np.reshape(seen, (2, -1)), records, strict=True):
        rows = rows[~np.isin(rows, trainer.setup.labeled)]
        right = rows // 2 % 3 == LABELS[rows]
        assert metrics["pseudo_label_accuracy"] == pytest.approx(right.mean())
        assert metrics["kept_pseudo_label_accuracy"] == pytest.approx(right[rows % 4 == 0].mean())


@pytest.mark.parametrize(
    "method", sorted({*methods.METHODS} - {"supervised", "pi", "temporal-ensembling", "mean-teacher", "vat"})
)
def test_other_hidden_labels_change_the_accuracy_and_no_weight(method, tmp_path):
    np.save(tmp_path / "split.npy", np.arange(9))
    steps = []
    for shift in range(3):
        labels = np.where(np.arange(48) < 9, LABELS, (LABELS + shift) % 3)
        steps.append(
            cases.trainer(images=data.from_arrays(IMAGES, labels), method=method, split=tmp_path / "split.npy").step
        )
        torch.manual_seed(0)
        for _ in range(2):
            steps[-1].advance()
    assert sum(step.meter.take()["pseudo_label_accuracy"] for step in steps) == pytest.approx(1)
    assert not cases.differing(steps[0].state(), steps[1].state())


def test_nothing_that_a_method_is_given_leads_to_the_hidden_labels(monkeypatch):
    reached = {}

    class Prying(FixMatch):
        def forward(self, batch, context):
            pending = [self, batch, context]
            while pending:
                if id(thing := pending.pop()) not in reached and not isinstance(
                    thing, type | ModuleType | FunctionType
                ):
                    reached[id(thing)] = thing
                    pending += gc.get_referents(thing)
            assert set(batch.pool_labels[~torch.isin(batch.index, labeled)].tolist()) == {-1}
            return super().forward(batch, context)

    monkeypatch.setitem(methods.METHODS, "prying", Prying)
    trainer = cases.trainer(images=data.from_arrays(IMAGES, LABELS), method="prying", labels=9)
    labeled = torch.tensor(trainer.setup.labeled)
    trainer.step.advance()
    assert id(trainer.step.student) in reached
    assert not [thing for thing in reached.values() if isinstance(thing, HiddenLabels | data.ImageSet)]


def test_with_nothing_hidden_or_nothing_kept_there_is_no_figure():
    step = cases.trainer().step
    step.advance()
    assert "pseudo_label_accuracy" not in step.meter.take()
    step = cases.trainer({"method.tau": 1.0}, data.from_arrays(IMAGES, LABELS), method="fixmatch", labels=9).step
    step.advance()
    assert [name for name in step.meter.take() if "accuracy" in name] == ["pseudo_label_accuracy"]
