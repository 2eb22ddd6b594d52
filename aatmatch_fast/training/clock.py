"""How long a step takes, and how many fit into the time given."""

import itertools
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from aatmatch_fast.errors import InputError
from aatmatch_fast.hardware import synchronize
from aatmatch_fast.host_lead import HostLead
from aatmatch_fast.training.rehearsal import rehearsal
from aatmatch_fast.training.step import Step

_SHARE_USED = 0.95
# Enough to outlast the host's own work, such as drawing the plan, and little for a signal to wait for.
_LEAD_SECONDS, _LEAST_LEAD = 0.25, 2


class TooShort(InputError):
    """The time given holds no step."""


class StepClock:
    """Times the steps after the first few, without the pauses between them, and keeps the host close to them."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._lead = device, HostLead(device)
        self._warmup = 1 if device.type == "cpu" else 3
        self._ticks = self._steps = 0
        self._seconds = 0.0
        self._since = time.perf_counter()

    def tick(self) -> None:
        """Call this after each launch."""
        ended, seconds = self._steps - len(self._lead), self._seconds + time.perf_counter() - self._since
        self._lead.add_step(most=max(int(_LEAD_SECONDS * ended / seconds) if ended > 0 else 0, _LEAST_LEAD))
        self._ticks += 1
        self._steps += 1
        if self._ticks == self._warmup:
            synchronize(self._device)
            self._steps, self._seconds, self._since = 0, 0.0, time.perf_counter()

    @property
    def running(self) -> bool:
        """Whether a step has been timed."""
        return self._ticks > self._warmup

    @contextmanager
    def paused(self) -> Iterator[None]:
        synchronize(self._device)
        self._seconds += time.perf_counter() - self._since
        yield
        self._since = time.perf_counter()

    @property
    def ms_per_step(self) -> float | None:
        """As of the last pause."""
        return 1000 * self._seconds / self._steps if self._steps else None


def steps_within(deadline: float, step: Step, launch: Callable[[], None], once: float, each_step: float) -> int:
    """How many steps end by the deadline, with so many seconds of other work. It leaves no trace."""
    patience = min(0.02 * (deadline - time.monotonic()), 15)
    per_step = _seconds_per_step(step, launch, patience)
    left = _SHARE_USED * (deadline - time.monotonic()) - once
    steps = min(step.ranks.collect(int(left / (per_step + each_step))))
    if steps < 1:
        raise TooShort(f"The time given is too short for one step, which takes {per_step:.2g} s, and the evaluation.")
    return steps


def _seconds_per_step(step: Step, launch: Callable[[], None], patience: float) -> float:
    clock, began = StepClock(step.device), time.monotonic()
    with rehearsal(step):
        for number in itertools.count(int(step.number)):
            step.feed.prepare(number)
            launch()
            clock.tick()
            if any(step.ranks.collect(clock.running and time.monotonic() - began > patience)):
                break
        with clock.paused():
            return (clock.ms_per_step or 0.0) / 1000
