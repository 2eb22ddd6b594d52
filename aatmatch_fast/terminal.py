"""Users' text on a terminal."""

import codecs
import io
import re
import shlex
import sys


def print_any_text() -> None:
    """Take an ASCII locale for UTF-8, as Python does the C locale. Any other gets escapes for what it lacks."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            if codecs.lookup(stream.encoding).name == "ascii":
                stream.reconfigure(encoding="utf-8", errors="surrogateescape")
            elif stream.errors == "strict":
                stream.reconfigure(errors="backslashreplace")


def visible(text: str) -> str:
    """The text with its control characters spelled out, so that a file's name cannot steer a terminal."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text)


def command(*words: object) -> str:
    """One of ours, as a shell must be given it."""
    return shlex.join(["aatmatch", *map(str, words)])
