"""All the sections together."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomli_w
from pydantic import SerializeAsAny, ValidationError

from aatmatch_fast import methods
from aatmatch_fast.config import layers
from aatmatch_fast.config.augment import AugmentSettings
from aatmatch_fast.config.data import DataSettings
from aatmatch_fast.config.model import TIMM_PREFIX, ModelSettings
from aatmatch_fast.config.optimizer import OptimizerSettings
from aatmatch_fast.config.options import given_settings
from aatmatch_fast.config.section import Section
from aatmatch_fast.config.train import TrainSettings
from aatmatch_fast.errors import InputError, unknown
from aatmatch_fast.methods.base import MethodSettings
from aatmatch_fast.models.pretrained import has_batch_norm

DEFAULT_METHOD = "aatmatch"


class Config(Section):
    """The settings of a run.

    `Config("photos/", labels=20, settings={"method.tau": 0.9})` takes what `aatmatch train` takes:
    the data, a `recipe` or a config `file`, its flags as keywords, and any setting by its dotted key.
    """

    data: DataSettings
    augment: AugmentSettings
    model: ModelSettings
    method: SerializeAsAny[MethodSettings]
    optimizer: OptimizerSettings
    train: TrainSettings

    _awaiting_data: list[layers.Layer] | None = None
    """What was given, if it named neither data nor a recipe, so that the demo's settings are only standing in."""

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
        given = given_settings({"data": data, **flags}, settings or {})
        if given.get("train.steps") is not None and given.get("train.minutes") is not None:
            raise InputError("Give the run's length in steps or in minutes, not both.")

        chosen = [] if recipe is None else layers.read_recipe(recipe)
        chosen += [] if file is None else layers.read_file(Path(file))
        named_recipe = recipe is not None or len(chosen) > 1
        chosen.append(given)
        super().__init__(**_sections(_merged(chosen if named_recipe else _over_defaults(chosen))))
        if not named_recipe and "data.source" not in layers.stack(chosen):
            self._awaiting_data = chosen

    @classmethod
    def from_flat(cls, settings: Mapping[str, Any]) -> "Config":
        """Exactly these settings, by dotted key, with no recipe beneath them."""
        return cls.model_construct(**_sections(settings))

    def flat(self) -> dict[str, Any]:
        return layers.flatten(self.model_dump(mode="json"))

    def replace(self, settings: Mapping[str, Any]) -> "Config":
        """A copy with these settings changed. Another method starts from its own defaults."""
        method = settings.get("method.name", self.method.name)
        changed = self.from_flat(layers.stack([self.flat()], method) | dict(settings))
        if self._awaiting_data is not None and "data.source" not in settings:
            *file, given = self._awaiting_data
            kept = layers.stack([given | {"method.name": self.method.name}], method)
            changed._awaiting_data = [*file, kept | dict(settings)]
        return changed

    def for_python_data(self) -> "Config":
        """A copy whose data is passed from Python. If it named no data, it gets the defaults for one's own."""
        source = {"data.source": layers.IN_MEMORY}
        if self._awaiting_data is None:
            return self.replace(source)
        return self.from_flat(_merged(_over_defaults([source, *self._awaiting_data])))

    def to_toml(self) -> str:
        return tomli_w.dumps({"format": layers.FORMAT, **self.model_dump(mode="json", exclude_none=True)})


def _merged(chosen: list[layers.Layer]) -> layers.Layer:
    """The layers as one, over the method's usual values."""
    method = str(layers.stack(chosen).get("method.name", DEFAULT_METHOD))
    usual = {"method.name": method, **methods.find(method).usual}
    *beneath, given = chosen
    if "method.name" in given:
        beneath = [_without_others_settings(layer, method) for layer in beneath]
    return layers.stack([usual, *beneath, given], method)


def _over_defaults(chosen: list[layers.Layer]) -> list[layers.Layer]:
    return _default_layers(layers.stack(chosen)) + chosen


def _default_layers(given: layers.Layer) -> list[layers.Layer]:
    """What lies beneath a run that names no recipe."""
    source, model = given.get("data.source", "digits"), str(given.get("model.name"))
    named = layers.read_recipe(source) if source in layers.NAMED_SETS else []
    if not (model.startswith(TIMM_PREFIX) and given.get("model.pretrained", True)):
        return named or layers.read_recipe("own-images")
    fine_tuning = "fine-tune" if has_batch_norm(model.removeprefix(TIMM_PREFIX)) else "fine-tune-gently"
    about_the_data = {key: value for key, value in layers.stack(named).items() if key.startswith(("data.", "augment."))}
    return [*layers.read_recipe(fine_tuning), about_the_data]


def _without_others_settings(layer: layers.Layer, method: str) -> layers.Layer:
    """One file can serve several methods, each of which takes the `[method]` keys that it has."""
    keys = {name: {f"method.{key}" for key in kind.Settings.model_fields} for name, kind in methods.METHODS.items()}
    others = set().union(*keys.values()) - keys[method]
    return {key: value for key, value in layer.items() if key not in others}


def _sections(settings: Mapping[str, Any]) -> dict[str, Any]:
    method = str(settings.get("method.name", DEFAULT_METHOD))
    kinds: dict[str, Any] = {name: field.annotation for name, field in Config.model_fields.items()}
    kinds["method"] = methods.find(method).Settings
    known = [f"{name}.{key}" for name, kind in kinds.items() for key in kind.model_fields]
    tables: dict[str, dict[str, Any]] = {name: {} for name in kinds} | {"method": {"name": method}}
    for key, value in settings.items():
        if key not in known:
            raise unknown(f"setting of {method}" if key.startswith("method.") else "setting", key, known)
        name, _, field = key.partition(".")
        tables[name][field] = value
    return {name: _validated(name, kinds[name], table) for name, table in tables.items()}


def _validated(name: str, kind: type[Section], table: dict[str, Any]) -> Section:
    try:
        return kind(**table)
    except ValidationError as error:
        fault = error.errors()[0]
        where = f"{name}.{fault['loc'][0]} = {fault['input']!r:.80}" if fault["loc"] else f"[{name}]"
        raise InputError(f"{where}: {fault['msg']}.") from None
