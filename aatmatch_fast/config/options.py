"""The short names of the common settings, which the command line's flags and `Config` share."""

import tomllib
from collections.abc import Iterable
from typing import Any

from aatmatch_fast.errors import InputError

_TRAIN = "steps minutes batch_size mu seed backend device precision log_every eval_every checkpoint_every"

SHORT_NAMES = {
    "data": "data.source",
    "labels": "data.labels",
    "split": "data.split",
    "image_size": "data.image_size",
    "pipeline": "augment.pipeline",
    "model": "model.name",
    "method": "method.name",
    "lr": "optimizer.lr",
    **{name: f"train.{name}" for name in _TRAIN.split()},
}


def parse_value(text: str) -> Any:
    """A value as TOML spells it. Anything else is a string, so that names need no quotes."""
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return text


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """Settings from `section.key=value` texts."""
    settings = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals:
            raise InputError(f"A setting is written section.key=value, not {assignment!r}.")
        settings[key.strip()] = parse_value(text.strip())
    return settings
