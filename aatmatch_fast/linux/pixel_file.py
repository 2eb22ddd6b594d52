"""Decoded images on disk."""

import os
import tempfile
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from aatmatch_fast.errors import InputError, TrainingError


class PixelFile:
    """Rows of equal size in a file with no name, which the system frees however the process ends.

    Rows are read and not mapped, so the file's cached pages never count as the process's own.
    """

    def __init__(self, folder: Path, rows: int, row_bytes: int, blocks: Iterable[NDArray[np.uint8]]) -> None:
        self._row_bytes = row_bytes
        try:
            with ExitStack() as on_failure:
                self._file = on_failure.enter_context(tempfile.TemporaryFile(dir=folder.expanduser()))
                os.posix_fallocate(self._file.fileno(), 0, rows * row_bytes)  # Fails before any decoding.
                for block in blocks:
                    self._file.write(np.ascontiguousarray(block).data)
                self._file.flush()
                on_failure.pop_all()
        except OSError as error:
            raise InputError(
                f"Cannot keep {rows * row_bytes / 2**20:,.0f} MiB of decoded images in {folder}: "
                f"{error.strerror}. Set augment.scratch_folder to a folder on a disk with room, "
                "or use --pipeline dali, which decodes as it reads."
            ) from error

    def read(self, rows: Sequence[int], into: NDArray[np.uint8]) -> None:
        file, size = self._file.fileno(), self._row_bytes
        for row in rows:  # Asking for all of them first lets the disk fetch them side by side.
            os.posix_fadvise(file, row * size, size, os.POSIX_FADV_WILLNEED)
        for row, image in zip(rows, into, strict=True):
            if os.preadv(file, [image.data], row * size) != size:
                raise TrainingError(f"The file of decoded images has no row {row}. Resume the run.")

    def close(self) -> None:
        self._file.close()
