"""Files that are whole or absent, carry a format version, and hold no code."""

import json
import os
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from aatmatch_fast.errors import InputError

if TYPE_CHECKING:
    from pydantic import BaseModel
    from torch import Tensor

PARTIAL = ".partial"
_HEADER = "aatmatch"


class DamagedFile(InputError):
    """A stored file that is not as it was written."""


def check_version(found: object, newest: int, path: Path) -> None:
    if type(found) is not int or not 1 <= found <= newest:
        raise InputError(f"{path} has format {found!r:.20}, and this release reads up to format {newest}.")


def write_atomically(path: Path, content: bytes | str, *, shared_folder: bool = False) -> None:
    with replacing(path, shared_folder=shared_folder) as file:
        file.write(content.encode(errors="surrogateescape") if isinstance(content, str) else content)


@contextmanager
def replacing(path: Path, *, shared_folder: bool = False) -> Iterator[IO[bytes]]:
    """Replace the file in one move, once the new content is on the disk.

    In a folder that holds the user's files too, the partial file gets a name that none of them has.
    """
    partial = path.with_name((f".{os.urandom(8).hex()}" if shared_folder else path.name) + PARTIAL)
    try:
        partial.unlink(missing_ok=True)
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    if os.name == "posix":  # Windows cannot open a folder.
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def write_json(path: Path, facts: Mapping[str, Any], version: int) -> None:
    write_atomically(path, json.dumps({"format": version, **facts}, indent=2) + "\n")


def read_json(path: Path, version: int) -> dict[str, Any]:
    try:
        facts = json.loads(path.read_bytes())
        found = facts["format"]
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise DamagedFile(f"Cannot read {path}: {error}") from None
    check_version(found, version, path)
    del facts["format"]
    return facts


def read_record[Record: "BaseModel"](path: Path, kind: type[Record], version: int) -> Record:
    from pydantic import ValidationError

    try:
        return kind.model_validate(read_json(path, version))
    except ValidationError as error:
        fault = error.errors()[0]
        raise DamagedFile(f"{path} is damaged: {next(iter(fault['loc']), 'its content')}: {fault['msg']}") from None


def write_tensors(path: Path, tensors: Mapping[str, "Tensor"], facts: Mapping[str, Any], version: int) -> None:
    """A safetensors file whose metadata holds the facts, and a checksum of them and of the tensors."""
    import torch
    from safetensors.torch import save

    copies = {
        name: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format).contiguous()
        for name, tensor in tensors.items()
    }
    header = {"format": version, **facts}
    write_atomically(path, save(copies, {_HEADER: json.dumps(header | {"crc32": _checksum(copies, header)})}))


def read_tensors(path: Path, version: int) -> tuple[dict[str, "Tensor"], dict[str, Any]]:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "pt") as file:
            header = json.loads(file.metadata()[_HEADER])
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        intact = header.pop("crc32") == _checksum(tensors, header)
    except (OSError, SafetensorError, ValueError, KeyError, TypeError, AttributeError, RuntimeError) as error:
        raise DamagedFile(f"{path} is damaged: {error}") from None
    if not intact:
        raise DamagedFile(f"{path} is damaged: its checksum does not match")
    check_version(header.pop("format", None), version, path)
    return tensors, header


def _checksum(tensors: Mapping[str, "Tensor"], header: Mapping[str, Any]) -> int:
    import torch

    checksum = zlib.crc32(json.dumps(header).encode())
    for name, tensor in sorted(tensors.items()):
        checksum = zlib.crc32(f"{name} {tensor.dtype} {list(tensor.shape)}".encode(), checksum)
        checksum = zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data, checksum)
    return checksum
