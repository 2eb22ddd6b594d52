"""The logged metrics as lines to draw."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from math import isfinite
from typing import Any

import numpy as np

_MOST_POINTS = 250


@dataclass(frozen=True)
class Curve:
    name: str
    points: str
    """SVG coordinates in a square of 100 by 100, across the whole run."""
    low: float
    high: float
    last: float


def curves(records: Iterable[Mapping[str, Any]], steps: int) -> list[Curve]:
    """One for each metric, error rates first. A long log is averaged down."""
    series = defaultdict(list)
    for record in records:
        for name, value in record.items():
            if name != "step" and isinstance(value, int | float) and isfinite(value):
                series[name].append((record["step"], value))
    names = sorted(series, key=lambda name: not name.endswith("_error"))
    return [_curve(name, series[name], steps) for name in names]


def _curve(name: str, logged: list[tuple[int, float]], steps: int) -> Curve:
    groups = np.array_split(np.array(logged, float), min(len(logged), _MOST_POINTS))
    step, value = np.array([group.mean(axis=0) for group in groups]).T
    low, high = min(value.min(), 0.0), value.max()
    high = high if high > low else low + 1
    points = [f"{x:.2f},{y:.2f}" for x, y in zip(100 * step / steps, 100 * (high - value) / (high - low), strict=True)]
    # A line needs two points, even if they are the same one.
    return Curve(name, " ".join([points[0], *points]), low, high, logged[-1][1])
