"""The progress bar on a terminal, and a line now and then in a log file."""

import time
from collections.abc import Mapping
from datetime import timedelta
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

_SECONDS_BETWEEN_LINES = 30


class ProgressDisplay:
    def __init__(self, console: Console, start: int, total: int) -> None:
        self._console, self._start, self._total = console, start, total
        self._began = self._printed = time.monotonic()
        self._bar = Progress(
            BarColumn(bar_width=20),
            MofNCompleteColumn(),
            TextColumn("{task.description}", markup=False),
            TimeRemainingColumn(elapsed_when_finished=True),
            console=console,
            refresh_per_second=2,
            disable=not console.is_terminal,
        )
        self._task = self._bar.add_task("", total=total, completed=start)

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.stop()

    def advance(self) -> None:
        self._bar.advance(self._task)

    def show(self, step: int, values: Mapping[str, float]) -> None:
        formats = {"loss": "loss {:.3f}", "mask_rate": "mask rate {:.0%}"}
        formats["kept_pseudo_label_accuracy"] = "of which {:.0%} right"
        formats |= {f"{split}_error": split + " error {:.2f}%" for split in ("val", "test")}
        text = "  ".join(format.format(values[name]) for name, format in formats.items() if name in values)
        self._bar.update(self._task, description=text)
        now = time.monotonic()
        if self._bar.disable and (now - self._printed > _SECONDS_BETWEEN_LINES or step == self._total):
            left = (now - self._began) / (step - self._start) * (self._total - step)
            self._console.print(f"step {step}/{self._total}  {text}  {timedelta(seconds=round(left))} left")
            self._printed = now
