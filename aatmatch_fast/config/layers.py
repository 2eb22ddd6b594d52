"""Where settings come from: a flag beats the file or recipe, and that beats the defaults."""

import os
import tomllib
from collections.abc import Mapping
from importlib import resources
from pathlib import Path
from typing import Any

from aatmatch_fast.errors import InputError, unknown
from aatmatch_fast.storage import check_version

Layer = dict[str, Any]
"""Settings by dotted key, such as `train.steps`."""

FORMAT = 1
LARGEST_FILE = 1 << 16
MOST_DOTS = 500  # In a line. The parser's time and memory grow as the square of a dotted key's length.
NAMED_SETS = ("digits", "cifar10", "cifar100", "svhn")
IN_MEMORY = "<python>"
"""What a run's config has for its source when the data was passed from Python."""
RECIPES = resources.files("aatmatch_fast") / "recipes"

# Setting one of a pair drops the other from the layers beneath.
_RIVALS = ({"train.steps", "train.minutes"}, {"data.labels", "data.split"})


def flatten(tables: Mapping[str, Any], prefix: str = "") -> Layer:
    layer: Layer = {}
    for key, value in tables.items():
        layer |= flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {prefix + key: value}
    return layer


def recipe_names() -> list[str]:
    return sorted(file.name.removesuffix(".toml") for file in RECIPES.iterdir() if file.name.endswith(".toml"))


def read_recipe(name: str) -> list[Layer]:
    """The recipe's layer, after those of the recipes that it extends."""
    if name not in recipe_names():
        raise unknown("recipe", name, recipe_names())
    return _with_parents(flatten(tomllib.loads((RECIPES / f"{name}.toml").read_text(encoding="utf-8"))))


def read_toml(path: Path) -> Layer:
    try:
        with path.open("rb") as file:
            content = file.read(LARGEST_FILE + 1)
        if len(content) > LARGEST_FILE:
            raise InputError(f"a config file may hold at most {LARGEST_FILE >> 10} KiB")
        if any(line.count(b".") > MOST_DOTS for line in content.split(b"\n")):
            raise InputError(f"a line may hold at most {MOST_DOTS} dots")
        return flatten(tomllib.loads(content.decode("utf-8-sig")))
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"Cannot read the settings in {path}: {error}") from None


def read_file(path: Path) -> list[Layer]:
    """A config file's layers. The paths in it are relative to the file."""
    layer = read_toml(path)
    check_version(layer.pop("format", FORMAT), FORMAT, path)
    return _with_parents(anchor_paths(layer, path.parent))


def anchor_paths(layer: Layer, folder: Path) -> Layer:
    """The layer with its paths made absolute, so that a run resumes from any working directory."""
    paths = {key: layer.get(key) for key in ("data.source", "data.split")}
    return layer | {
        key: str((folder / os.path.expanduser(value)).absolute())  # noqa: PTH111  Path's raises on an unknown user.
        for key, value in paths.items()
        if isinstance(value, str | Path) and value not in (*NAMED_SETS, IN_MEMORY)
    }


def stack(layers: list[Layer], method: str | None = None) -> Layer:
    """Merge layers, the last one winning. A layer's `[for.METHOD]` table counts for that method only."""
    merged: Layer = {}
    prefix = f"for.{method}."
    for layer in layers:
        own = {key: value for key, value in layer.items() if not key.startswith("for.")}
        if method is not None and own.get("method.name", method) != method:
            own = {key: value for key, value in own.items() if not key.startswith("method.")}
        own |= {key.removeprefix(prefix): value for key, value in layer.items() if key.startswith(prefix)}
        for rivals in _RIVALS:
            if rivals & own.keys():
                merged = {key: value for key, value in merged.items() if key not in rivals}
        merged |= own
    return merged


def _with_parents(layer: Layer) -> list[Layer]:
    parent = layer.pop("extends", None)
    return [layer] if parent is None else [*read_recipe(str(parent)), layer]
