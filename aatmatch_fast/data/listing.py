"""What a source says that it holds, before any image is decoded."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeVar

from numpy.typing import NDArray

from aatmatch_fast.data.files import Files, printable

Content = TypeVar("Content", Files, NDArray[Any])

_ROLES = {
    **dict.fromkeys(("train", "training", "labeled", "labelled"), "train"),
    **dict.fromkeys(("unlabeled", "unlabelled"), "unlabeled"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


@dataclass(frozen=True)
class Listing(Generic[Content]):
    images: dict[str, Content]
    """For each of `train`, `val` and `test` that the source has."""
    labels: dict[str, Sequence[str | None]]
    """Each image's class name, or None."""
    class_order: Sequence[str] = ()
    """The source's own order of classes. Without one they are sorted."""
    notes: list[str] = field(default_factory=list)


def role_of(name: str) -> str | None:
    """Which of `train`, `unlabeled`, `val` and `test` a folder's or a split's name stands for."""
    return _ROLES.get(name.strip().casefold())


def shard_role(path: Path) -> str | None:
    """The role of a file named like `train-00000-of-00004.parquet`."""
    return role_of(re.split(r"[-_.]", path.name)[0])


def class_name(text: str) -> str:
    """One spelling for names that look the same. macOS, for one, stores accents as separate characters."""
    return unicodedata.normalize("NFC", printable(text)).rstrip("\0").strip()


def some(names: Sequence[str], most: int = 5) -> str:
    """The first few names, and how many more there are."""
    shown = ", ".join(names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def left_out(names: Sequence[str], noun: str, reason: str, most: int = 5) -> list[str]:
    """The note on things that were left out, if there are any."""
    return [f"Left out {counted(len(names), noun)} {reason}: {some(names, most)}"] if names else []
