"""Which of the pool's labels a run may see."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aatmatch_fast.config.data import DataSettings
from aatmatch_fast.data.facts import content_digest
from aatmatch_fast.data.image_set import UNLABELED, Dataset, ImageSet
from aatmatch_fast.data.limits import MAX_LIST_BYTES, check_file
from aatmatch_fast.data.listing import some
from aatmatch_fast.errors import InputError

FORMAT_VERSION = 1


def choose_labeled(dataset: Dataset, settings: DataSettings, seed: int) -> NDArray[np.int64]:
    """The sorted pool indices of the images that keep their labels."""
    if settings.split is not None:
        labeled = _read_split(Path(settings.split).expanduser(), dataset)
        if settings.labels not in (None, len(labeled)):
            raise InputError(f"data.labels is {settings.labels}, but {settings.split} lists {len(labeled)} images")
        return labeled
    if settings.labels is not None:
        return _draw(dataset, settings.labels, seed)
    return np.flatnonzero(dataset.train.labels != UNLABELED)


def hide_labels(train: ImageSet, labeled: NDArray[np.int64]) -> ImageSet:
    labels = np.full_like(train.labels, UNLABELED)
    labels[labeled] = train.labels[labeled]
    return ImageSet(train.images, labels)


def split_text(dataset: Dataset, labeled: NDArray[np.int64]) -> str:
    """The content of a `split.json`. The names are for people; the digest ties the indices to this pool."""
    indices = labeled.tolist()
    record = {
        "format_version": FORMAT_VERSION,
        "pool_size": len(dataset.train),
        "pool_digest": content_digest(dataset.train.images.digests),
        "labeled": indices,
        "names": [dataset.train.images.name(index) for index in indices],
    }
    return json.dumps(record, indent=1) + "\n"


def _draw(dataset: Dataset, total: int, seed: int) -> NDArray[np.int64]:
    """The same number from each class, as nearly as `total` and the smaller classes allow."""
    labels = dataset.train.labels
    counts = dataset.train.class_counts(len(dataset.classes))
    if total > counts.sum():
        raise InputError(f"{total:,} labels were asked for, but the data has only {counts.sum():,}")
    if total < len(counts):
        raise InputError(f"{total:,} labels are too few for {len(counts):,} classes, which need one each")
    # Shuffle within each class, then deal in rounds: every class's first image, every class's second, ...
    generator = np.random.default_rng(seed)
    rows = generator.permutation(np.flatnonzero(labels != UNLABELED))
    rows = rows[np.argsort(labels[rows], kind="stable")]
    rounds = np.arange(len(rows)) - np.repeat(np.cumsum(counts) - counts, counts)
    turns = generator.permutation(len(counts))[labels[rows]]
    return np.sort(rows[np.lexsort((turns, rounds))[:total]])


def _read_split(path: Path, dataset: Dataset) -> NDArray[np.int64]:
    check_file(path, MAX_LIST_BYTES)
    is_npy = path.suffix.lower() == ".npy"
    try:
        indices = _read_npy(path) if is_npy else _read_json(path, dataset)
    except Exception as error:  # NumPy's header parser raises many kinds.
        raise InputError(f"Cannot use the split {path}: {error}") from error
    if indices.ndim != 1 or indices.dtype.kind not in "iu":
        raise InputError(f"{path} must hold one list of whole numbers")
    if len(np.unique(indices)) < len(indices):
        raise InputError(f"{path} lists an image more than once")

    # Other libraries count the source's rows, including any that were left out of the pool.
    known = dataset.source_rows if is_npy else None
    known = np.arange(len(dataset.train)) if known is None else known
    if len(absent := indices[~np.isin(indices, known)]):
        raise InputError(f"{path} lists image {absent[0]}, which is not among the {len(known):,} in the pool")
    labeled = np.flatnonzero(np.isin(known, indices))

    chosen = dataset.train.take(labeled)
    if len(blank := np.flatnonzero(chosen.labels == UNLABELED)):
        raise InputError(f"{path} lists {chosen.images.name(int(blank[0]))}, which has no label")
    if len(missing := np.flatnonzero(chosen.class_counts(len(dataset.classes)) == 0)):
        raise InputError(f"{path} lists no image of {some([dataset.classes[index] for index in missing])}")
    return labeled


def _read_npy(path: Path) -> NDArray[Any]:
    # Mapping the file refuses pickled objects, and a header that claims more than the file holds.
    return np.array(np.lib.format.open_memmap(path, mode="r"))


def _read_json(path: Path, dataset: Dataset) -> NDArray[Any]:
    record = json.loads(path.read_bytes())
    if not isinstance(record, dict) or not {"format_version", "pool_digest", "labeled"} <= record.keys():
        raise InputError("it is neither a run's split.json nor a .npy file of indices")
    if record["format_version"] != FORMAT_VERSION:
        raise InputError(f"its format is {record['format_version']!r:.20}, and this release reads {FORMAT_VERSION}")
    if record["pool_digest"] != content_digest(dataset.train.images.digests):
        raise InputError("it was made for other training images")
    return np.array(record["labeled"])
