"""Whether the run in a folder is the one that was asked for."""

from collections.abc import Iterable, Mapping
from typing import Any

from aatmatch_fast import identity
from aatmatch_fast.config import layers
from aatmatch_fast.config.settings import Settings
from aatmatch_fast.data.changes import changes as data_changes
from aatmatch_fast.errors import InputError
from aatmatch_fast.models.backbone import CUSTOM
from aatmatch_fast.runs import advice
from aatmatch_fast.runs.config import Config
from aatmatch_fast.runs.folder import Request, RunFolder
from aatmatch_fast.runs.setup import Setup
from aatmatch_fast.runs.stored import FREE_SETTINGS

_TELLING = {"method.name", "data.labels", "train.seed", "train.minutes", "train.backend", "augment.pipeline"}
"""Compared even if they are not said, with a run that has no record of what was."""


def decisive(config: Config) -> dict[str, Any]:
    """What was said that decides the result."""
    return {key: value for key, value in sorted(config.said().items()) if key not in FREE_SETTINGS}


def request_of(setup: Setup, folder: RunFolder) -> Request:
    """The record to store. A run that goes on keeps the one that it began with, but for code that was mended."""
    if isinstance(setup.config, Config):
        config = setup.config
        return Request(
            recipe=config.recipe, settings=decisive(config), data=setup.data_digest, own_parts=setup.own_parts
        )
    earlier = folder.request()
    return earlier.model_copy(update={"own_parts": earlier.own_parts | setup.own_parts})


def settings_to_go_on(setup: Setup, stored: Settings, folder: RunFolder) -> dict[str, Any]:
    """The stored settings, with the free ones as they are said now. Refuses a request for another run.

    Only what the user says is compared, so a default that has changed since does not matter.
    """
    config, was, request = setup.config, stored.flat(), folder.request()
    now = (config if isinstance(config, Settings) else config.preview).flat() | {"data.source": setup.source_name}
    free = {key: now[key] for key in FREE_SETTINGS}
    keys: Iterable[str] = now
    if isinstance(config, Config) and request.settings is None:
        named = layers.stack(config.beneath()) if config.recipe is not None else {}
        keys = {*decisive(config), *named, *_TELLING}
        keys = [key for key in keys if key in _TELLING or now.get(key) is not None]
    elif isinstance(config, Config) and request.settings is not None:
        then, said = request.settings, decisive(config)
        differing = [key for key in then | said if then.get(key, ...) != said.get(key, ...)]
        if keys := differing if request.recipe == config.recipe else now:
            now = setup.settings.flat()
            if (now["train.steps"] == 0) != (was["train.steps"] == 0):
                keys = [*keys, "train.steps"]
            elif now["train.steps"] is None:
                now["train.steps"] = was["train.steps"]
    if setup.own is not None:
        keys, now = [*keys, "model.name"], now | {"model.name": setup.own.name}
    elif was["model.name"] == CUSTOM:
        keys = [*keys, "model.name"]
    keys = ["method.name"] if was["method.name"] != now["method.name"] else sorted(set(keys) - FREE_SETTINGS)
    _refuse(folder, [_change(key, was, now) for key in keys if was.get(key) != now.get(key)])
    return was | free


def check_inputs(setup: Setup, folder: RunFolder) -> None:
    """Refuse other data, or a changed module or method of the user's own."""
    request, finished = folder.request(), folder.finished
    then, now = request.own_parts, setup.own_parts
    if (identity.AUGMENTATION in then) != bool(setup.augment):
        if setup.split is None or setup.augment or not finished:
            change = f"it has {'no' if setup.augment else 'an'} augmentation of yours"
            _refuse(folder, [change], "Give Trainer the same `augment`, or choose another folder.")
        now = {}  # Only its result is asked for, by its folder.
    # Code may be mended between a crash and its resume. Once there is a result, it is that code's.
    names = [name for name in now if then.get(name, now[name]) != now[name] and (finished or name != identity.CODE)]
    _refuse(folder, [f"the {name} changed" for name in names], "Put that back as it was, or choose another --out.")
    stored = folder.stored_settings()
    if finished and setup.split is not None and stored is not None and stored.data.source == setup.source_name:
        return  # A run that is asked for by its folder has its result, wherever its data has gone.
    advice.check_source(setup.source_name, folder)
    if not (finished and request.data == setup.data_digest) and (digests := folder.fingerprint()) is not None:
        _refuse(
            folder,
            data_changes(setup.dataset, digests, folder.images_file),
            advice.for_other_data(setup.source_name, folder),
        )
        aspects = sorted(digests.keys() | setup.fingerprint.keys())
        _refuse(folder, [f"the {name} changed" for name in aspects if digests.get(name) != setup.fingerprint.get(name)])


def _change(key: str, was: Mapping[str, Any], now: Mapping[str, Any]) -> str:
    before, after = ("unset" if values.get(key) is None else values[key] for values in (was, now))
    return f"{key} was {before} and is now {after}"


def _refuse(folder: RunFolder, changes: list[str], remedy: str | None = None) -> None:
    if changes:
        more = f"; and {len(changes) - 4} more" * (len(changes) > 4)
        raise InputError(
            f"{folder.path} holds a different run: {'; '.join(changes[:4])}{more}. "
            + (remedy or advice.for_other_settings(folder))
        )
