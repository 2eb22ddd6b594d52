"""Metrics that add up on the device, so that the host reads them only now and then."""

from collections.abc import Mapping

import torch
from torch import Tensor

from aatmatch_fast.errors import InputError
from aatmatch_fast.ranks import Ranks

_CAPACITY = 64
_NEVER = 2**62


class Meter:
    def __init__(self, device: torch.device, ranks: Ranks) -> None:
        self._ranks = ranks
        self._names: list[str] = []
        self._ratios: list[str] = []
        self.sums = torch.zeros(_CAPACITY, device=device, dtype=torch.float64)
        self.count = torch.zeros((), device=device, dtype=torch.int64)
        self.first_failure = torch.full((), _NEVER, device=device)

    @torch.no_grad()
    def add(self, step: Tensor, values: Mapping[str, Tensor], ratios: Mapping[str, tuple[Tensor, Tensor]] = {}) -> None:
        """A ratio's two parts add up apart."""
        terms = [*values.values(), *(part for parts in ratios.values() for part in parts)]
        if len(terms) > _CAPACITY:
            raise InputError(f"A step may log at most {_CAPACITY - 2 * len(ratios)} values.")
        self._names, self._ratios = list(values), list(ratios)
        self.sums[: len(terms)] += torch.stack(terms)
        self.count += 1
        self.first_failure.clamp_(max=torch.where(values["loss"].isfinite(), _NEVER, step))

    def merge_ranks(self) -> None:
        self._ranks.average_(self.sums)

    def take(self) -> dict[str, float]:
        """The means over the ranks and over the steps since the last call. A ratio of nothing is left out."""
        self.merge_ranks()
        figures = iter((self.sums / self.count).tolist())
        means = dict(zip(self._names, figures, strict=False))
        ratios = zip(self._ratios, figures, figures, strict=False)
        means |= {name: part / whole for name, part, whole in ratios if whole}
        self.sums.zero_()
        self.count.zero_()
        return means

    def failed_step(self) -> int | None:
        """The first step, counted from 1, whose loss was not finite on some rank."""
        step = -int(self._ranks.maximum(-self.first_failure))
        return None if step == _NEVER else step + 1
