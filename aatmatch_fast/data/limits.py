"""The largest inputs that are accepted."""

from pathlib import Path

from aatmatch_fast.errors import InputError

MAX_PIXELS = 128_000_000
MAX_CLASSES = 10_000
MAX_IMAGE_BYTES = 1 << 30
MAX_LIST_BYTES = 256 << 20
"""For a labels CSV or a split file."""
MAX_ROWS = 5_000_000
"""In one CSV, npz or Parquet file."""
MAX_ARRAY_BYTES = 32 << 30
"""For one array of an npz file, unpacked."""


def check_file(path: Path, limit: int) -> None:
    """Refuse anything but an ordinary file of at most `limit` bytes: a pipe or a device may never end."""
    if not path.is_file():
        raise InputError(f"{path} is not a file" if path.exists() else f"{path} does not exist")
    if path.stat().st_size > limit:
        raise InputError(f"{path} is larger than the limit of {limit >> 20:,} MiB")


def check_pixels(height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        raise InputError(f"{width:,} × {height:,} is more than the limit of {MAX_PIXELS:,} pixels per image")
