"""Data sets of torch's kind: anything with a length, whose items are images with or without a label."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from aatmatch_fast.config.data import DataSettings, Filter
from aatmatch_fast.data import arrays
from aatmatch_fast.data.image_set import UNLABELED, Dataset, ImageFormat, spread
from aatmatch_fast.data.limits import MAX_ROWS
from aatmatch_fast.data.listing import class_name
from aatmatch_fast.data.loading import Source, choose_format
from aatmatch_fast.data.picture import to_bytes
from aatmatch_fast.data.progress import with_progress
from aatmatch_fast.errors import InputError

_IMAGE_KEYS, _LABEL_KEYS = ("image", "img"), ("label", "labels", "fine_label")


class _Part(NamedTuple):
    items: Any
    name: str
    classes: Sequence[str] | None
    labeled: bool = True


def from_torch(
    train: Any,
    test: Any = None,
    *,
    unlabeled: Any = None,
    classes: Sequence[str] | None = None,
    image_size: int | None = None,
    channels: Literal[1, 3] | None = None,
    largest_side: int | None = 224,
    smallest_side: int | None = None,
    resize: Filter | None = None,
) -> Dataset:
    """A data set from torch's or Hugging Face's. Each item is read now, and kept in memory at the size chosen.

    An item is `(image, label)`, a dictionary with those keys, or an image alone. The label -1 or None means unlabeled,
    and so does being in `unlabeled`. An image is Pillow's, or an array or tensor of bytes or of floats in [0, 1].
    `classes` names the labels 0, 1 and so on, if the data set does not. The other keywords are `from_arrays`'s.
    """
    settings = DataSettings(
        image_size=image_size, channels=channels, largest_side=largest_side, smallest_side=smallest_side, resize=resize
    )
    splits = {"train": _parts(_checked(train, "train"), "train")}
    order = list(dict.fromkeys(name for part in splits["train"] for name in part.classes or ()))
    if test is not None:
        splits["test"] = _parts(_checked(test, "test"), "test")
    if classes is not None and order and len(classes) != len(order):
        raise InputError(f"There are {len(classes)} names in classes, and train has {len(order)} classes.")
    splits = {split: [_renamed(part, order, classes) for part in parts] for split, parts in splits.items()}
    if unlabeled is not None:
        splits["train"].append(_Part(_checked(unlabeled, "unlabeled"), "unlabeled", None, labeled=False))

    shapes = [_item(part, row)[0].shape[1:] for part in splits["train"] for row in spread(len(part.items), 64).tolist()]
    format = choose_format(shapes, settings)
    listing = arrays.list_arrays({split: _read(parts, format, channels) for split, parts in splits.items()})
    listing = replace(listing, class_order=[class_name(str(name)) for name in (order if classes is None else classes)])
    return Source(listing).decode(settings.model_copy(update={"channel_axis": "last"}))


def _checked(items: Any, name: str) -> Any:
    if isinstance(items, str | Mapping) or not (hasattr(items, "__getitem__") and hasattr(items, "__len__")):
        hint = " Pass its .dataset." * hasattr(items, "dataset") + " Pass one split." * isinstance(items, Mapping)
        raise InputError(f"{name} must be a data set with a length and an index, not a {type(items).__name__}.{hint}")
    if not 0 < len(items) <= MAX_ROWS:
        raise InputError(f"{name} has {len(items):,} items. It must have from 1 to {MAX_ROWS:,}.")
    return items


def _parts(items: Any, name: str) -> list[_Part]:
    """Each data set in a `ConcatDataset` numbers its classes for itself."""
    if hasattr(items, "datasets") and hasattr(items, "cumulative_sizes"):
        return [part for inner in items.datasets for part in _parts(inner, name)]
    if _is_subset(items) and len(inner := _parts(items.dataset, name)) > 1:
        if len({tuple(part.classes or ()) for part in inner}) > 1:
            raise InputError(f"{name} is a Subset of data sets with different classes. Take a Subset of each instead.")
        return [_Part(items, name, inner[0].classes)]
    return [_Part(items, name, _class_names(items))]


def _renamed(part: _Part, order: list[str], classes: Sequence[str] | None) -> _Part:
    """With the names that its labels stand for. `classes` replace train's own, which are `order`.

    A folder that lacks a class numbers the others differently, so where train has names, a part's own ones count.
    """
    if order and part.classes:
        new = dict(zip(order, classes or order, strict=True))
        return part._replace(classes=[new.get(name, name) for name in part.classes])
    return part._replace(classes=order or None if classes is None else classes)


def _is_subset(items: Any) -> bool:
    """By its attributes, since reading data does not import torch."""
    return hasattr(items, "indices") and hasattr(items, "dataset")


def _class_names(items: Any) -> Sequence[str] | None:
    """As torchvision's sets, a `Subset` of one, and Hugging Face's have them."""
    if getattr(items, "target_transform", None) is not None:  # Then its labels are no longer places in its list.
        return None
    if isinstance(features := getattr(items, "features", None), Mapping):
        return getattr(_first(features, _LABEL_KEYS), "names", None)
    if _is_subset(items):
        return _class_names(items.dataset)
    if isinstance(numbers := getattr(items, "class_to_idx", None), Mapping):
        names = {number: name for name, number in numbers.items()}
        return [names[number] for number in range(len(names))] if names.keys() == {*range(len(names))} else None
    return None


def _read(parts: list[_Part], format: ImageFormat, channels: int | None) -> tuple[NDArray[np.uint8], NDArray[Any]]:
    """Grey images get three channels from the first colour one on."""
    rows = [(part, row) for part in parts for row in range(len(part.items))]
    pixels = np.empty((len(rows), format.height, format.width, format.channels), np.uint8)
    labels = np.empty(len(rows), object)
    for place, (part, row) in enumerate(with_progress(rows, len(rows), f"Reading {parts[0].name} images")):
        image, labels[place] = _item(part, row)
        if channels is None and image.shape[3] > format.channels:
            pixels, format = pixels.repeat(3, 3), replace(format, channels=3)
        pixels[place] = arrays.prepare_array(image, format).read(np.zeros(1, np.int64))[0]
    return pixels, labels


def _item(part: _Part, row: int) -> tuple[NDArray[np.uint8], Any]:
    item = part.items[row]
    if isinstance(item, Mapping):
        if part.labeled and len(item) > 1 and not item.keys() & _LABEL_KEYS:
            raise InputError(
                f"Item {row} of {part.name} has no key called label, only {', '.join(map(str, item)):.200}."
            )
        item = _first(item, _IMAGE_KEYS), _first(item, _LABEL_KEYS)
    image, label, *_ = (*item, None) if isinstance(item, tuple | list) else (item, None)
    try:
        return _bytes(image), _label(label, part.classes) if part.labeled else None
    except InputError as error:
        raise InputError(f"Item {row} of {part.name}: {error}") from None


def _first(item: Mapping[str, Any], keys: Sequence[str]) -> Any:
    return next((item[key] for key in keys if key in item), None)


def _bytes(image: Any) -> NDArray[np.uint8]:
    """`[1, height, width, channels]`."""
    if image is None or isinstance(image, str | tuple | list):
        raise InputError("it is not (image, label), a dictionary with those keys, or an image. Give one plain view.")
    is_tensor = hasattr(image, "detach")
    one = arrays.as_array(image)[None] if is_tensor else arrays.as_array([image])
    one = arrays.channels_last(one, "first" if is_tensor and one.ndim == 4 and one.shape[1] in (1, 3) else None)
    if one.dtype == np.uint8:
        return one
    if one.dtype.kind not in "bf" or not (one.min() >= -0.01 and one.max() <= 1.01):
        raise InputError(
            f"its {one.dtype} pixels run from {one.min():g} to {one.max():g}, and must be uint8 or floats in [0, 1]. "
            "Take Normalize out of the transform, since the model does that itself. Deep images go to from_arrays."
        )
    return to_bytes(one, (0, 1))


def _label(label: Any, classes: Sequence[str] | None) -> Any:
    if label is None or isinstance(label, str):
        return label
    number = arrays.as_array(label)
    if number.size != 1 or number.dtype.kind not in "biuf" or number % 1 != 0 or number < UNLABELED:
        raise InputError(f"a label must be text, a whole number from 0, or -1 for none, not {label!r:.60}.")
    if (place := int(number.item())) == UNLABELED or classes is None:
        return place
    if place >= len(classes):
        raise InputError(f"its label is {place}, and there are {len(classes)} names of classes.")
    return classes[place]
