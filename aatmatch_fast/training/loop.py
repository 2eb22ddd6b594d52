"""The steps of a run, with the logging, evaluation and checkpoints between them."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import torch

from aatmatch_fast.errors import Interrupted, StopTraining, TrainingError
from aatmatch_fast.linux.threads import SlowdownNotice
from aatmatch_fast.training import generators
from aatmatch_fast.training.checkpoints import Checkpoint
from aatmatch_fast.training.clock import StepClock
from aatmatch_fast.training.progress import ProgressDisplay
from aatmatch_fast.training.signals import StopRequest
from aatmatch_fast.training.step import Step

Callback = Callable[[int, dict[str, float]], object]
"""Is given the number of steps done and the metrics, whenever they are logged."""


class Records(Protocol):
    path: Path | None

    def log(self, step: int, values: dict[str, float]) -> None: ...

    def save(self, checkpoint: Checkpoint) -> None: ...


@dataclass(frozen=True)
class Evaluation:
    every: int
    measure: Callable[[], dict[str, float]]


def run_steps(
    step: Step,
    launch: Callable[[], None],
    recorder: Records,
    evaluation: Evaluation | None,
    display: ProgressDisplay,
    callbacks: Sequence[Callback] = (),
) -> float | None:
    """Train to the last step, or until a callback stops it, and return the milliseconds that a step took."""
    train, total, clock = step.settings.train, int(step.total), StepClock(step.device)
    saved_at, notice = time.monotonic(), SlowdownNotice()
    watched = step.ranks.collect(bool(callbacks))[0]

    def due(done: int, every: int | None) -> bool:
        return done == total or (every is not None and done % every == 0)

    def interrupted(done: int, signal: int) -> Interrupted:
        saved = f", and saved in {recorder.path}" if recorder.path else ""
        return Interrupted(f"Stopped after step {done} of {total}{saved}.", signal)

    with StopRequest() as stop:
        for done in range(int(step.number) + 1, total + 1):
            step.feed.prepare(done - 1)
            launch()
            clock.tick()
            display.advance()
            if step.device.type == "cpu":
                notice.check()

            # Signals and clocks differ between ranks, which must stop and save at the same step.
            overdue = time.monotonic() - saved_at > 60 * train.checkpoint_minutes
            signal, overdue = step.ranks.maximum(torch.tensor([stop.signal, overdue])).tolist()
            evaluating = evaluation is not None and due(done, evaluation.every)
            logging = evaluating or due(done, train.log_every)
            saving = signal or overdue or due(done, train.checkpoint_every)
            if not (logging or saving):
                continue

            with clock.paused():
                _check_finite(step, weights=saving)
                if logging:
                    values = step.meter.take() | (evaluation.measure() if evaluation and evaluating else {})
                    recorder.log(done, values)
                    display.show(done, values)
                ending = _call(callbacks, step, done, values) if logging and watched else None
                if ending and not saving:
                    _check_finite(step, weights=True)
                if saving or ending:
                    recorder.save(Checkpoint.of(step))
                    saved_at = time.monotonic()
            if isinstance(ending, StopTraining):
                break
            if ending:
                raise ending
            if signal:
                raise interrupted(done, signal)
    if signal := int(step.ranks.maximum(torch.tensor([stop.signal]))):  # It came during the last log or save.
        raise interrupted(int(step.number), signal)
    return clock.ms_per_step


def _call(callbacks: Sequence[Callback], step: Step, done: int, values: dict[str, float]) -> Exception | None:
    """On the first rank, whose callbacks all get their turn. Gives what ends the run, on every rank."""
    raised: list[Exception] = []
    for callback in callbacks if step.ranks.first else ():
        try:
            with generators.forked(step.device):
                callback(done, dict(values))
        except Exception as error:
            raised.append(error)
    ending = min(raised, key=lambda error: isinstance(error, StopTraining), default=None)
    stand_in = ending if isinstance(ending, StopTraining | None) else TrainingError(f"A callback failed: {ending!r}")
    shared = step.ranks.collect(stand_in)[0]
    return ending or shared


def _check_finite(step: Step, weights: bool) -> None:
    """The weights are checked too before a save, since a finite loss can have an infinite gradient."""
    failed, what = step.meter.failed_step(), "loss"
    if failed is None and weights:
        tensors = [*step.student.parameters(), *step.method.parameters(), *step.update.state().values()]
        if not torch.stack([tensor.isfinite().all().to(step.device) for tensor in tensors]).all():
            failed, what = int(step.number), "update"
    if failed is not None:
        raise TrainingError(
            f"The {what} was not finite at step {failed}. No checkpoint was written since. "
            "Start a new run with a lower --lr, or with --precision fp32."
        )
