"""The `[method]` section."""

from collections.abc import Mapping
from typing import ClassVar

from aatmatch_fast.config.section import Section


class MethodSettings(Section):
    """Each method extends this with its own settings."""

    at_most: ClassVar[Mapping[str, str]] = {}
    """Settings that would undo another if they were above it, each with that other's name."""
    switches: ClassVar[Mapping[str, str]] = {}
    """Settings that do nothing unless another is true, each with its name. Saying one beats an earlier false."""

    name: str = "aatmatch"
    """The training method."""
