"""From the name or path of a source to a `Dataset`."""

import hashlib
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import chain
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from aatmatch_fast.config.data import LARGEST_SIDE, DataSettings, Filter
from aatmatch_fast.data import arrays
from aatmatch_fast.data.array_scale import with_scale_of
from aatmatch_fast.data.classes import class_notes, find_classes, number_labels, settle_stand_ins
from aatmatch_fast.data.copies import find_copies, find_near_copies, two_labels
from aatmatch_fast.data.facts import window_notes
from aatmatch_fast.data.files import DiskFiles, FileImages, Files, SomeFiles, sample_shapes
from aatmatch_fast.data.folders import list_folder
from aatmatch_fast.data.image_set import UNLABELED, Dataset, ImageFormat, Images, ImageSet
from aatmatch_fast.data.listing import Listing, doubt_notes, left_out, some, warn
from aatmatch_fast.data.named import NAMES, list_named
from aatmatch_fast.data.npz import list_npz
from aatmatch_fast.data.picture import window_around
from aatmatch_fast.data.records import TABLE_SUFFIXES
from aatmatch_fast.data.table import list_table
from aatmatch_fast.errors import InputError

KEPT_BYTES = 2 << 30
"""Decoded files stay in memory if together they take no more than this."""

_SMALLEST_SIDE = 8
_UNREADABLE_NAMED = 100


@dataclass(frozen=True)
class Source:
    """Data that is listed and not yet decoded. What it tells before `decode` is cheap to learn."""

    listing: Listing[Any]
    keeps_copies: bool = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "listing", settle_stand_ins(self.listing))

    @classmethod
    def open(cls, name: str, *, unfinished: bool = False) -> Self:
        """Data whose labeling is `unfinished` needs no labels, and no class folders."""
        # A named set keeps its repeats, so that results compare with published ones.
        return cls(replace(_list(name, unfinished), unfinished=unfinished), keeps_copies=name in NAMES)

    @property
    def pool_size(self) -> int:
        """With any images that `decode` will leave out."""
        return len(self.listing.labels.get("train", ()))

    @property
    def has_held_out(self) -> bool:
        return any(any(self.listing.labels.get(split, ())) for split in ("val", "test"))

    def format(self, settings: DataSettings) -> ImageFormat:
        """The size that `decode` will give. Its channels and its window may still depend on the pixels."""
        _classes(self.listing)
        pool = self.listing.images["train"]
        if isinstance(pool, np.ndarray):
            return choose_format([arrays.channels_last(pool, settings.channel_axis).shape[1:]], settings)
        return choose_format(self._shapes(settings.page, settings.bands), settings)

    def digest(self) -> str:
        """Equal for sources that hold the same bytes under the same labels."""
        state = hashlib.sha256(repr((self.listing.labels, self.listing.class_order)).encode())
        for images in self.listing.images.values():
            for row in range(len(images)):
                with suppress(OSError, InputError):  # `decode` names the files that cannot be read.
                    state.update(images[row].tobytes() if isinstance(images, np.ndarray) else images.data(row))
                state.update(b"\0")
            state.update(repr((images.shape, images.dtype.str)).encode() if isinstance(images, np.ndarray) else b"")
        return state.hexdigest()[:16]

    def decode(self, settings: DataSettings) -> Dataset:
        """Read and check every image."""
        dataset = _build(self.listing, self.format(settings), settings)
        # Packed sets are often somebody else's, and several well-known ones give an image two labels.
        strict = isinstance(self.listing.images["train"], DiskFiles)
        dataset = dataset if self.keeps_copies else _without_copies(dataset, strict=strict)
        leave_out = settings.near_copies == "leave-out" and not self.keeps_copies
        dataset = _without(dataset, *find_near_copies(dataset.train, _held_out(dataset), leave_out=leave_out))
        if not self.listing.unfinished:
            _check_every_class(dataset)
        pool = [entry for entry in self.listing.entries if entry.split == "train"]
        picked = [row for row, entry in enumerate(pool) if entry.round]
        assert dataset.source_rows is not None
        return replace(dataset, suggested=np.flatnonzero(np.isin(dataset.source_rows, picked)))

    @cached_property
    def _shapes(self) -> Callable[[int | None, tuple[int, ...] | None], list[tuple[int, int, int]]]:
        pool = self.listing.images["train"]
        return cache(lambda page, bands: sample_shapes(pool, ImageFormat(1, 1, 1, page=page, bands=bands)))


def load(settings: DataSettings) -> Dataset:
    return Source.open(settings.source).decode(settings)


def from_arrays(
    images: Any,
    labels: Any,
    test_images: Any = None,
    test_labels: Any = None,
    *,
    image_size: int | None = None,
    channels: Literal[1, 3] | None = None,
    pixel_range: tuple[float, float] | None = None,
    channel_axis: Literal["first", "last"] | None = None,
    largest_side: int | None = 224,
    smallest_side: int | None = None,
    resize: Filter | None = None,
) -> Dataset:
    """A data set from NumPy arrays or tensors, with every row kept. The label -1 means unlabeled.

    The keywords are those of `DataSettings`.
    """
    settings = DataSettings(
        image_size=image_size,
        channels=channels,
        pixel_range=pixel_range,
        channel_axis=channel_axis,
        largest_side=largest_side,
        smallest_side=smallest_side,
        resize=resize,
    )
    listing = arrays.list_arrays({"train": (images, labels), "test": (test_images, test_labels)})
    return Source(listing).decode(settings)


def check_format(dataset: Dataset, settings: DataSettings) -> None:
    """Refuse settings that these images, which are prepared already, do not follow."""
    format = dataset.train.images.format
    sides = {format.height, format.width}
    followed = {
        "image_size": sides == {settings.image_size},
        "largest_side": settings.image_size is not None or max(sides) <= (settings.largest_side or 0),
        "resize": format.resize == settings.resize,
        "channels": format.channels == settings.channels,
        "pixel_range": format.window == settings.pixel_range,
        "bands": format.bands == settings.bands,
    }
    for name, holds in followed.items():
        if not holds and (value := getattr(settings, name)) is not None:
            raise InputError(
                f"data.{name} is {value}, but from_arrays or from_torch was called without that. Give it there too."
            )


def load_evaluation(
    source: str, format: ImageFormat, classes: Sequence[str], *, channel_axis: str | None = None
) -> ImageSet:
    """The source's test images, else its validation images, else its labeled ones, as a model needs them."""
    listing = settle_stand_ins(_list(source), classes)
    split = next((split for split in ("test", "val", "train") if any(listing.labels.get(split, ()))), None)
    if split is None:
        raise InputError(f"{source} has no labeled images to evaluate on")
    content, names = listing.images[split], listing.labels[split]
    labels = number_labels(names, classes, "evaluation")
    rows = np.flatnonzero([name is not None for name in names])
    if isinstance(content, np.ndarray):
        images = arrays.prepare_array(arrays.channels_last(content, channel_axis), format)
        return ImageSet(images, labels).take(rows)
    files = FileImages(SomeFiles(content, rows.tolist()), format, keep=fits_in_memory(len(rows), format))
    files.scan("Reading images")
    readable, notes = _readable(files)
    warn(notes)
    return ImageSet(files, labels[rows]).take(np.flatnonzero(readable))


def _list(source: str, unfinished: bool = False) -> Listing[Any]:
    if source in NAMES:
        return list_named(source)
    path = Path(source).expanduser()
    if not path.exists():
        raise InputError(f"{source} does not exist, and is not one of {', '.join(NAMES)}")
    if path.is_dir():
        return list_folder(path, unfinished=unfinished)
    suffix = path.suffix.lower()
    if suffix == ".parquet" and path.is_file():
        from aatmatch_fast.data.parquet import holds_images, list_parquet

        if holds_images(path):
            return list_parquet(path.parent, [path.name])
    if suffix in TABLE_SUFFIXES:
        return list_table(path)
    if suffix == ".npz" and path.is_file():
        return list_npz(path)
    raise InputError(f"{source} is not a folder, or a file that ends in {', '.join(TABLE_SUFFIXES)} or .npz")


def _classes(listing: Listing[Any]) -> tuple[str, ...]:
    if listing.unfinished:
        return find_classes(chain(*listing.labels.values()), unfinished=True)
    return find_classes(listing.labels.get("train", ()), listing.class_order)


def _build(listing: Listing[Any], format: ImageFormat, settings: DataSettings) -> Dataset:
    # What is wrong with the labels is said before any time goes on the images.
    classes = _classes(listing)
    labels = {split: number_labels(names, classes, split) for split, names in listing.labels.items()}
    open_all = _open_arrays if isinstance(listing.images["train"], np.ndarray) else _open_files
    notes = [*listing.notes, *class_notes(classes, listing.labels["train"])]
    sets, rows = {}, {}
    for split, images in open_all(listing.images, format, settings).items():
        usable, unreadable = _readable(images)
        notes += unreadable
        if split != "train":
            unlabeled = np.flatnonzero(usable & (labels[split] == UNLABELED))
            notes += left_out([images.name(row) for row in unlabeled.tolist()], f"{split} image", "with no label")
            usable[unlabeled] = False
        if usable.any():
            rows[split] = np.flatnonzero(usable)
            sets[split] = ImageSet(images, labels[split]).take(rows[split])
    notes += [] if settings.pixel_range else window_notes(sets["train"].images)
    return Dataset(classes, sets["train"], sets.get("val"), sets.get("test"), notes, rows["train"], listing.reread)


def _open_arrays(splits: dict[str, NDArray[Any]], format: ImageFormat, settings: DataSettings) -> dict[str, Images]:
    splits = {split: arrays.channels_last(images, settings.channel_axis) for split, images in splits.items()}
    pool = splits["train"]
    _check_range_applies(settings, deep=pool.dtype != np.uint8)
    if settings.bands:
        raise InputError("data.bands is for image files. Unset it, and index the array instead.")
    format = with_scale_of(pool, format)
    return {split: arrays.prepare_array(images, format, f"{split} image") for split, images in splits.items()}


def _open_files(splits: dict[str, Files], format: ImageFormat, settings: DataSettings) -> dict[str, Images]:
    keep = fits_in_memory(sum(map(len, splits.values())), format)
    opened = {split: FileImages(files, format, keep=keep, pool=split == "train") for split, files in splits.items()}
    pool = opened["train"]
    pool.scan("Reading training images", strict=True)
    if pool.has_colour and format.channels == 1 and settings.channels is None:
        # The sample was all grey, but the pool is not.
        return _open_files(splits, replace(format, channels=3), settings)
    _check_range_applies(settings, deep=bool(pool.extents))
    window = window_around(list(pool.extents.values())) if pool.extents and not format.window else None
    for split, images in opened.items():
        if window:
            images.set_window(window)
        if images is not pool:
            images.scan(f"Reading {split} images", strict=True)
    return dict(opened)


def choose_format(shapes: Sequence[Sequence[int]], settings: DataSettings) -> ImageFormat:
    """Images of one shape keep their proportions. Mixed ones become squares of their median area."""
    shapes = shapes or [(_SMALLEST_SIDE, _SMALLEST_SIDE, 3)]
    height, width, _ = shapes[0]
    if any(tuple(shape[:2]) != (height, width) for shape in shapes):
        height = width = round(math.sqrt(np.median([shape[0] * shape[1] for shape in shapes])))
    longer = max(height, width)
    scale = min(max(longer, settings.smallest_side or 0), settings.largest_side or LARGEST_SIDE) / longer
    height, width = (settings.image_size or max(_SMALLEST_SIDE, round(side * scale)) for side in (height, width))
    channels = settings.channels or (min(len(settings.bands), 3) if settings.bands else max(at[2] for at in shapes))
    resize = settings.resize or "bilinear"
    return ImageFormat(height, width, channels, settings.pixel_range, resize, settings.bands, settings.page)


def fits_in_memory(count: int, format: ImageFormat) -> bool:
    return count * format.height * format.width * format.channels <= KEPT_BYTES


def _check_range_applies(settings: DataSettings, *, deep: bool) -> None:
    if settings.pixel_range and not deep:
        raise InputError("data.pixel_range is for images deeper than 8 bits, and there are none. Unset it.")


def _readable(images: Images) -> tuple[NDArray[np.bool_], list[str]]:
    """Which rows were decoded, and the notes on those that were not, or are in doubt."""
    if not isinstance(images, FileImages):
        return np.ones(len(images), bool), []
    reasons = images.unreadable
    names = [f"{images.name(row)} ({reasons[row]})" for row in sorted(reasons)]
    if len(names) == len(images):
        raise InputError(f"None of these images can be read: {some(names, 3)}")
    readable = np.ones(len(images), bool)
    readable[list(reasons)] = False
    return readable, left_out(names, "image", "that cannot be read", _UNREADABLE_NAMED) + doubt_notes(images)


def _held_out(dataset: Dataset) -> dict[str, ImageSet]:
    return {split: part for split, part in (("test", dataset.test), ("val", dataset.val)) if part}


def _without_copies(dataset: Dataset, *, strict: bool) -> Dataset:
    held_out = _held_out(dataset)
    conflict = two_labels([dataset.train, *held_out.values()], dataset.classes)
    if conflict and strict:
        raise InputError(f"{conflict} Remove one of them.")
    copies, notes = find_copies(dataset.train, held_out)
    return _without(dataset, copies, notes + ([conflict] if conflict else []))


def _without(dataset: Dataset, copies: NDArray[np.bool_], notes: list[str]) -> Dataset:
    kept = np.flatnonzero(~copies)
    return replace(
        dataset,
        train=dataset.train.take(kept),
        notes=[*dataset.notes, *notes],
        source_rows=kept if dataset.source_rows is None else dataset.source_rows[kept],
    )


def _check_every_class(dataset: Dataset) -> None:
    counts = dataset.train.class_counts(len(dataset.classes))
    if lost := [name for name, count in zip(dataset.classes, counts, strict=True) if count == 0]:
        raise InputError("\n".join([f"No usable labeled image is left for {some(lost)}.", *dataset.notes]))
