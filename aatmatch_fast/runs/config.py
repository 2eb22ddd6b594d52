"""What the user said about a run, and the recipes that lie beneath it."""

from collections.abc import Iterator, Mapping, Sequence
from difflib import SequenceMatcher
from itertools import chain
from pathlib import Path
from typing import Any

from aatmatch_fast import methods, models
from aatmatch_fast.config import layers
from aatmatch_fast.config.layers import Layer
from aatmatch_fast.config.options import given_settings
from aatmatch_fast.config.settings import Settings
from aatmatch_fast.errors import InputError
from aatmatch_fast.runs.stored import complete, settings_of


class Config:
    """What you say about a run. The rest is decided when it starts, from the data, the network and the device.

    `Config("photos/", labels=20, settings={"method.tau": 0.9})` takes what `aatmatch train` takes:
    the data, a `recipe` or a config `file`, its flags as keywords, and any setting by its dotted key.
    """

    def __init__(
        self,
        data: str | Path | None = None,
        *,
        recipe: str | None = None,
        file: str | Path | None = None,
        settings: Mapping[str, Any] | None = None,
        **flags: Any,
    ) -> None:
        if recipe is not None and file is not None:
            raise InputError('Give a recipe or a config file, not both. A file can say extends = "RECIPE".')
        given = _anchored(given_settings({"data": data, **flags}, settings or {}), Path.cwd())
        if given.get("train.steps") is not None and given.get("train.minutes") is not None:
            raise InputError("Give the run's length in steps or in minutes, not both.")
        written = {} if file is None else _anchored(layers.read_file(Path(file)), Path(file).parent)
        self.recipe: str | None = written.pop("extends", recipe)
        self._decided: Layer = {}
        if "format" in written:  # A run's own file, where a setting that is left out was unset.
            self._decided = written = complete(written, Path(file or "")).flat()
        self._layers = [written, given]
        self.notes = [note for layer in self._layers for note in _check_tables(layer)]
        self.preview = self.over(self.beneath())
        """What was said, over the recipe that applies unless the network brings its own."""

    def __getattr__(self, name: str) -> Any:
        """A section of `preview`."""
        if name not in Settings.model_fields:
            raise AttributeError(name)
        return getattr(self.preview, name)

    def __repr__(self) -> str:
        return f"Config(recipe={self.recipe!r}, settings={self.said()})"

    def said(self) -> Layer:
        """The settings that were given or written for this method, as they are stored."""
        values = self.preview.flat()
        return {key: values[key] for key in layers.stack(chain(*self._own(self.preview.method.name)))}

    def beneath(self, unnamed_data: str = "digits") -> list[Layer]:
        """The layers of the recipe that was named, or else of the one for this data."""
        if self.recipe is not None:
            return layers.read_recipe(str(self.recipe))
        said = layers.stack(self._layers)
        source = said.get("data.source", unnamed_data)
        recipes = layers.read_recipe(source if source in layers.NAMED_SETS else "own-images")
        steps, usual = said.get("train.steps"), layers.stack(recipes).get("train.steps", 0)
        short = steps < usual if isinstance(steps, int) else said.get("train.minutes") is not None
        return layers.with_layers(recipes, layers.read_recipe("short-run")) if short else recipes

    def over(self, recipes: Sequence[Layer]) -> Settings:
        """What was said, over these layers, over the method's usual values."""
        name = str(layers.stack([*recipes, *self._layers]).get("method.name", methods.DEFAULT))
        kind = methods.find(name)
        stacked = [dict(kind.usual), *(part for recipe in recipes for part in _for_method(recipe, name))]
        for parts in self._own(name):
            needed = (
                switch for key, switch in kind.Settings.switches.items() if f"method.{key}" in layers.stack(parts)
            )
            stacked += [{f"method.{switch}": True for switch in needed}, *parts]
        settings = settings_of(layers.stack(stacked) | {"method.name": name})
        for lower, upper in kind.Settings.at_most.items():
            low, high = (getattr(settings.method, key) for key in (lower, upper))
            if low > high:
                keys = f"method.{lower}", f"method.{upper}"
                low_at, high_at = (_last_place(key, stacked) for key in keys)
                if high_at > low_at:  # The later word counts.
                    settings = settings.replace({f"method.{lower}": high})
                elif high_at == low_at >= 0 and (low, high) != tuple(self._decided.get(key) for key in keys):
                    raise InputError(f"method.{upper} = {high} is below method.{lower} = {low}, which would undo it.")
        return settings

    def _own(self, method: str) -> list[list[Layer]]:
        """The layers of what was written, and those of what was given."""
        written, given = self._layers
        dropped = self._outdated(method)
        if "method.name" in given:  # One file can serve several methods, each of which takes the keys that it has.
            dropped |= set().union(*map(methods.setting_keys, methods.METHODS)) - methods.setting_keys(method)
        written = {key: value for key, value in written.items() if key not in dropped}
        return [list(_for_method(layer, method)) for layer in (written, given)]

    def _outdated(self, method: str) -> set[str]:
        """What a run's own file had decided, and a method or an optimiser that is named now decides anew."""
        stored, given = self._decided, self._layers[1]
        if not stored:
            return set()
        other_method, staged = stored["method.name"] != method, settings_of(stored).model.fits_head
        with_muon = {layer.get("optimizer.name", stored["optimizer.name"]) == "muon" for layer in (stored, given)}
        stale = {
            "model.head": staged and other_method,
            "train.steps": staged and "method.name" in given and stored["train.steps"] == 0,
            "train.weak_pass": other_method and stored["train.weak_pass"] == "momentum",
        } | {key: len(with_muon) > 1 for key in stored if key.startswith("optimizer.")}
        return {key for key, is_stale in stale.items() if is_stale}


def _anchored(layer: Layer, folder: Path) -> Layer:
    return layer | {"model.name": models.anchored(layer["model.name"], folder)} if "model.name" in layer else layer


def _last_place(key: str, stacked: list[Layer]) -> int:
    return max((place for place, layer in enumerate(stacked) if key in layer), default=-1)


def _for_method(layer: Layer, name: str) -> Iterator[Layer]:
    """The layer as it counts for a method: its general part, and then what it says for the method's parents and it."""
    about = layer.get("method.name", name)
    general = {key: value for key, value in layer.items() if not key.startswith("for.")}
    table = {key: general.pop(key) for key in layer if key.startswith("method.") and about != name}
    table.pop("method.name", None)
    yield general
    for owner in methods.lineage(name):
        prefix = f"for.{owner}."
        said = table if owner == about else {}
        said = said | {key.removeprefix(prefix): value for key, value in layer.items() if key.startswith(prefix)}
        yield {key: value for key, value in said.items() if owner == name or methods.inherits(name, owner, key)}


def _check_tables(layer: Layer) -> Iterator[str]:
    """A `[for.NAME]` table of an unknown method is a slip of the pen, or belongs to a plugin that is not loaded."""
    for name in {key.split(".")[1] for key in layer if key.startswith("for.")}:
        if f"for.{name}" in layer:
            raise InputError(f"for.{name:.80} must be a table of settings, as in [for.mixmatch].")
        if name in methods.METHODS:
            continue
        for known in methods.METHODS:
            typed, meant = ("".join(filter(str.isalnum, text[:80].casefold())) for text in (name, known))
            if sorted(typed) == sorted(meant) or (
                meant not in typed and SequenceMatcher(None, typed, meant).ratio() > 0.9
            ):
                raise InputError(f"[for.{name:.80}] names no method. Did you mean [for.{known}]?")
        yield f"[for.{name:.80}] is not used, since no method of that name is loaded."
