"""What to do about a run that cannot go on as it was asked to. Each command here works as it is printed."""

import itertools
from pathlib import Path

from aatmatch_fast.config.layers import IN_MEMORY, is_gone
from aatmatch_fast.errors import InputError
from aatmatch_fast.models.backbone import CUSTOM
from aatmatch_fast.runs.folder import RunFolder
from aatmatch_fast.terminal import command


def check_source(source: str, folder: RunFolder) -> None:
    if is_gone(source):
        raise InputError(f"{source} does not exist. {_name_the_data(folder)}")


def for_other_settings(folder: RunFolder) -> str:
    stored = folder.stored_settings()
    assert stored is not None
    if stored.data.source == IN_MEMORY or stored.model.name == CUSTOM:
        return "Choose another --out, or go on with that run from Python, with what it was given then."
    if is_gone(stored.data.source):
        return f"Choose another --out. That run's data was in {stored.data.source}. {_name_the_data(folder)}"
    return f"Choose another --out, or go on with that run: {command('train', '--resume', folder.path)}"


def for_other_data(source: str, folder: RunFolder) -> str:
    stored = folder.stored_settings()
    assert stored is not None
    if source == IN_MEMORY or stored.model.name == CUSTOM:
        return "It can go on only with the data that it began with. Choose another folder for this data."
    if source != stored.data.source and not is_gone(stored.data.source):
        return for_other_settings(folder)
    names = (Path(f"{folder.path.resolve()}-{number}") for number in itertools.count(2))
    # A list of labeled images belongs to the data as it was.
    settings: list[str | Path] = [] if stored.data.split else ["--config", folder.config_file]
    again = command("train", source, *settings, "--out", next(name for name in names if not name.exists()))
    return f"It can go on only with the data as it was. To train on this data, use another --out: {again}"


def _name_the_data(folder: RunFolder) -> str:
    return f"If the data has moved, put its new place for DATA in: {command('train', 'DATA', '--resume', folder.path)}"
