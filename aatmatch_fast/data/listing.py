"""What a source says that it holds, before any image is decoded."""

import logging
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from aatmatch_fast.data.files import DiskFiles, FileImages, Files, printable
from aatmatch_fast.terminal import visible

MINUS_ONE = ("-1", "-1.0", "-1.00", "-1.000000", "-1.000000000000000000e+00", "−1")
"""As people, pandas, spreadsheets and NumPy write it."""


class Entry(NamedTuple):
    split: str
    path: str
    label: str | None
    round: int = 0
    """In which `suggest` picked the image, if it did."""
    remarks: tuple[tuple[str, str], ...] = ()
    """The name and the cell of each further column, in a table with the columns path and label."""


@dataclass(frozen=True)
class Listing[Content: (Files, NDArray[Any])]:
    images: dict[str, Content]
    """For each of `train`, `val` and `test` that the source has."""
    labels: dict[str, Sequence[str | None]]
    """Each image's class name, or None."""
    class_order: Sequence[str] = ()
    """The source's own order of classes. Without one they are sorted."""
    notes: list[str] = field(default_factory=list)
    stand_ins: Sequence[str] = ()
    """Labels that may be a class or may mean none, such as -1 in a CSV. The other labels decide."""
    reread: Sequence[str] = ()
    """The images whose label or split release 0.1.0 would have read otherwise."""
    entries: Sequence[Entry] = ()
    """What was said of each image, if they are files on disk."""
    by_folders: bool = False
    """Whether the folders' names are the labels."""
    unfinished: bool = False
    """Whether the labeling has only begun, so that there may be any number of classes."""

    def name(self, split: str, row: int) -> str:
        images = self.images[split]
        return f"{split} image {row}" if isinstance(images, np.ndarray) else images.name(row)


def list_entries(root: Path, entries: Sequence[Entry]) -> Listing[Files]:
    paths: dict[str, list[str]] = {}
    labels: dict[str, list[str | None]] = {}
    for split, path, label, *_ in entries:
        paths.setdefault(split, []).append(path)
        labels.setdefault(split, []).append(label)
    return Listing({split: DiskFiles(root, names) for split, names in paths.items()}, dict(labels), entries=entries)


def class_name(text: str) -> str:
    """One spelling for names that look the same. macOS, for one, stores accents as separate characters."""
    return unicodedata.normalize("NFC", printable(text)).rstrip("\0").strip()


def folded(name: str) -> str:
    return class_name(name).casefold()


def some(names: Sequence[str], most: int = 5) -> str:
    """The first few names, and how many more there are."""
    shown = ", ".join(names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def left_out(names: Sequence[str], noun: str, reason: str, most: int = 5) -> list[str]:
    """The note on things that were left out, if there are any."""
    return [f"Left out {counted(len(names), noun)} {reason}: {some(names, most)}"] if names else []


def warn(notes: Sequence[str]) -> None:
    for note in notes:
        logging.getLogger(__name__).warning(visible(note))


def doubt_notes(images: FileImages) -> list[str]:
    """A line for each way in which files were read, but perhaps not as the training images were."""
    names: dict[str, list[str]] = {}
    for row, doubt in sorted(images.doubts.items()):
        names.setdefault(doubt, []).append(images.name(row))
    return [f"Check {counted(len(found), 'image')} {doubt}: {some(found)}" for doubt, found in names.items()]
