"""The processes that share a run. A lone process needs no process group."""

import atexit
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor

from aatmatch_fast.errors import InputError, TrainingError


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    count: int = 1

    @classmethod
    def join(cls, device: torch.device) -> Self:
        """Join the group that `torchrun` started, if there is one. Host tensors always travel over Gloo."""
        if not dist.is_initialized():
            if int(os.environ.get("WORLD_SIZE", "1")) == 1:
                return cls()
            dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
            atexit.register(dist.destroy_process_group)
        return cls(dist.get_rank(), dist.get_world_size())

    @property
    def first(self) -> bool:
        return self.rank == 0

    def gather(self, rows: Tensor) -> Tensor:
        """Every rank's rows, in the order of the global batch. No gradient flows through them."""
        if self.count == 1:
            return rows.detach()
        gathered = rows.new_empty((self.count * len(rows), *rows.shape[1:]))
        dist.all_gather(list(gathered.chunk(self.count)), rows.detach().contiguous())
        return gathered

    def maximum(self, values: Tensor) -> Tensor:
        """The elementwise maximum over the ranks."""
        if self.count == 1:
            return values.detach()
        largest = values.detach().clone()
        dist.all_reduce(largest, dist.ReduceOp.MAX)
        return largest

    def average_(self, values: Tensor) -> None:
        """Replace the values with their mean over the ranks."""
        if self.count > 1:
            dist.all_reduce(values)
            values /= self.count

    def from_first[T](self, work: Callable[[], T]) -> T:
        """Do the work on rank 0 alone. Every rank gets its result, or its error if that is one to report."""
        if self.count == 1:
            return work()
        outcome: list[Any] = [None, None]
        if self.first:
            try:
                outcome[0] = work()
            except (InputError, TrainingError) as error:
                outcome[1] = error
        dist.broadcast_object_list(outcome)
        if outcome[1] is not None:
            raise outcome[1]
        return outcome[0]

    def collect[T](self, value: T) -> list[T]:
        """Every rank's Python value. This waits for the others, so it has no place in a step."""
        values: list[Any] = [value] * self.count
        if self.count > 1:
            dist.all_gather_object(values, value)
        return values
