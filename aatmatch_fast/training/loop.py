"""The steps of a run, with the logging, evaluation and checkpoints between them."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import torch

from aatmatch_fast.errors import Interrupted, TrainingError
from aatmatch_fast.linux.threads import SlowdownNotice
from aatmatch_fast.training.checkpoints import Checkpoint
from aatmatch_fast.training.clock import StepClock
from aatmatch_fast.training.progress import ProgressDisplay
from aatmatch_fast.training.signals import StopRequest
from aatmatch_fast.training.step import Step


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
) -> float | None:
    """Train to the last step, and return the milliseconds that a step took."""
    train, total, clock = step.settings.train, int(step.total), StepClock(step.device)
    saved_at, notice = time.monotonic(), SlowdownNotice()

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
                if saving:
                    recorder.save(Checkpoint.of(step))
                    saved_at = time.monotonic()
            if signal:
                raise interrupted(done, signal)
    if signal := int(step.ranks.maximum(torch.tensor([stop.signal]))):  # It came during the last log or save.
        raise interrupted(total, signal)
    return clock.ms_per_step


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
