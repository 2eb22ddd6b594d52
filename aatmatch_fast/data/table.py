"""A CSV file of paths and labels, as a program or a spreadsheet writes it."""

import csv
import os
import re
from collections.abc import Iterator
from functools import cache
from itertools import islice
from pathlib import Path
from typing import TextIO

from aatmatch_fast.data.files import DiskFiles, Files
from aatmatch_fast.data.limits import MAX_LIST_BYTES, MAX_ROWS, check_file
from aatmatch_fast.data.listing import Listing, class_name, role_of
from aatmatch_fast.errors import InputError

_DELIMITERS = ",;\t|"
_HEADER_WITHIN_LINES = 50
_LONGEST_LINE = 1 << 16
_FORMULA = re.compile(r"(?!-\d+(\.\d+)?\Z)(\s*[=+\-@]|[\t\r\n])")


def as_text_cell(text: str, guard: str = "'") -> str:
    """Text that a spreadsheet will not run as a formula. Reading a label takes the apostrophe off again."""
    return guard + text if _FORMULA.match(text) else text


def list_csv(path: Path) -> Listing[Files]:
    check_file(path, MAX_LIST_BYTES)
    locate = _Locator(path.parent)
    paths: dict[str, list[str]] = {}
    labels: dict[str, list[str | None]] = {}
    try:
        with path.open(encoding="utf-8-sig") as stream:
            if sum(block.count("\n") for block in iter(lambda: stream.read(1 << 20), "")) > MAX_ROWS:
                raise InputError(f"it is longer than the limit of {MAX_ROWS:,} lines")
            stream.seek(0)
            for split, image, label in _entries(_lines(stream)):
                paths.setdefault(split, []).append(locate(image))
                labels.setdefault(split, []).append(label)
    except UnicodeDecodeError as error:
        raise InputError(f'{path} is not UTF-8 text. Save it as "CSV UTF-8".') from error
    except (OSError, InputError) as error:
        raise InputError(f"Cannot read {path}: {error}") from error
    if not paths:
        raise InputError(f"{path} lists no images")
    return Listing({split: DiskFiles(path.parent, names) for split, names in paths.items()}, dict(labels))


def holds_labels(path: Path) -> bool:
    """Whether the file starts as a labels CSV does."""
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as stream:
            _header(_lines(stream))
    except (OSError, InputError):
        return False
    return True


def _lines(stream: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: stream.readline(_LONGEST_LINE), ""), 1):
        if len(line) == _LONGEST_LINE:
            raise InputError(f"line {number} is longer than the limit of {_LONGEST_LINE:,} characters")
        yield line


def _header(lines: Iterator[str]) -> tuple[int, str, list[str]]:
    """The header's line number, its delimiter and its column names."""
    for number, line in enumerate(islice(lines, _HEADER_WITHIN_LINES), 1):
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            names = [cell.strip().casefold() for cell in cells]
            if "path" in names and "label" in names:
                for name in ("path", "label", "split"):
                    if names.count(name) > 1:
                        raise InputError(f"line {number} has more than one column named {name}")
                return number, delimiter, names
            if "path" in names and "prediction" in names:
                raise InputError(
                    "it holds a model's predictions, which are not labels. "
                    "Add a column named label, and fill it in for the images that you have checked."
                )
    raise InputError("it needs a header row with the columns path and label")


def _entries(lines: Iterator[str]) -> Iterator[tuple[str, str, str | None]]:
    """Each row's split, path and label."""
    header_line, delimiter, names = _header(lines)
    rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for row in rows:
            cells = [cell.strip() for cell in row]
            if any(cells) and [cell.casefold() for cell in cells] != names:
                yield _entry(names, cells)
    except (csv.Error, InputError) as error:
        raise InputError(f"line {header_line + rows.line_num}: {error}") from error


def _entry(names: list[str], cells: list[str]) -> tuple[str, str, str | None]:
    if any(cells[len(names) :]):
        raise InputError("there are more cells than columns. Quote any cell that holds the delimiter.")
    fields = dict(zip(names, cells, strict=False))
    path, label, split = (fields.get(name, "") for name in ("path", "label", "split"))
    if not path:
        raise InputError("the path is empty")
    if "\n" in label or "\n" in path:
        raise InputError("a cell runs over several lines. Is a quote left open?")
    if as_text_cell(label[1:]) == label:
        label = label[1:]
    role = role_of(split or "train")
    if role is None:
        raise InputError(f"the split {split!r:.40} is not train, unlabeled, val or test")
    if role == "unlabeled" and label:
        raise InputError(f"the split is {split}, but there is a label. Clear one of the two.")
    return "train" if role == "unlabeled" else role, path, class_name(label) or None


class _Locator:
    """Finds files as Windows and macOS would: with either slash, in any case and either Unicode form."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._entries = cache(self._list)

    def __call__(self, written: str) -> str:
        path = written.replace("\\", "/")
        if os.path.lexists(self._root / path):
            return path
        found = Path()
        for part in Path(path).parts:
            matches = self._entries(found).get(self._key(part), [])
            if len(matches) != 1 and not os.path.lexists(self._root / found / part):
                return path
            found /= matches[0] if len(matches) == 1 else part
        return str(found)

    def _list(self, folder: Path) -> dict[str, list[str]]:
        entries: dict[str, list[str]] = {}
        for entry in (self._root / folder).glob("*"):
            entries.setdefault(self._key(entry.name), []).append(entry.name)
        return entries

    @staticmethod
    def _key(name: str) -> str:
        return class_name(name).casefold()
