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
        self.sums = torch.zeros(_CAPACITY, device=device, dtype=torch.float64)
        self.count = torch.zeros((), device=device, dtype=torch.int64)
        self.first_failure = torch.full((), _NEVER, device=device)

    @torch.no_grad()
    def add(self, step: Tensor, values: Mapping[str, Tensor]) -> None:
        if len(values) > _CAPACITY:
            raise InputError(f"A step may log at most {_CAPACITY} values.")
        self._names = list(values)
        self.sums[: len(values)] += torch.stack(list(values.values()))
        self.count += 1
        self.first_failure.clamp_(max=torch.where(values["loss"].isfinite(), _NEVER, step))

    def merge_ranks(self) -> None:
        self._ranks.average_(self.sums)

    def take(self) -> dict[str, float]:
        """The means over the ranks and over the steps since the last call."""
        self.merge_ranks()
        means = dict(zip(self._names, (self.sums / self.count).tolist(), strict=False))
        self.sums.zero_()
        self.count.zero_()
        return means

    def failed_step(self) -> int | None:
        """The first step, counted from 1, whose loss was not finite on some rank."""
        step = -int(self._ranks.maximum(-self.first_failure))
        return None if step == _NEVER else step + 1
