"""`aatmatch train`, from Python."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from aatmatch_fast.config.config import Config
from aatmatch_fast.config.options import given_settings
from aatmatch_fast.errors import InputError
from aatmatch_fast.training.run_folder import FREE_SETTINGS, RunFolder
from aatmatch_fast.training.summary import Summary
from aatmatch_fast.training.trainer import Trainer


def default_folder(config: Config) -> Path:
    """A name that follows from the settings, so that the same command finds its run again."""
    decisive = {key: value for key, value in config.flat().items() if key not in FREE_SETTINGS}
    digest = hashlib.sha256(repr((config.data, decisive)).encode()).hexdigest()[:6]
    return Path("runs") / f"{Path(config.data.source).stem}-{config.method.name}-{digest}"


def train(config: Config, out: str | Path, *, quiet: bool = False) -> Summary:
    """Train into the folder `out`, or go on with the run there if it has these settings and this data."""
    stored = RunFolder(out).stored_config()
    if stored is not None and config.train.precision == "auto":  # A requeued job may land on other hardware.
        config = config.replace({"train.precision": stored.train.precision})
    return Trainer(config, quiet=quiet).fit(out)


def resume(run: str | Path, settings: Mapping[str, Any] | None = None, *, quiet: bool = False) -> Summary:
    """Go on with a stored run. `settings` may change what does not decide its result, such as `train.device`."""
    folder = RunFolder(run)
    split = folder.split_file if folder.split_file.exists() else None
    return Trainer(_stored(folder).replace(given_settings({}, settings or {})), quiet=quiet, split=split).fit(run)


def train_baseline(run: str | Path, settings: Mapping[str, Any] | None = None, *, quiet: bool = False) -> Summary:
    """Train a run's twin on its labeled images alone, for as many steps, into its `baseline` folder."""
    folder = RunFolder(run)
    free = {key: value for key, value in given_settings({}, settings or {}).items() if key in FREE_SETTINGS}
    config = _stored(folder).replace(free | {"method.name": "supervised", "train.minutes": None})
    return Trainer(config, quiet=quiet, split=folder.split_file).fit(folder.path / "baseline")


def _stored(folder: RunFolder) -> Config:
    config = folder.stored_config()
    if config is None:
        raise InputError(f"There is no run in {folder.path}.")
    return config
