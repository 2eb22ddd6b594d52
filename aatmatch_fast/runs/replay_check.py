"""A check, which needs no GPU, that a method or a network is safe to replay as a CUDA graph."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from torch import nn

from aatmatch_fast import data, methods, torch_private
from aatmatch_fast.augment.own import Augmentations
from aatmatch_fast.errors import TrainingError
from aatmatch_fast.models.backbone import Backbone
from aatmatch_fast.runs.config import Config
from aatmatch_fast.runs.trainer import Trainer
from aatmatch_fast.training import generators
from aatmatch_fast.training.rehearsal import rehearsal, replay_obstacle
from aatmatch_fast.training.step import Step

# The plan is drawn for at most 256 steps at a time, so these cross a refill.
_STEP_NUMBERS = (0, 1, 255, 256, 257)


class ReplayError(AssertionError):
    """The step would not give its eager result when replayed."""


def check_replay(
    method: str = "aatmatch",
    settings: Mapping[str, Any] | None = None,
    *,
    network: nn.Module | Backbone | None = None,
    dataset: data.Dataset | None = None,
    augment: Augmentations | None = None,
) -> None:
    """Raise `ReplayError` unless a trace of one step, replayed, trains exactly as eager steps do.

    The steps run on the CPU and cross a refill of the plan. `settings` are by dotted key. By default the data
    is 24 random colour images, 16 pixels wide, in 3 classes. A fresh network is not confident, so a method's `tau` is
    tried at 0 too, unless it is given. If its `mask_rate` is 0 throughout, a warning says that a loss went unchecked.
    """
    settings = dict(settings or {})
    lowered = [{"method.tau": 0.0}] if "method.tau" in methods.setting_keys(method) - settings.keys() else []
    idle = [_check(method, more | settings, network, dataset, augment) for more in ({}, *lowered)]
    if all(idle):
        unchecked = "No pseudo-label was kept, so their loss went unchecked. Give settings with a lower threshold."
        warnings.warn(unchecked, stacklevel=2)


def _check(
    method: str,
    settings: Mapping[str, Any],
    network: nn.Module | Backbone | None,
    dataset: data.Dataset | None,
    augment: Augmentations | None,
) -> bool:
    """Gives whether every pseudo-label was masked."""
    small = {"train.batch_size": 4, "train.mu": 2, "train.steps": 300, "train.precision": "fp32"}
    # The demo's recipe has no floor under the thresholds, which would mask the unlabeled loss of a fresh network.
    config = Config("digits", method=method, device="cpu", settings={"data.labels": None, **small, **settings})
    if dataset is None:
        images = np.random.default_rng(0).integers(0, 256, (24, 16, 16, 3), dtype=np.uint8)
        dataset = data.from_arrays(images, np.where(np.arange(24) < 9, np.arange(24) % 3, -1))

    @contextmanager
    def fresh_step() -> Iterator[Step]:
        step = Trainer(config, dataset, deepcopy(network), augment=augment, quiet=True).step
        with closing(step.feed), generators.forked(step.device):
            yield step

    with fresh_step() as step:
        expected = _train(step, step)
        if any(tensor.isnan().any() for tensor in expected.values()) or step.meter.failed_step():
            raise TrainingError("The eager steps are not finite, so replay cannot be judged. Try a lower optimizer.lr.")
        obstacle, idle = replay_obstacle(step), step.meter.take().get("mask_rate") == 0
    with fresh_step() as step:
        with rehearsal(step):
            step.advance()
            step.feed.prepare(int(step.number))
            try:
                trace = torch_private.trace(step)
            except RuntimeError as error:
                raise ReplayError(f"The step cannot be traced: {obstacle or error}.") from error
        replayed = _train(step, trace)

    differing = [name for name in expected if not torch.equal(expected[name], replayed[name])]
    if differing:
        cause = obstacle or "the step depends on something outside its tensors"
        raise ReplayError(f"Replay and eager steps differ in {len(differing)} tensors: {cause}.")
    if obstacle:
        raise ReplayError(f"The step cannot be captured: {obstacle}.")
    return idle


def _train(step: Step, launch: Callable[[], None]) -> dict[str, torch.Tensor]:
    generators.seed(step.device, 0)
    for number in _STEP_NUMBERS:
        step.number.fill_(number)
        step.feed.prepare(number)
        with torch.no_grad():
            launch()
    return {name: tensor.clone() for name, tensor in step.state().items()}
