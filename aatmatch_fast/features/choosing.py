"""Which images are most worth labeling.

Most picks cover the pool (MaxHerding, Bae and others, 2024). Each is the image c with the largest
Σₙ wₙ · max(k(c, n) − mₙ, 0), where k is a Gaussian kernel and mₙ is image n's largest k to an image seen so far.
That spends the labels on the common classes, so some picks go to the images that are least like any seen.
"""

from collections.abc import Iterable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from aatmatch_fast.data.image_set import UNLABELED
from aatmatch_fast.features.spreading import fit_head
from aatmatch_fast.models.probe import unit_parts

MOST_COMPARED = 20_000
"""More unlabeled images are sampled, since the time grows with the square."""
MOST_PICKS = 5_000

_FIRST_SHARE = 1 / 4
_SHARES = (1 / 8, 1 / 2)
_LEAST_DOUBT = 0.1
"""A head can be sure of images whose class has no label yet."""
_BLOCK = 256


def rows_to_compare(rows: NDArray[np.int64]) -> NDArray[np.int64]:
    """Of rows in a random order."""
    return rows[:MOST_COMPARED]


@torch.no_grad()
@torch.autocast("cpu", enabled=False)
def choose(
    features: NDArray[np.float32],
    widths: tuple[int, ...],
    labels: NDArray[np.int64],
    count: int,
    seen: Iterable[int] = (),
) -> NDArray[np.int64]:
    """At most `count` rows, the most useful first. None is labeled, or is one that was `seen` and left unlabeled."""
    seen = np.union1d(np.flatnonzero(labels != UNLABELED), list(seen)).astype(np.int64)
    weights = _doubt(features, widths, labels)
    weights[torch.from_numpy(seen)] = 0
    centred = torch.from_numpy(features) - torch.from_numpy(features).mean(0)
    coverage = _Coverage(torch.nn.functional.normalize(centred[:, : widths[0]]), weights)
    distance = _Distance(centred[:, -widths[-1] :].contiguous())  # The patches' maximum, in which small things show.
    free = torch.ones(len(features), dtype=torch.bool)

    def see(rows: Tensor) -> None:
        coverage.see(rows)
        distance.see(rows)
        free[rows] = False

    for rows in torch.from_numpy(seen).split(_BLOCK) if len(seen) else ():
        see(rows)
    picks = []
    for explores in _exploring_turns(labels, min(count, int(free.sum()))):
        picks.append((distance if explores else coverage).best(free))
        see(torch.tensor(picks[-1:]))
    return np.array(picks, np.int64)


class _Coverage:
    """An image's gain only falls as others are seen, so an old gain is a bound, and few need computing again."""

    def __init__(self, rows: Tensor, weights: Tensor) -> None:
        self.rows, self.weights = rows, weights
        self.covered = torch.zeros(len(rows))
        self.bounds = torch.full((len(rows),), torch.inf)

    def see(self, rows: Tensor) -> None:
        self.covered = torch.maximum(self.covered, self._kernel(rows).amax(0))

    def best(self, free: Tensor) -> int:
        order = free.nonzero()[:, 0]
        order = order[self.bounds[order].argsort(descending=True, stable=True)]
        best, gain = -1, -torch.inf
        for rows in order.split(_BLOCK // 4):
            if self.bounds[rows[0]] <= gain:
                break
            self.bounds[rows] = gains = self._kernel(rows).sub_(self.covered).clamp_(min=0) @ self.weights
            if gains.max() > gain:
                best, gain = int(rows[gains.argmax()]), float(gains.max())
        return best

    def _kernel(self, rows: Tensor) -> Tensor:
        """exp(−|a − b|²), for rows of length 1."""
        return (self.rows[rows] @ self.rows.T).sub_(1).mul_(2).exp_()


class _Distance:
    """Each image's squared distance to the nearest one seen. The rows are not normalised."""

    def __init__(self, rows: Tensor) -> None:
        self.rows, self.squares = rows, rows.square().sum(1)
        self.nearest = torch.full((len(rows),), torch.inf)

    def see(self, rows: Tensor) -> None:
        distances = torch.addmm(self.squares[rows, None] + self.squares, self.rows[rows], self.rows.T, alpha=-2)
        self.nearest = torch.minimum(self.nearest, distances.amin(0))

    def best(self, free: Tensor) -> int:
        return int(self.nearest.where(free, -torch.inf).argmax())


def _exploring_turns(labels: NDArray[np.int64], count: int) -> NDArray[np.bool_]:
    """The more one class dominates the labels, the more picks look for others, from the second pick on."""
    share, start = _FIRST_SHARE, 0.0
    if len(given := labels[labels != UNLABELED]):
        share = float(np.clip((np.bincount(given).max() / len(given)) ** 2, *_SHARES))
        start = -2.0
    return np.diff(np.floor((start + np.arange(count + 1)) * share)) > 0


def _doubt(features: NDArray[np.float32], widths: tuple[int, ...], labels: NDArray[np.int64]) -> Tensor:
    """w, once two classes have labels: 1 minus the margin between the likeliest two, over the size of its class."""
    if len(np.unique(labels[labels != UNLABELED])) < 2:
        return torch.ones(len(features))
    head = fit_head(features, widths, labels, int(labels.max()) + 1)
    parts = (unit_parts(block, head.centre, widths) for block in torch.from_numpy(features).split(4096))
    chances = torch.cat([torch.addmm(head.bias, part, head.weight.T) for part in parts]).softmax(1)
    first, second = chances.topk(2).values.T
    return (1 - first + second + _LEAST_DOUBT) * (chances @ chances.sum(0).clamp(min=1).reciprocal())
