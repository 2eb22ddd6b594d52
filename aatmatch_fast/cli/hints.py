"""The last line of a command, which says what to do next."""

import sys
from collections.abc import Mapping

from aatmatch_fast.terminal import visible


def as_flags(values: Mapping[str, object]) -> list[object]:
    """Those that are set, by their names in Python. A list repeats its flag."""
    words: list[object] = []
    for name, given in values.items():
        for value in given if isinstance(given, list) else [given] * (given is not None):
            words += [f"--{name.replace('_', '-')}", value]
    return words


def next_step(advice: str) -> None:
    """It goes to stderr, so that what a program reads from stdout stays as it is."""
    sys.stdout.flush()
    print(visible(f"Next: {advice}"), file=sys.stderr)
