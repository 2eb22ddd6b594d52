"""The file that a command's `--out` names."""

import os
from pathlib import Path

from aatmatch_fast.errors import InputError
from aatmatch_fast.storage import write_atomically


def check_writable(path: Path) -> None:
    """Refuse a file that cannot be written, before any work goes into its content."""
    if os.path.lexists(path) and not path.is_file():
        raise InputError(f"{path} is not an ordinary file. Choose another --out.")
    folder = next(folder for folder in path.absolute().parents if folder.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise InputError(f"Cannot write to {path}: {folder} is not a folder that you may write to.")


def write_output(path: Path, content: bytes | str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path.resolve(), content)
    except OSError as error:
        raise InputError(f"Cannot write to {path}: {error.strerror}.") from None
