"""Progress bars, which only a terminal sees."""

import sys
from collections.abc import Iterable

from rich.console import Console
from rich.progress import track


def with_progress[T](items: Iterable[T], total: int, description: str) -> Iterable[T]:
    if not sys.stderr.isatty():
        return items
    return track(items, description, total, console=Console(stderr=True), transient=True)
