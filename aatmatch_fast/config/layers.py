"""Settings as they are written, in recipes and config files, and how one layer of them beats another."""

import os
import sys
import tomllib
from collections.abc import Iterable, Mapping
from importlib import resources
from pathlib import Path
from typing import Any

from aatmatch_fast.errors import InputError, unknown

Layer = dict[str, Any]
"""Settings by dotted key, such as `train.steps`."""

FORMAT = 2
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
    layer = flatten(tomllib.loads((RECIPES / f"{name}.toml").read_text(encoding="utf-8")))
    return [*read_recipe(layer.pop("extends")), layer] if "extends" in layer else [layer]


def with_layers(recipes: list[Layer], more: list[Layer]) -> list[Layer]:
    """With those of `more` on top that are not among them yet."""
    return [*recipes, *(layer for layer in more if layer not in recipes)]


def read_file(path: Path) -> Layer:
    """A config file. The paths in it are relative to the file."""
    try:
        with path.open("rb") as file:
            content = file.read(LARGEST_FILE + 1)
        if len(content) > LARGEST_FILE:
            raise InputError(f"a config file may hold at most {LARGEST_FILE >> 10} KiB")
        if any(line.count(b".") > MOST_DOTS for line in content.split(b"\n")):
            raise InputError(f"a line may hold at most {MOST_DOTS} dots")
        return anchor_paths(flatten(tomllib.loads(content.decode("utf-8-sig", "surrogateescape"))), path.parent)
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"Cannot read the settings in {path}: {error}") from None


def is_gone(source: str) -> bool:
    """Whether a data source is a path with nothing there."""
    return source not in (*NAMED_SETS, IN_MEMORY) and not Path(source).exists()


def anchor(path: str | Path, folder: Path) -> str:
    if sys.getfilesystemencoding() == "ascii":  # Python then spells a file's name byte by byte.
        path = os.fsdecode(str(path).encode(errors="surrogateescape"))
    return str((folder / os.path.expanduser(path)).absolute())  # noqa: PTH111  Path's raises on an unknown user.


def anchor_paths(layer: Layer, folder: Path) -> Layer:
    """The layer with its paths made absolute, so that a run resumes from any working directory."""
    paths = {key: layer.get(key) for key in ("data.source", "data.split", "model.weights")}
    return layer | {
        key: anchor(value, folder)
        for key, value in paths.items()
        if isinstance(value, str | Path) and value not in (*NAMED_SETS, IN_MEMORY)
    }


def stack(layers: Iterable[Layer]) -> Layer:
    """Merge layers, the last one winning."""
    merged: Layer = {}
    for layer in layers:
        for rivals in _RIVALS:
            if rivals & layer.keys():
                merged = {key: value for key, value in merged.items() if key not in rivals}
        merged |= layer
    return merged
