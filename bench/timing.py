"""Times rivals in turns, so that a change in the machine's load or clock falls on all of them alike."""

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch

Rival = Callable[[], object]

CALLS_PER_GRAPH = 10  # One replay takes the host longer than a small kernel takes the GPU.


@dataclass(frozen=True)
class Timing:
    """The time of one call: the median over the rounds, and their interquartile range as a share of that."""

    ms: float
    spread: float


class Race:
    """Warms the rivals up, and finds how many calls of each fill a turn of `turn_seconds`.

    With `graph`, each rival is captured in a CUDA graph, and its replays are timed. That leaves out the host's
    work, as a training step does.
    """

    def __init__(
        self, rivals: Mapping[str, Rival], device: torch.device, *, graph: bool = False, turn_seconds: float = 0.03
    ) -> None:
        self._device = device
        self._calls_per_run = CALLS_PER_GRAPH if graph else 1
        self._rivals = {name: _captured(rival) if graph else rival for name, rival in rivals.items()}
        self.runs = {name: self._fill(name, turn_seconds) for name in rivals}
        self.seconds: dict[str, list[float]] = {name: [] for name in rivals}

    def round(self, without: str | None = None) -> None:
        """Give each rival a turn. A different one goes first each time."""
        names = list(self._rivals)
        first = len(self.seconds[names[0]]) % len(names)
        for name in names[first:] + names[:first]:
            if name != without:
                self.turn(name)

    def turn(self, name: str) -> None:
        self.seconds[name].append(self.time(name, self.runs[name]) / (self.runs[name] * self._calls_per_run))

    def timings(self) -> dict[str, Timing]:
        """The result of the rounds so far, of which there must be at least two."""
        timings = {}
        for name, seconds in self.seconds.items():
            low, median, high = statistics.quantiles(seconds, method="inclusive")
            timings[name] = Timing(1000 * median, (high - low) / median)
        return timings

    def _fill(self, name: str, seconds: float) -> int:
        """A call that takes a second is warm after one."""
        runs = 1
        if self.time(name, 1) < 1 or self._device.type == "cuda":
            while self.time(name, runs) < seconds:
                runs *= 2
        return runs

    def time(self, name: str, runs: int) -> float:
        rival = self._rivals[name]
        self._wait()
        start = time.perf_counter()
        for _ in range(runs):
            rival()
        self._wait()
        return time.perf_counter() - start

    def _wait(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)


def _captured(rival: Rival) -> Rival:
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            rival()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        for _ in range(CALLS_PER_GRAPH):
            rival()
    return graph.replay
