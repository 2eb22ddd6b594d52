"""What the user said about a run, and the recipes that lie beneath it."""

from collections.abc import Iterator, Mapping, Sequence
from difflib import SequenceMatcher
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
        """What was said, over the recipe that applies unless the network is pretrained."""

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
        return {key: values[key] for key in layers.stack(self._own(self.preview.method.name))}

    def beneath(self, unnamed_data: str = "digits") -> list[Layer]:
        """The layers of the recipe that was named, or else of the one for this data."""
        if self.recipe is not None:
            return layers.read_recipe(str(self.recipe))
        said = layers.stack(self._layers)
        source = said.get("data.source", unnamed_data)
        recipes = layers.read_recipe(source if source in layers.NAMED_SETS else "own-images")
        short = layers.read_recipe("short-run") if said.keys() & {"train.steps", "train.minutes"} else []
        return layers.with_layers(recipes, short)

    def over(self, recipes: Sequence[Layer]) -> Settings:
        """What was said, over these layers, over the method's usual values."""
        name = str(layers.stack([*recipes, *self._layers]).get("method.name", methods.DEFAULT))
        kind = methods.find(name)
        stacked = [dict(kind.usual), *(part for recipe in recipes for part in _for_method(recipe, name))]
        own = self._own(name)
        switches = [switch for key, switch in kind.Settings.switches.items() if f"method.{key}" in layers.stack(own)]
        stacked += [{f"method.{switch}": True for switch in switches}, *own]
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

    def _own(self, method: str) -> list[Layer]:
        written, given = self._layers
        if "method.name" in given:  # One file can serve several methods, each of which takes the keys that it has.
            others = set().union(*map(methods.setting_keys, methods.METHODS)) - methods.setting_keys(method)
            dropped = others | self._stages(method)
            written = {key: value for key, value in written.items() if key not in dropped}
        return [*_for_method(written, method), *_for_method(given, method)]

    def _stages(self, method: str) -> set[str]:
        """What a run's own file says of its stages, and a method that is named now decides anew."""
        stored = self._decided
        if not stored or not settings_of(stored).model.fits_head:
            return set()
        stale = {"model.head": stored["method.name"] != method, "train.steps": stored["train.steps"] == 0}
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
