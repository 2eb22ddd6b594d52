"""What a step asks of the input pipeline, and what it gets."""

from dataclasses import dataclass
from typing import Literal, Protocol

from torch import Tensor

View = Literal["weak", "strong"]


@dataclass(frozen=True)
class BatchLayout:
    """The rows of one step, over all ranks. A stream with no views has no rows."""

    labeled: int
    labeled_views: tuple[View, ...]
    unlabeled: int
    unlabeled_views: tuple[View, ...]


@dataclass(frozen=True)
class Batch:
    """One rank's share of a step. Pixels are float32 in [0, 1], shaped `[rows, channels, height, width]`."""

    images: Tensor
    """All views end to end, the labeled ones first."""
    labeled: tuple[Tensor, ...]
    """Each view of the labeled stream, as a slice of `images`."""
    unlabeled: tuple[Tensor, ...]
    """Each view of the unlabeled stream, which walks through the whole pool, as a slice of `images`."""
    labels: Tensor
    """The class of each row of the labeled stream."""
    index: Tensor
    """Where each row of the unlabeled stream is in the pool."""
    pool_labels: Tensor
    """The class of each row of the unlabeled stream that is one of the labeled images, and -1 elsewhere."""


class Feed(Protocol):
    """Makes each step's batch, which depends on the seed and the step's number alone."""

    def prepare(self, step: int) -> None:
        """Do the host's work for this step, writing into buffers that never move. Steps may jump."""

    def batch(self, step: Tensor) -> Batch:
        """Do the device's work for the prepared step, whose number is an int64 scalar. Safe to capture."""

    def close(self) -> None: ...
