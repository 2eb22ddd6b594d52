"""The two feeds of the native kernel. They give the same bits."""

from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from aatmatch_fast.augment.batch import Batch
from aatmatch_fast.augment.cursor import Cursor
from aatmatch_fast.augment.prefetch import Prefetcher
from aatmatch_fast.data.image_set import Images
from aatmatch_fast.data.progress import with_progress
from aatmatch_fast.linux.pixel_file import PixelFile
from aatmatch_fast.ops.views import as_words, make_views

_BYTES_PER_BLOCK = 8 << 20


class ResidentFeed:
    """Keeps every image on the device."""

    def __init__(self, images: Images, cursor: Cursor, channels_last: bool) -> None:
        self._cursor = cursor
        self._channels_last = channels_last
        self._operations = as_words(cursor.plan.operations).to(cursor.device)
        self._pixels = torch.empty(len(images), *cursor.plan.image_shape, dtype=torch.uint8, device=cursor.device)
        for first, block in _decode(images, self._pixels[0].numel()):
            self._pixels[first : first + len(block)] = torch.from_numpy(block)

    def prepare(self, step: int) -> None:
        self._cursor.move_to(step)

    def batch(self, step: Tensor) -> Batch:
        views = make_views(self._pixels, self._cursor.views(step), self._operations, self._channels_last)
        return self._cursor.batch(step, views)

    def close(self) -> None:
        pass


class StreamedFeed:
    """Keeps the images in a file, and reads those of the coming steps ahead."""

    def __init__(self, images: Images, cursor: Cursor, channels_last: bool, folder: str) -> None:
        self._cursor = cursor
        self._channels_last = channels_last
        self._operations = as_words(cursor.plan.operations).to(cursor.device)
        self._first_views, sources = cursor.plan.shared_images()
        self._sources = torch.from_numpy(sources).to(cursor.device, torch.int32)
        shape = (len(self._first_views), *cursor.plan.image_shape)
        self._pixels = torch.zeros(shape, dtype=torch.uint8, device=cursor.device)
        blocks = (block for _, block in _decode(images, self._pixels[0].numel()))
        self._file = PixelFile(Path(folder), len(images), self._pixels[0].numel(), blocks)
        self._prefetcher = Prefetcher(self._job_for, cursor.device)

    def prepare(self, step: int) -> None:
        self._cursor.move_to(step)
        self._pixels.copy_(self._prefetcher.take(step), non_blocking=True)

    def batch(self, step: Tensor) -> Batch:
        plan = self._cursor.views(step)
        plan[:, 0] = self._sources
        return self._cursor.batch(step, make_views(self._pixels, plan, self._operations, self._channels_last))

    def close(self) -> None:
        self._prefetcher.close()
        self._file.close()

    def _job_for(self, step: int) -> Callable[[], Tensor]:
        rows = self._cursor.records(step)["image"][self._first_views].tolist()
        buffer = torch.empty(self._pixels.shape, dtype=torch.uint8, pin_memory=self._pixels.is_cuda)

        def read() -> Tensor:
            self._file.read(rows, buffer.numpy())
            return buffer

        return read


def _decode(images: Images, image_bytes: int) -> Iterator[tuple[int, NDArray[np.uint8]]]:
    """Every image in order, a small block at a time, each with the number of its first."""
    rows = max(_BYTES_PER_BLOCK // image_bytes, 1)
    starts = range(0, len(images), rows)
    for first in starts if len(starts) < 32 else with_progress(starts, len(starts), "Preparing images"):
        yield first, images.read(np.arange(first, min(first + rows, len(images))))
