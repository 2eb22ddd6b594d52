"""What every data source is read into."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

UNLABELED = -1


@dataclass(frozen=True)
class ImageFormat:
    """How an image is prepared for the network. A trained model stores it."""

    height: int
    width: int
    channels: int
    window: tuple[float, float] | None = None
    """The intensities that become 0 and 255 in images deeper than 8 bits."""


class Images(Protocol):
    """Images in one format, which may be decoded only when they are read."""

    @property
    def format(self) -> ImageFormat: ...

    def __len__(self) -> int: ...

    def read(self, indices: NDArray[np.int64]) -> NDArray[np.uint8]:
        """The prepared pixels, as `[len(indices), height, width, channels]`."""

    def encoded(self, index: int) -> bytes | None:
        """The file's bytes, if a plain JPEG or PNG decoder and a resize give what `read` gives."""

    def name(self, index: int) -> str:
        """What to call the image in a message or a report."""


@dataclass(frozen=True)
class ImageSet:
    images: Images
    labels: NDArray[np.int64]
    """Each image's class, or `UNLABELED`."""

    def __len__(self) -> int:
        return len(self.labels)


@dataclass(frozen=True)
class Dataset:
    classes: tuple[str, ...]
    train: ImageSet
    """The pool: every training image, labeled or not."""
    val: ImageSet | None = None
    test: ImageSet | None = None
    notes: Sequence[str] = ()
    """A line for each kind of file that was left out, with the reason."""
