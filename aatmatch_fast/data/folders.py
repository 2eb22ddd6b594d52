"""A folder of images, whose subfolders name the splits and the classes."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from aatmatch_fast.data.files import DiskFiles, Files, printable
from aatmatch_fast.data.listing import Listing, class_name, left_out, role_of, some
from aatmatch_fast.errors import InputError

# HEIC cannot be decoded, but it is listed so that such photos are reported as unreadable.
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".tif", ".tiff", ".bmp", ".gif", ".webp"),
    *(".pbm", ".pgm", ".ppm", ".pnm", ".avif", ".jp2", ".heic", ".heif"),
)
_SYSTEM_NAMES = {"thumbs.db", "desktop.ini", "__macosx", "@eadir", "$recycle.bin"}


@dataclass
class Walk:
    """Finds the images under folders, in an order that does not depend on the file system."""

    hidden: list[str] = field(default_factory=list)
    runs: list[str] = field(default_factory=list)
    others: list[str] = field(default_factory=list)

    def images(self, root: Path, prefix: str = "", above: tuple[Path, ...] = ()) -> Iterator[str]:
        """Paths relative to `root`. Links are followed, except back into a folder that is being walked."""
        folder = root / prefix
        real = folder.resolve()
        if real in above:
            return
        try:
            with os.scandir(folder) as found:
                entries = sorted((entry.name, entry.is_dir()) for entry in found)
        except OSError as error:
            raise InputError(f"Cannot list {folder}: {error.strerror}") from error
        for name, is_folder in entries:
            path = prefix + name
            if name.startswith(".") or name.casefold() in _SYSTEM_NAMES:
                self.hidden.append(printable(path))
            elif is_folder and (folder / name / "config.toml").exists():
                self.runs.append(printable(path))
            elif is_folder:
                yield from self.images(root, f"{path}/", (*above, real))
            elif name.lower().endswith(IMAGE_SUFFIXES):
                yield path
            else:
                self.others.append(printable(path))

    def notes(self) -> list[str]:
        return [
            *left_out(self.hidden, "hidden or system item", "by name"),
            *left_out(self.runs, "folder", "holding a run"),
            *left_out(self.others, "file", "without an image's extension"),
        ]


def find_images(sources: Iterable[Path]) -> tuple[list[str], list[str]]:
    """The files named and the images under the folders named, each once, and notes on what was left out."""
    walk = Walk()
    paths: dict[str, None] = {}
    for source in sources:
        if not source.exists():
            raise InputError(f"{source} does not exist")
        found = [str(source / path) for path in walk.images(source)] if source.is_dir() else [str(source)]
        if not found:
            raise InputError(f"There are no images in {source}")
        paths.update(dict.fromkeys(found))
    return list(paths), walk.notes()


def list_folder(root: Path) -> Listing[Files]:
    walk = Walk()
    paths = list(walk.images(root))
    if not paths:
        raise InputError(f"There are no images in {root}")
    roles = _roles(root, paths)
    listed: dict[str, dict[str, str | None]] = {}
    loose = []
    for path in paths:
        top, *below = path.split("/")
        role = roles.get(top)
        folders = below[:-1] if role else [top, *below][:-1]
        if role == "unlabeled" or (folders and role_of(folders[0]) == "unlabeled"):
            listed.setdefault("train" if role in (None, "unlabeled") else role, {})[path] = None
        elif not folders:
            loose.append(printable(path))
        elif role == "train" and role_of(folders[0]) in ("val", "test"):
            raise InputError(
                f"{root / top / folders[0]} could be a class or a split. "
                f"Move it next to {top}/ if it is a split, and rename it if it is a class."
            )
        else:
            listed.setdefault(role or "train", {})[path] = class_name(folders[0])
    if not listed:
        raise InputError(
            f"{root} has no class folders. Put the labeled images in train/CLASS/ and the rest in unlabeled/."
        )
    return Listing(
        {split: DiskFiles(root, list(labels)) for split, labels in listed.items()},
        {split: list(labels.values()) for split, labels in listed.items()},
        notes=left_out(loose, "image", "in neither a class folder nor unlabeled/") + walk.notes(),
    )


def _roles(root: Path, paths: list[str]) -> dict[str, str]:
    """The top folders that stand for a split. Raises if the layout has more than one reading."""
    depths: dict[str, int] = {}
    for path in paths:
        top, slash, _ = path.partition("/")
        if slash:
            depths[top] = max(depths.get(top, 0), path.count("/"))
    roles = {top: role for top in depths if (role := role_of(top))}
    for top, role in roles.items():
        if role == "unlabeled":
            continue
        if depths[top] == 1:
            raise InputError(
                f"{root / top} has no class folders, so it could be a class, a split or unlabeled images. "
                "Put labeled images in train/CLASS/ or test/CLASS/, and the rest in unlabeled/."
            )
        if len(rivals := [f"{name}/" for name in roles if roles[name] == role]) > 1:
            raise InputError(f"{root} has both {' and '.join(rivals)}. Merge them into one.")
    strangers = [f"{printable(top)}/" for top in depths if top not in roles]
    if strangers and "train" in roles.values():
        raise InputError(
            f"{root} has a folder of classes, and beside it {some(strangers)}, which could be classes too. "
            "Move each in with the other classes, into unlabeled/, or away."
        )
    return roles
