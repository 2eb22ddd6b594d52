"""An augmentation of the user's own."""

import itertools
import random
from functools import partial

import numpy as np
import pytest
import torch
from torchvision.transforms import v2

from aatmatch_fast import Config, InputError, Trainer, check_replay, compare, resume, train_baseline
from aatmatch_fast.runs.replay_check import ReplayError
from aatmatch_fast.training.rehearsal import replay_obstacle
from tests.training import cases


def noisy(views, deviation=0.1):
    return (views + deviation * torch.randn_like(views)).clamp(0, 1)


def dimmed(factor):
    return lambda views: factor * views


def trainer(augment, callbacks=(), **flags):
    return Trainer(cases.config(**flags), cases.dataset(), augment=augment, callbacks=callbacks, quiet=True)


def first_batch(step):
    step.feed.prepare(0)
    return step.feed.batch(step.number)


@pytest.mark.parametrize(
    ("augment", "factors"),
    [(dimmed(0.5), (0.5, 0.5, 0.5)), ({"strong": lambda views: views.mul_(0.25)}, (1, 1, 0.25))],
)
def test_each_kind_of_view_gets_its_function(augment, factors, device):
    ours, plain = (first_batch(trainer(each, device=str(device)).step) for each in (augment, None))
    expected = [factor * view for factor, view in zip(factors, (*plain.labeled, *plain.unlabeled), strict=True)]
    assert torch.equal(ours.images, torch.cat(expected)) and ours.images.stride() == plain.images.stride()
    assert all(map(torch.equal, (*ours.labeled, *ours.unlabeled), expected))


def test_a_run_resumes_exactly_and_only_with_its_augmentation(tmp_path):
    run = tmp_path / "run"
    with pytest.raises(ZeroDivisionError):
        trainer(noisy, [lambda *_: 1 / 0]).fit(run)
    for other in (None, partial(noisy, deviation=0.2), {"strong": noisy}):
        with pytest.raises(InputError, match="augmentation"):
            trainer(other).fit(run)
    trainer(noisy).fit(run)
    trainer(noisy).fit(tmp_path / "whole")
    trainer(None).fit(tmp_path / "plain")
    ours, whole, plain = ((tmp_path / name / "model.safetensors").read_bytes() for name in ("run", "whole", "plain"))
    assert ours == whole != plain
    with pytest.raises(InputError, match="no augmentation"):
        trainer(noisy).fit(tmp_path / "plain")
    with pytest.raises(InputError, match="an augmentation"):
        trainer(None).fit(tmp_path / "whole")


def test_the_commands_never_go_on_without_it(tmp_path):
    config = cases.config(data=cases.save_npz(tmp_path / "data.npz"))
    with pytest.raises(ZeroDivisionError):
        Trainer(config, augment=noisy, callbacks=[lambda *_: 1 / 0], quiet=True).fit(tmp_path / "run")
    for command in (resume, train_baseline):
        with pytest.raises(InputError, match="augmentation of yours"):
            command(tmp_path / "run")
    summary = Trainer(config, augment=noisy, quiet=True).fit(tmp_path / "run")
    assert resume(tmp_path / "run", quiet=True) == summary


@pytest.mark.parametrize(
    "make", [dimmed, lambda p: v2.Compose([v2.RandomErasing(p)]), lambda p: partial(noisy, deviation=p)]
)
def test_a_comparison_tells_its_settings_apart(make, tmp_path):
    options = {"methods": ["supervised"], "seeds": 1, "steps": 1, "quiet": True, "device": "cpu"}
    runs = [compare(cases.dataset(), out=tmp_path, augment=make(p), **options).results[0] for p in (0.5, 0.5, 0.25)]
    assert runs[0].folder == runs[1].folder != runs[2].folder and runs[2].status == "finished"


def test_it_asks_for_the_tuning():
    dataset = cases.dataset(side=24)
    steps = [Trainer(Config(device="cpu"), dataset, augment=augment).config.train.steps for augment in (None, noisy)]
    assert steps[0] == 0 < steps[1]


@pytest.mark.parametrize(
    ("augment", "message"),
    [
        (lambda views: views[..., 1:], r"shaped \[4, 3, 16, 16\], not torch.float32 \[4, 3, 16, 15\]"),
        (lambda views: None, "not a NoneType"),
        (v2.Normalize([0.5] * 3, [0.2] * 3), "Normalize"),
        ({"stronk": noisy}, "Did you mean strong"),
        ([noisy], "not a list"),
    ],
)
def test_a_bad_one_is_refused_before_anything_is_written(augment, message, tmp_path):
    with pytest.raises(InputError, match=message):
        trainer(augment).fit(tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_one_on_torchs_generator_replays():
    check_replay("supervised", augment=noisy)


@pytest.mark.parametrize(
    ("augment", "reason"),
    [
        (lambda views: views * random.random(), "Python's random generator"),
        (lambda views: views * 0.5 if views.mean() > 0.5 else views, "read on the host"),
        (lambda views, own=np.random.default_rng(0): views * own.random(), "random numbers of its own"),  # noqa: B008
        (lambda views, count=itertools.count(1): views / next(count), "state"),  # noqa: B008
    ],
)
def test_the_reason_that_one_cannot_be_replayed_is_named(augment, reason):
    assert reason in replay_obstacle(trainer(augment).step)
    with pytest.raises(ReplayError, match=reason):
        check_replay("supervised", augment=augment)
