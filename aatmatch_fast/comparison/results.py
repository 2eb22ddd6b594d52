"""What a comparison found, as a CSV file and a Markdown table."""

import csv
import html
import io
import json
import re
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from aatmatch_fast.data.table import as_text_cell
from aatmatch_fast.inference.uncertainty import Interval, seeds_interval
from aatmatch_fast.report.summary import Summary
from aatmatch_fast.terminal import visible

if TYPE_CHECKING:
    import pandas

Status = Literal["finished", "failed", "pending"]


@dataclass(frozen=True)
class Result:
    """One run. A pending one has not been started, was interrupted, or is being trained elsewhere."""

    method: str
    seed: int
    varied: dict[str, Any]
    folder: Path
    status: Status
    summary: Summary | None = None
    failure: str | None = None

    @property
    def test_error(self) -> float | None:
        return self.summary.test_error if self.summary else None

    @property
    def interval(self) -> Interval | None:
        return self.summary.test_error_interval if self.summary else None

    @property
    def ms_per_step(self) -> float | None:
        return self.summary.ms_per_step if self.summary else None


@dataclass(frozen=True)
class Group:
    """The runs that differ in their seed alone."""

    method: str
    varied: dict[str, str]
    results: list[Result]

    @property
    def errors(self) -> list[float]:
        return [result.test_error for result in self.results if result.test_error is not None]

    @property
    def mean(self) -> float | None:
        return statistics.fmean(self.errors) if self.errors else None

    @property
    def deviation(self) -> float | None:
        """The sample standard deviation, which one seed does not have."""
        return statistics.stdev(self.errors) if len(self.errors) > 1 else None

    @property
    def interval(self) -> Interval | None:
        """The mean's, for the luck of the seeds and of the test images together."""
        counts = [result.summary.held_out for result in self.results if result.summary and result.summary.held_out]
        return seeds_interval(self.errors, min(counts)) if counts else None

    @property
    def ms_per_step(self) -> float | None:
        times = [result.ms_per_step for result in self.results if result.ms_per_step is not None]
        return statistics.median(times) if times else None

    def error_text(self) -> str:
        if self.mean is None:
            return "none"
        return f"{self.mean:.2f}" if self.deviation is None else f"{self.mean:.2f} ± {self.deviation:.2f}"

    def seeds_text(self) -> str:
        """How many seeds the mean is of, and what became of the others."""
        missing = [
            f"{status}: {', '.join(f'seed {seed}' for seed in seeds)}"
            for status in ("failed", "pending")
            if (seeds := [result.seed for result in self.results if result.status == status])
        ]
        return f"{len(self.errors)}" + (f" of {len(self.results)} ({'; '.join(missing)})" if missing else "")


@dataclass(frozen=True)
class Comparison:
    results: list[Result]

    @property
    def varied_keys(self) -> list[str]:
        return list(dict.fromkeys(key for result in self.results for key in result.varied))

    def groups(self) -> list[Group]:
        groups: dict[str, Group] = {}
        for result in self.results:
            varied = {key: spelled(value) for key, value in result.varied.items()}
            groups.setdefault(repr((result.method, varied)), Group(result.method, varied, [])).results.append(result)
        return list(groups.values())

    def to_csv(self) -> str:
        """One line for each run. A run with no result has an empty error, and its status says why."""
        text, rows = io.StringIO(), self._runs(spelled)
        csv.writer(text).writerows([as_text_cell(at) if isinstance(at, str) else at for at in row] for row in rows)
        return text.getvalue()

    def to_pandas(self) -> "pandas.DataFrame":
        """The rows of `to_csv`, with each varied setting in its own type. It needs pandas."""
        import pandas

        names, *rows = self._runs(lambda value: value)
        figures = dict.fromkeys(["test_error", "ms_per_step", "low", "high"], float)
        return pandas.DataFrame(rows, columns=names).astype(figures)

    def _runs(self, shown: Callable[[Any], Any]) -> list[list[Any]]:
        keys = self.varied_keys
        rows: list[list[Any]] = [["method", "seed", "test_error", "ms_per_step", *keys, "status", "run", "low", "high"]]
        for run in (result for group in self.groups() for result in group.results):
            varied = [shown(run.varied[key]) if key in run.varied else None for key in keys]
            figures, bounds = [run.seed, run.test_error, run.ms_per_step], run.interval or (None, None)
            rows.append([run.method, *figures, *varied, run.status, f"runs/{run.folder.name}", *bounds])
        return rows

    def _groups_table(self, escaped: Callable[[str], str]) -> list[list[str]]:
        keys = self.varied_keys
        rows = [["method", *keys, "error (%)", "95% interval", "ms per step", "seeds"]]
        for group in self.groups():
            names = map(escaped, [group.method, *(group.varied.get(key, "") for key in keys)])
            speed = "" if group.ms_per_step is None else f"{group.ms_per_step:.1f}"
            rows.append([*names, group.error_text(), str(group.interval or ""), speed, group.seeds_text()])
        return rows

    def __repr__(self) -> str:
        return self.to_markdown()

    def _repr_html_(self) -> str:
        """What a notebook shows."""
        rows = [(row, "td" if place else "th") for place, row in enumerate(self._groups_table(visible))]
        lines = ("".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in row) for row, tag in rows)
        return f"<table>{''.join(f'<tr>{line}</tr>' for line in lines)}</table>"

    def to_markdown(self) -> str:
        """One line for each group, padded so that it reads well in a terminal too."""
        rows = self._groups_table(_escaped)
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        rows.insert(1, ["-" * width for width in widths])
        return "".join(f"| {' | '.join(map(str.ljust, row, widths))} |\n" for row in rows)


def spelled(value: Any) -> str:
    """A setting's value as `--vary` takes it."""
    return str(value) if isinstance(value, str | Path) else json.dumps(value, default=str)


def _escaped(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&$~]", r"\\\g<0>", visible(text))
