"""The folder that holds a run, and the check that it is this run."""

import errno
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from aatmatch_fast.config import layers
from aatmatch_fast.config.config import Config
from aatmatch_fast.errors import InputError, TrainingError
from aatmatch_fast.inference.model_file import MODEL_FILE
from aatmatch_fast.storage import PARTIAL, check_version, read_json, write_atomically, write_json

FORMAT = 1
_LOCK = ".lock"

FREE_SETTINGS = frozenset(
    {
        "data.source",
        "data.split",
        "augment.storage",
        "augment.scratch_folder",
        "train.device",
        "train.graph",
        "train.log_every",
        "train.eval_every",
        "train.checkpoint_every",
        "train.checkpoint_minutes",
        "train.tensorboard",
    }
)
"""Settings that may change on a resume. The data is compared by its content, so it may move."""


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.config_file = self.path / "config.toml"
        self.split_file = self.path / "split.json"
        self.fingerprint_file = self.path / "data.json"
        self.metrics_file = self.path / "metrics.jsonl"
        self.model_file = self.path / MODEL_FILE
        self.summary_file = self.path / "summary.json"
        self.checkpoints = self.path / "checkpoints"

    def stored_config(self) -> Config | None:
        """None if the folder is new or empty. A folder that holds anything but a run is refused."""
        if not self.path.exists():
            return None
        if not self.path.is_dir():
            raise InputError(f"{self.path} is a file. Choose a folder for the run.")
        if not self.config_file.exists():
            if all(entry.name == _LOCK or entry.suffix == PARTIAL for entry in self.path.iterdir()):
                return None
        elif "format" in (settings := layers.read_toml(self.config_file)):
            check_version(settings.pop("format"), layers.FORMAT, self.config_file)
            try:
                return Config.from_flat(layers.anchor_paths(settings, self.path))
            except InputError as error:
                raise InputError(f"{self.config_file}: {error}") from None
        raise InputError(f"{self.path} holds files that are not a run. Choose a new or empty folder.")

    def check_same(self, config: Config, fingerprint: Mapping[str, str]) -> None:
        """Refuse to go on with a run that had other settings or other data."""
        stored = self.stored_config()
        if stored is None:
            return
        was, now = stored.flat(), config.flat()
        keys = ["method.name"] if stored.method.name != config.method.name else now.keys() - FREE_SETTINGS
        changes = [f"{key} was {was[key]} and is now {now[key]}" for key in sorted(keys) if was[key] != now[key]]
        if not changes and self.fingerprint_file.exists():
            digests = read_json(self.fingerprint_file, FORMAT)
            aspects = sorted(digests.keys() | fingerprint.keys())
            changes = [f"the {name} changed" for name in aspects if digests.get(name) != fingerprint.get(name)]
        if changes:
            more = f"; and {len(changes) - 4} more" * (len(changes) > 4)
            raise InputError(
                f"{self.path} holds a different run: {'; '.join(changes[:4])}{more}. "
                "Choose another --out, or go on with that run with --resume alone."
            )

    def describe(self, config: Config, fingerprint: Mapping[str, str], split: str) -> None:
        """Write what the run is. The config goes first, since it is what marks the folder as a run's."""
        write_atomically(self.config_file, config.to_toml())
        write_json(self.fingerprint_file, fingerprint, FORMAT)
        write_atomically(self.split_file, split)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Be the folder's only writer. The system drops the lock when the process ends, however it ends."""
        self.stored_config()
        lock = FileLock(self.path / _LOCK, timeout=0)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout:
            raise InputError(f"Another process is writing to {self.path}.") from None
        except OSError as error:
            raise InputError(f"Cannot write to {self.path}: {error.strerror}.") from None
        try:
            yield
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise
            raise TrainingError(
                f"Cannot write to {self.path}: {error.strerror}. The last checkpoint is intact. "
                "Free some space and run this again."
            ) from None
        finally:
            lock.release()

    def metrics(self) -> list[dict[str, Any]]:
        """The logged steps. A kill can tear the last line, which is left out."""
        records = []
        for line in self.metrics_file.read_bytes().splitlines() if self.metrics_file.exists() else []:
            try:
                record = json.loads(line)
            except (ValueError, RecursionError):
                continue
            if isinstance(record, dict) and isinstance(record.get("step"), int):
                records.append(record)
        return records
