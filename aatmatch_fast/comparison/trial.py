"""One run of a comparison, in a folder that is named after all that decides its result."""

import hashlib
import json
import re
import traceback
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from aatmatch_fast import data, methods
from aatmatch_fast.comparison.grid import Cell
from aatmatch_fast.comparison.results import Result, Status
from aatmatch_fast.comparison.source import source_digest
from aatmatch_fast.config.config import Config
from aatmatch_fast.config.model import TIMM_PREFIX
from aatmatch_fast.errors import InputError, Interrupted
from aatmatch_fast.hardware import find_device
from aatmatch_fast.storage import DamagedFile, write_atomically
from aatmatch_fast.training import defaults
from aatmatch_fast.training.run_folder import FREE_SETTINGS, RunFolder
from aatmatch_fast.training.summary import Summary
from aatmatch_fast.training.trainer import Trainer


@dataclass(frozen=True)
class Trial:
    cell: Cell
    dataset: data.Dataset
    folder: Path

    def run(self, quiet: bool) -> None:
        """Train or resume it, unless another process is doing so. A failure is recorded, and not raised."""
        lock = FileLock(self.folder.with_name(f".{self.folder.name}.lock"), timeout=0)
        try:
            lock.acquire()
        except Timeout:
            return
        trainer = None
        try:
            self._failure_file.unlink(missing_ok=True)
            trainer = Trainer(self.cell.config, self.dataset, quiet=quiet)
            # The run keeps the name of its data, so that `evaluate` and `--resume` find it.
            trainer.config = trainer.config.replace({"data.source": self.cell.config.data.source})
            trainer.fit(self.folder)
        except Exception as error:
            if isinstance(error, Interrupted) or (isinstance(error, InputError) and trainer is None):
                raise
            write_atomically(self._failure_file, f"{type(error).__name__}: {error}\n\n{traceback.format_exc()}")
        finally:
            lock.release()

    def result(self) -> Result:
        """What its folder holds now, whichever process wrote it."""
        run, summary, failure = RunFolder(self.folder), None, None
        try:
            if run.summary_file.exists() and run.model_file.exists():
                summary = Summary.load(run.summary_file)
            else:
                failure = self._failure_file.read_text(errors="replace").partition("\n")[0]
        except DamagedFile as error:
            failure = str(error)
        except FileNotFoundError:
            pass
        status: Status = "finished" if summary else "pending" if failure is None else "failed"
        config = self.cell.config
        return Result(config.method.name, config.train.seed, self.cell.varied, self.folder, status, summary, failure)

    @property
    def _failure_file(self) -> Path:
        """Beside the folder, which must hold a run or nothing."""
        return self.folder.with_suffix(".failed")


def plan_trials(cells: list[Cell], runs: Path, dataset: data.Dataset | None) -> list[Trial]:
    """Read each distinct data set once, and name each run's folder."""
    sources = {name: source_digest(methods.find(name)) for name in {cell.config.method.name for cell in cells}}
    loaded: dict[str, tuple[data.Dataset, dict[str, str]]] = {}
    trials = []
    for cell in cells:
        config, device = cell.config, find_device(cell.config.train.device)
        key = repr((_data_request(config), device.type))
        if key not in loaded:
            read = dataset or defaults.load_data(config, device)
            if read.test is None and read.val is None:
                raise InputError("A comparison needs test or validation images, and this data has neither.")
            loaded[key] = read, data.fingerprint(read)
        read, fingerprint = loaded[key]

        settings = defaults.complete(config, read, device, own_network=False).flat()
        identity = [
            {key: value for key, value in settings.items() if key not in FREE_SETTINGS or key in cell.varied},
            fingerprint,
            data.choose_labeled(read, config.data, config.train.seed).tolist(),
            sources[config.method.name],
        ]
        digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:12]
        name = re.sub(r"[^\w-]", "_", config.method.name)[:64]
        trials.append(Trial(cell, read, runs / f"{name}-seed{config.train.seed}-{digest}"))
    return trials


def _data_request(config: Config) -> tuple[object, ...]:
    """The settings that decide which pixels are read. A timm network has an image size of its own."""
    network = config.model.name or ""
    return config.data.model_dump(exclude={"labels", "split"}), network.startswith(TIMM_PREFIX) and network
