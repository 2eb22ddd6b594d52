"""`aatmatch train`, from Python."""

import hashlib
import json
from collections.abc import Mapping
from itertools import chain, count
from pathlib import Path
from typing import Any

from aatmatch_fast import identity
from aatmatch_fast.config.layers import is_gone
from aatmatch_fast.config.options import given_settings
from aatmatch_fast.config.settings import Settings
from aatmatch_fast.errors import InputError
from aatmatch_fast.inference.evaluation import evaluate
from aatmatch_fast.inference.uncertainty import Paired, paired
from aatmatch_fast.report.summary import Summary
from aatmatch_fast.runs.claim import decisive
from aatmatch_fast.runs.config import Config
from aatmatch_fast.runs.folder import RunFolder
from aatmatch_fast.runs.setup import Setup
from aatmatch_fast.runs.stored import FREE_SETTINGS, with_method
from aatmatch_fast.runs.trainer import Trainer


def name_for(config: Config, *more: Any) -> str:
    """Follows from what was said and not from any default, so that the same command finds its run again."""
    return hashlib.sha256(json.dumps([config.recipe, decisive(config), *more], sort_keys=True).encode()).hexdigest()


def default_folder(config: Config) -> Path:
    digest = name_for(config, config.data.source, config.data.split)[:6]
    return Path("runs") / f"{Path(config.data.source).stem}-{config.method.name}-{digest}"


def folder_for(config: Config, setup: Setup) -> Path:
    """The default folder, or the next after those whose run is finished and had other data, such as fewer labels."""
    first = default_folder(config)

    def is_taken(folder: RunFolder) -> bool:
        return folder.finished and not is_gone(setup.source_name) and folder.request().data != setup.data_digest

    paths = chain([first], (Path(f"{first}-{number}") for number in count(2)))
    return next(path for path in paths if not is_taken(RunFolder(path)))


def train(config: Config, out: str | Path, *, quiet: bool = False) -> Summary:
    """Train into the folder `out`, or go on with the run there if it is the one that `config` asks for."""
    return Trainer(config, quiet=quiet).fit(out)


def resume(run: str | Path, settings: Mapping[str, Any] | None = None, *, quiet: bool = False) -> Summary:
    """Go on with a stored run. `settings` may change what does not decide its result, such as `train.device`."""
    return resumer(run, settings, quiet=quiet).fit(run)


def resumer(run: str | Path, settings: Mapping[str, Any] | None = None, *, quiet: bool = False) -> Trainer:
    folder, given = RunFolder(run), given_settings({}, settings or {})
    stored = _stored(folder)
    changed = with_method(stored, given.get("method.name", stored.method.name)).replace(given)
    return Trainer(changed, quiet=quiet, split=folder.split_file if folder.split_file.exists() else None)


def train_baseline(run: str | Path, settings: Mapping[str, Any] | None = None, *, quiet: bool = False) -> Summary:
    """Train a run's twin on its labeled images alone, for as many steps, into its `baseline` folder."""
    folder = RunFolder(run)
    free = {key: value for key, value in given_settings({}, settings or {}).items() if key in FREE_SETTINGS}
    stored = _stored(folder)
    if identity.AUGMENTATION in folder.request().own_parts:
        raise InputError(f'{run} has an augmentation of yours. Give that to a Trainer with method="supervised".')
    head = "ridge" if stored.model.fits_head else stored.model.head
    twin = with_method(stored, "supervised").replace(free | {"train.minutes": None, "model.head": head})
    return Trainer(twin, quiet=quiet, split=folder.split_file).fit(folder.path / "baseline")


def against_baseline(run: str | Path, source: str | Path | None = None, *, device: str = "auto") -> Paired:
    """Compare a run with its `train_baseline`, image by image. The other arguments are `evaluate`'s."""
    scores, alone = (evaluate(folder, source, device=device, quiet=True) for folder in (run, Path(run) / "baseline"))
    return paired(scores.predictions, alone.predictions, scores.labels)


def _stored(folder: RunFolder) -> Settings:
    settings = folder.stored_settings()
    if settings is None:
        raise InputError(f"There is no run in {folder.path}.")
    return settings
