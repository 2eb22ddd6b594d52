"""Users' text on a terminal."""

import re


def visible(text: str) -> str:
    """The text with its control characters spelled out, so that a file's name cannot steer a terminal."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text)
