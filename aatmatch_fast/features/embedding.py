"""Each image's features, from the cache or else from the network."""

import hashlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from aatmatch_fast.data.image_set import ImageFormat, Images
from aatmatch_fast.data.progress import with_progress
from aatmatch_fast.errors import InputError
from aatmatch_fast.features import integers
from aatmatch_fast.features.cache import Cache
from aatmatch_fast.hardware import fast_dtype, fast_precision
from aatmatch_fast.models.batches import as_batch, batch_rows
from aatmatch_fast.models.classifier import Classifier
from aatmatch_fast.models.probe import Probe

_BATCHES_PER_ROUND = 8
"""A round is decoded, looked up and stored as one. A kill loses at most that."""


def embedding_dtype(device: torch.device, int8: bool) -> torch.dtype:
    dtype = fast_dtype(device)
    return torch.int8 if int8 and dtype == torch.float32 and integers.available(device) else dtype


def embed(classifier: Classifier, images: Images, *, cached: bool = True) -> NDArray[np.float32]:
    """`Probe.features` of every image, on the classifier's device. Its network must be a `Probe`."""
    return Embedder(classifier, images.format, cached=cached).of(images, np.arange(len(images)))


class Embedder:
    """A probe, whose body must not change meanwhile, as it runs on one device for images of one shape.

    The classifier is left in eval mode. Weights that nothing will meet again need no cache.
    """

    def __init__(self, classifier: Classifier, format: ImageFormat, *, cached: bool = True) -> None:
        assert isinstance(classifier.network, Probe)
        self.classifier = classifier.eval()
        self.probe = classifier.network
        self.device = classifier.mean.device
        self.dtype = embedding_dtype(self.device, self.probe.readout.int8)
        self.shape = (format.height, format.width, format.channels)
        self.rows = batch_rows(format.squared(self.probe.readout.side), self.device)
        self.round = _BATCHES_PER_ROUND * self.rows
        self._cache = Cache() if cached else None
        self._identity = self._identify(self._cache) if self._cache else b""

    def of(
        self, images: Images, indices: NDArray[np.int64], watch: Callable[[int], None] = lambda count: None
    ) -> NDArray[np.float32]:
        """`watch` is told how many more are done, after each round."""
        features = np.empty((len(indices), sum(self.probe.readout.widths)), np.float32)
        size = self.round
        starts = range(0, len(indices), size)
        reads = with_progress(
            self._read_ahead(images, [indices[start : start + size] for start in starts]),
            len(starts),
            "Embedding images",
        )
        for start, (pixels, keys) in zip(starts, reads, strict=True):
            names = [images.name(row) for row in indices[start : start + size].tolist()]
            features[start : start + size] = self._through_cache(pixels, keys, names)
            watch(len(keys))
        return features

    def of_pixels(self, pixels: NDArray[np.uint8]) -> NDArray[np.float32]:
        return self._through_cache(pixels, self._keys(pixels), ["an image"] * len(pixels))

    @torch.no_grad()
    def probabilities(self, features: NDArray[np.float32] | Tensor) -> Tensor:
        """What the probe's present head makes of features, on the CPU. The head may change at any time."""
        return self.classifier.probabilities(torch.as_tensor(features, device=self.device), embedded=True).cpu()

    def _keys(self, pixels: NDArray[np.uint8]) -> list[bytes]:
        return [hashlib.sha256(self._identity + image.tobytes()).digest() for image in pixels]

    def _through_cache(self, pixels: NDArray[np.uint8], keys: list[bytes], names: list[str]) -> NDArray[np.float32]:
        known = self._cache.get(keys) if self._cache else {}
        missing = {key: position for position, key in enumerate(keys) if key not in known}
        fresh = dict(zip(missing, self._compute(pixels[list(missing.values())]), strict=True))
        known |= fresh
        features = np.stack([known[key] for key in keys])
        if len(broken := np.flatnonzero(~np.isfinite(features).all(1))):
            raise InputError(
                f"The network's features for {names[broken[0]]} are not finite in {self.dtype}. "
                "Its weights may be damaged."
            )
        if self._cache:
            self._cache.put(fresh)
        return features

    def _read_ahead(
        self, images: Images, rounds: list[NDArray[np.int64]]
    ) -> Iterator[tuple[NDArray[np.uint8], list[bytes]]]:
        """Each round's pixels and keys. A thread reads the next round meanwhile."""

        def read(rows: NDArray[np.int64]) -> tuple[NDArray[np.uint8], list[bytes]]:
            pixels = images.read(rows)
            return pixels, self._keys(pixels)

        with ThreadPoolExecutor(1, "aatmatch-decode") as thread:
            reading = None
            for rows in rounds:
                earlier, reading = reading, thread.submit(read, rows)
                if earlier:
                    yield earlier.result()
            if reading:
                yield reading.result()

    @cached_property
    def _fastest(self) -> Probe:
        if self.dtype != torch.int8:
            return self.probe
        height, width, channels = self.shape
        return integers.integer_twin(self.probe, (max(channels, len(self.classifier.mean)), height, width))

    def _compute(self, pixels: NDArray[np.uint8]) -> list[NDArray[np.float32]]:
        if not len(pixels):
            return []
        # Kernels are chosen by shape, and round differently. So every batch is full, whatever was in the cache.
        blanks = np.zeros((-len(pixels) % self.rows, *self.shape), np.uint8)
        return self._features(self._fastest, np.concatenate([pixels, blanks]))[: len(pixels)]

    @torch.no_grad()
    def _features(self, probe: Probe, pixels: NDArray[np.uint8]) -> list[NDArray[np.float32]]:
        images = self.classifier.normalised(as_batch(pixels, self.device))
        with fast_precision(self.device):
            features = [probe.features(batch) for batch in images.split(self.rows)]
        return list(torch.cat(features).cpu().numpy())

    def _identify(self, cache: Cache) -> bytes:
        """A hash of all that decides the features, but for the pixels."""
        body, readout = self.probe.body, self.probe.readout
        # The layer that reads the features is often new, and random.
        weights = [weight for name, weight in body.named_parameters() if name.rpartition(".")[0] != readout.layer]
        precision = (self.dtype, integers.VERSION) if self.dtype == torch.int8 else self.dtype
        facts = hashlib.sha256(repr((self.shape, self.device.type, precision, readout)).encode())
        for tensor in (*weights, *body.buffers(), self.classifier.mean, self.classifier.deviation):
            facts.update(repr((tensor.dtype, tensor.shape)).encode())
            facts.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        key = facts.digest()

        # The same weights can be run by other code, which shows in a fixed image's features, if not on integers.
        noise = np.frombuffer(hashlib.shake_128().digest(int(np.prod(self.shape))), np.uint8)
        [witness] = self._features(self.probe, noise.reshape(1, *self.shape))
        earlier = cache.get([key]).get(key)
        rounding = 1e-4 if fast_dtype(self.device) == torch.float32 else 2e-2
        if earlier is None or not np.linalg.norm(witness - earlier) <= rounding * np.linalg.norm(witness):
            cache.put({key: witness})
            earlier = witness
        return hashlib.sha256(key + earlier.tobytes()).digest()
