"""Parquet files that hold images, as Hugging Face and pandas write them."""

import json
import re
import tempfile
import threading
import weakref
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from aatmatch_fast.data import names
from aatmatch_fast.data.columns import label_columns, several_labels
from aatmatch_fast.data.files import DiskFiles, Files, printable
from aatmatch_fast.data.image_set import UNLABELED
from aatmatch_fast.data.limits import MAX_ROWS
from aatmatch_fast.data.listing import MINUS_ONE, Listing, class_name, left_out, some
from aatmatch_fast.data.records import as_text
from aatmatch_fast.errors import InputError

_ROWS_PER_BATCH = 128


class SpooledFiles:
    """Encoded images in one temporary file. Parquet itself cannot read a row without its whole group."""

    def __init__(self, split: str) -> None:
        self._split = split
        self._spool = tempfile.TemporaryFile()  # noqa: SIM115 (open for as long as this object lives)
        weakref.finalize(self, self._spool.close)
        self._offsets = array("q", [0])
        self._lock = threading.Lock()

    def append(self, data: bytes) -> None:
        self._offsets.append(self._offsets[-1] + self._spool.write(data))

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def name(self, index: int) -> str:
        return f"{self._split} row {index}"

    def data(self, index: int) -> bytes:
        start, end = self._offsets[index], self._offsets[index + 1]
        with self._lock:
            self._spool.seek(start)
            return self._spool.read(end - start)


def list_parquet(root: Path, shards: list[str]) -> Listing[Files]:
    """`shards` are under `root`. If none is named for a split, all are training images."""
    shards, others = _one_subset(root, shards)
    roles = {shard: names.file_role(shard) for shard in shards}
    if any(roles.values()):
        others += [shard for shard in shards if not roles[shard]]
        shards = [shard for shard in shards if roles[shard]]
    spools: dict[str, SpooledFiles] = {}
    labels: dict[str, list[str | None]] = {}
    class_order: list[str] = []
    for name in shards:
        try:
            with _open(root / name) as file:
                shard = _Shard(file, roles[name])
                class_order = class_order or shard.classes
                for split, image, label in shard.rows():
                    if split not in spools:
                        spools[split], labels[split] = SpooledFiles(split), []
                    spools[split].append(_content(image, root, name))
                    labels[split].append(label)
        except (pa.ArrowException, OSError, ValueError) as error:
            raise InputError(f"Cannot read {root / name}: {error}") from error
    notes = left_out([*map(printable, others)], "Parquet file", "of no known split")
    reread = [printable(name) for name in shards if not names.was_role(re.split(r"[-_.]", Path(name).name)[0])]
    return Listing(dict(spools), dict(labels), class_order, notes, MINUS_ONE, reread)


def holds_images(path: Path) -> bool:
    """Whether it has a column of images, or is too damaged to tell."""
    try:
        return any(_is_image(column) for column in pq.read_schema(path))
    except (pa.ArrowException, OSError, ValueError):
        return True


def read_rows(path: Path) -> list[dict[str, Any]]:
    """A table without images of its own."""
    try:
        with _open(path) as file:
            columns = [column.name for column in file.schema_arrow if not pa.types.is_nested(column.type)]
            return file.read(columns).to_pylist()
    except (pa.ArrowException, OSError, ValueError) as error:
        raise InputError(str(error)) from error


class _Shard:
    def __init__(self, file: pq.ParquetFile, role: str | None) -> None:
        self._file, self._role = file, role
        schema = file.schema_arrow
        images = [column.name for column in schema if _is_image(column) and pa.types.is_struct(column.type)]
        images = images or [column.name for column in schema if _is_image(column)]
        if len(images) != 1:
            raise InputError(f"it needs one column of images, and has {some(images) or 'none'}")
        self._image = images[0]
        self._split = "split" if role is None and "split" in schema.names else None
        declared = _declared_classes(schema)
        self._label = None if role == "unlabeled" else self._label_column(schema.names, list(declared))
        self.classes = declared.get(self._label or "", [])

    def rows(self) -> Iterator[tuple[str, Any, str | None]]:
        """Each row's split, image and label."""
        columns = [name for name in (self._image, self._label, self._split) if name]
        for batch in self._file.iter_batches(_ROWS_PER_BATCH, columns=columns):
            for row in batch.to_pylist():
                role = names.split_role(as_text(row.get(self._split)) or self._role or "train")
                if role is None:
                    raise InputError(f"the split {row[self._split]!r:.40} is not train, unlabeled, val or test")
                label = None if role == "unlabeled" else _label_name(row.get(self._label), self.classes)
                yield "train" if role == "unlabeled" else role, row[self._image], label

    def _label_column(self, columns: list[str], declared: list[str]) -> str | None:
        keys = {name: names.key(name) for name in columns if name not in (self._image, self._split)}
        named = [list(keys)[place] for place in label_columns(list(keys.values()))]
        if declared and not (named and keys[named[0]] in names.LABEL_COLUMNS):
            named = declared
        passed_over = (*names.INDEX_COLUMNS, *names.FILE_COLUMNS, names.GUESS_COLUMN, "split")
        if not named and self._role == "test":  # A competition's, whose labels are withheld.
            return None
        found = named or [name for name in keys if keys[name] not in passed_over]
        if not found:
            raise InputError(f"it has no column named label, only {some(columns)}")
        if len(found) > 1:
            raise several_labels(found, named=True)
        return found[0]


def _open(path: Path) -> pq.ParquetFile:
    if not path.is_file():
        raise InputError("it is not a file")
    file = pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False)
    if file.metadata.num_rows > MAX_ROWS:
        raise InputError(f"it is longer than the limit of {MAX_ROWS:,} rows")
    return file


def _one_subset(root: Path, shards: list[str]) -> tuple[list[str], list[str]]:
    """The shards to read, and the others. Hugging Face gives each subset of a data set a folder."""
    subsets: dict[str, list[str]] = {}
    for shard in shards:
        folders = [name for name in shard.split("/")[:-1] if name != "data" and not names.role_in(name)]
        subsets.setdefault("/".join(folders), []).append(shard)
    if len(subsets) > 1 and "" not in subsets:
        folders = [f"{printable(name)}/" for name in subsets]
        raise InputError(f"{root} holds the subsets {some(folders)}. Give the folder of one of them as the data.")
    chosen = subsets.pop(min(subsets))
    return chosen, [shard for rest in subsets.values() for shard in rest]


def _is_image(column: pa.Field) -> bool:
    binary = (pa.binary(), pa.large_binary())
    if pa.types.is_struct(column.type):
        return any(part.name == "bytes" and part.type in (*binary, pa.null()) for part in column.type)
    return column.type in binary


def _content(image: Any, root: Path, shard: str) -> bytes:
    """A row may hold only a path, from the shard's folder or the data's."""
    if not isinstance(image, dict):
        return image or b""
    if image["bytes"] or not isinstance(image.get("path"), str):
        return image["bytes"] or b""
    for folder in ((root / shard).parent, root):
        if (folder / image["path"]).is_file():
            return DiskFiles(folder, [image["path"]]).data(0)
    return b""


def _declared_classes(schema: pa.Schema) -> dict[str, list[str]]:
    """For each column that Hugging Face's metadata calls a class."""
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return {
            column: [class_name(str(name)) for name in features[column]["names"]]
            for column in schema.names
            if "names" in features.get(column, ())
        }
    except (KeyError, TypeError, AttributeError):
        return {}


def _label_name(value: object, declared: list[str]) -> str | None:
    if isinstance(value, str):
        return class_name(value) or None
    text = as_text(value)
    if text in ("", str(UNLABELED)):
        return None
    if not isinstance(value, bool) and not text.lstrip("-").isdecimal():
        raise InputError(f"labels must be single whole numbers or text, not {value!r:.40}")
    if not declared:
        return text
    number = value if isinstance(value, bool) else int(text)
    if not 0 <= number < len(declared):
        raise InputError(f"the label {text} is not one of its {len(declared)} classes")
    return declared[number]
