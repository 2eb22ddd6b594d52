"""A folder of Parquet files in the Hugging Face image layout."""

import json
import os
import tempfile
import weakref
from array import array
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from aatmatch_fast.data.files import Files
from aatmatch_fast.data.image_set import UNLABELED
from aatmatch_fast.data.limits import MAX_ROWS
from aatmatch_fast.data.listing import Listing, class_name, left_out, shard_role, some
from aatmatch_fast.errors import InputError

_ROWS_PER_BATCH = 128


class SpooledFiles:
    """Encoded images in one temporary file. Parquet itself cannot read a row without its whole group."""

    def __init__(self, split: str) -> None:
        self._split = split
        self._spool = tempfile.TemporaryFile()  # noqa: SIM115 (open for as long as this object lives)
        weakref.finalize(self, self._spool.close)
        self._offsets = array("q", [0])

    def extend(self, files: list[bytes | None]) -> None:
        for data in files:
            self._offsets.append(self._offsets[-1] + self._spool.write(data or b""))
        self._spool.flush()

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def name(self, index: int) -> str:
        return f"{self._split} row {index}"

    def data(self, index: int) -> bytes:
        start, end = self._offsets[index], self._offsets[index + 1]
        return os.pread(self._spool.fileno(), end - start, start)


def list_parquet(paths: list[Path]) -> Listing[Files]:
    spools: dict[str, SpooledFiles] = {}
    labels: dict[str, Any] = {}
    class_order: list[str] = []
    others = []
    for path in paths:
        role = shard_role(path)
        if role is None:
            others.append(path.name)
            continue
        split = "train" if role == "unlabeled" else role
        if split not in spools:
            spools[split], labels[split] = SpooledFiles(split), []
        try:
            declared = _read_shard(path, spools[split], labels[split], labeled=role != "unlabeled")
        except (pa.ArrowException, OSError, ValueError) as error:
            raise InputError(f"Cannot read {path}: {error}") from error
        class_order = class_order or declared
    if not spools:
        raise InputError(f"Parquet files must be named train-*.parquet or test-*.parquet, not {some(others)}")
    notes = left_out(others, "Parquet file", "of no known split")
    return Listing(dict(spools), labels, class_order, notes)


def _read_shard(path: Path, spool: SpooledFiles, labels: list[str | None], *, labeled: bool) -> list[str]:
    """Append the file's images and labels, and return the class names that it declares."""
    with pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as shard:
        if shard.metadata.num_rows > MAX_ROWS:
            raise InputError(f"it is longer than the limit of {MAX_ROWS:,} rows")
        schema = shard.schema_arrow
        image_columns = [column.name for column in schema if _holds_images(column.type)]
        if len(image_columns) != 1:
            raise InputError(f"it needs one column of images, with their bytes, and has {len(image_columns)}")
        label_columns = [name for name in ("label", "labels", "fine_label") if name in schema.names][:1]
        if labeled and not label_columns:
            raise InputError(f"it has no column named label, only {some(schema.names)}")
        declared = _declared_classes(schema, label_columns[0]) if labeled else []
        for batch in shard.iter_batches(_ROWS_PER_BATCH, columns=image_columns + label_columns):
            spool.extend([image and image["bytes"] for image in batch.column(image_columns[0]).to_pylist()])
            values = batch.column(label_columns[0]).to_pylist() if labeled else [None] * len(batch)
            labels.extend(_label_name(value, declared) for value in values)
    return declared


def _holds_images(kind: pa.DataType) -> bool:
    binary = (pa.binary(), pa.large_binary())
    return pa.types.is_struct(kind) and any(part.name == "bytes" and part.type in binary for part in kind)


def _declared_classes(schema: pa.Schema, column: str) -> list[str]:
    try:
        names = json.loads(schema.metadata[b"huggingface"])["info"]["features"][column]["names"]
        return [class_name(str(name)) for name in names]
    except (KeyError, TypeError):
        return []


def _label_name(value: object, declared: list[str]) -> str | None:
    if value is None or value == UNLABELED:
        return None
    if isinstance(value, str):
        return class_name(value) or None
    if not isinstance(value, int):
        raise InputError(f"labels must be whole numbers or text, not {value!r:.40}")
    if declared and not 0 <= value < len(declared):
        raise InputError(f"the label {value} is not one of its {len(declared)} classes")
    return declared[value] if declared else str(value)
