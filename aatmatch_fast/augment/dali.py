"""The feed that decodes, resizes and augments with DALI as it reads."""

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from nvidia.dali.plugin.pytorch import feed_ndarray
from nvidia.dali.tensors import TensorCPU, TensorListCPU
from torch import Tensor

from aatmatch_fast import linux
from aatmatch_fast.augment.batch import Batch
from aatmatch_fast.augment.cursor import Cursor
from aatmatch_fast.augment.dali_graph import choices, views_pipeline
from aatmatch_fast.augment.prefetch import STEPS_AHEAD, Prefetcher
from aatmatch_fast.data.image_set import Images, digest


class DaliFeed:
    """A thread reads the files of the coming steps, and DALI works on the steps before those.

    A CUDA graph cannot capture DALI, so `prepare` copies its output into a buffer that `batch` reads.
    """

    def __init__(self, images: Images, cursor: Cursor, channels_last: bool) -> None:
        self._images = images
        self._cursor = cursor
        self._memory_format = torch.channels_last if channels_last else torch.contiguous_format
        self._first_views, shown = cursor.plan.shared_images()
        self._sources = self._first_views[shown].astype(np.int32)
        self._views = torch.zeros(len(shown), *cursor.plan.image_shape, dtype=torch.uint8, device=cursor.device)
        self._prefetcher = Prefetcher(self._job_for, cursor.device)
        self._in_pipeline: deque[int] = deque()
        self._next_step = 0
        self._prepared: int | None = None
        gpu = self._views.is_cuda
        self._pipeline = views_pipeline(
            self._next_inputs,
            images.format,
            gpu,
            batch_size=len(shown),
            num_threads=_cores_per_gpu() if gpu else torch.get_num_threads(),
            device_id=self._views.device.index,
            prefetch_queue_depth=STEPS_AHEAD,
        )
        self._pipeline.build()

    def prepare(self, step: int) -> None:
        self._cursor.move_to(step)
        if step not in (self._prepared, *self._in_pipeline):
            self._next_step = step
        stream = torch.cuda.current_stream(self._views.device) if self._views.is_cuda else None
        while self._prepared != step:  # More than once only after a jump, to pass the steps under way.
            (views,) = self._pipeline.run(stream)
            # Not by DLPack: DALI frees such an output later, with a wait for the GPU that would break a capture.
            feed_ndarray(views.as_tensor(), self._views, stream)
            self._prepared = self._in_pipeline.popleft()

    def batch(self, step: Tensor) -> Batch:
        views = self._views.permute(0, 3, 1, 2).to(torch.float32, memory_format=self._memory_format)
        return self._cursor.batch(step, views.div_(255))

    def close(self) -> None:
        self._prefetcher.close()
        del self._pipeline  # This stops its threads.

    def _next_inputs(self) -> dict[str, Any]:
        inputs = self._prefetcher.take(self._next_step)
        self._in_pipeline.append(self._next_step)
        self._next_step += 1
        return inputs

    def _job_for(self, step: int) -> Callable[[], dict[str, Any]]:
        return partial(self._read, self._cursor.records(step))

    def _read(self, views: NDArray[np.void]) -> dict[str, Any]:
        """An image goes in once, at its first view, as a file or as an array. The other samples are blanks."""
        is_file = np.zeros(len(views), bool)
        files = [TensorCPU(np.zeros(1, np.uint8))] * len(views)
        arrays = [TensorCPU(np.zeros((1, 1, self._images.format.channels), np.uint8))] * len(views)
        for row, index in zip(self._first_views, views["image"][self._first_views].tolist(), strict=True):
            if (content := self._unchanged_file(index)) is not None:
                is_file[row], files[row] = True, TensorCPU(np.frombuffer(content, np.uint8))
        others = self._first_views[~is_file[self._first_views]]
        for row, array in zip(others, self._images.read(views["image"][others].astype(np.int64)), strict=True):
            arrays[row] = TensorCPU(array)
        return {
            "is_file": is_file,
            "file": TensorListCPU(files),  # DALI would convert a plain list slowly, in the trainer's thread.
            "array": TensorListCPU(arrays),
            "source": self._sources,
            **choices(views, self._cursor.plan.operations),
        }

    def _unchanged_file(self, index: int) -> bytes | None:
        """A file that has changed since the run began is left to `read`, which says so."""
        with suppress(OSError):
            content = self._images.encoded(index)
            if content is not None and digest(content) == self._digests[index]:
                return content
        return None

    @cached_property
    def _digests(self) -> NDArray[np.uint64]:
        return self._images.digests


def _cores_per_gpu() -> int:
    return max(len(linux.allowed_cpus()) // torch.cuda.device_count(), 1)
