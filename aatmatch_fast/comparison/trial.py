"""One run of a comparison, in a folder that is named after what was said and given for it."""

import re
import traceback
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from aatmatch_fast import identity, methods
from aatmatch_fast.augment.own import Augmentations
from aatmatch_fast.comparison.grid import Cell
from aatmatch_fast.comparison.results import Result, Status
from aatmatch_fast.comparison.source import source_digest
from aatmatch_fast.errors import InputError, Interrupted
from aatmatch_fast.models.backbone import Backbone
from aatmatch_fast.report.summary import Summary
from aatmatch_fast.runs.commands import name_for
from aatmatch_fast.runs.folder import RunFolder
from aatmatch_fast.runs.setup import Setup
from aatmatch_fast.runs.sources import Reader
from aatmatch_fast.runs.stored import FREE_SETTINGS
from aatmatch_fast.runs.trainer import Trainer
from aatmatch_fast.storage import DamagedFile, write_atomically


@dataclass(frozen=True)
class Trial:
    cell: Cell
    reader: Reader
    own: Backbone | None
    augment: Augmentations | None
    folder: Path

    def run(self, quiet: bool) -> None:
        """Train or resume it, unless another process is doing so. A failure is recorded, and not raised."""
        lock = FileLock(self.folder.with_name(f".{self.folder.name}.lock"), timeout=0)
        try:
            lock.acquire()
        except Timeout:
            return
        try:
            self._failure_file.unlink(missing_ok=True)
            Trainer(self.cell.config, self.reader, self.own, augment=self.augment, quiet=quiet).fit(self.folder)
        except Exception as error:
            if isinstance(error, Interrupted) or (isinstance(error, InputError) and not self.folder.exists()):
                raise
            write_atomically(self._failure_file, f"{type(error).__name__}: {error}\n\n{traceback.format_exc()}")
        finally:
            lock.release()

    def result(self) -> Result:
        """What its folder holds now, whichever process wrote it."""
        run, summary, failure = RunFolder(self.folder), None, None
        try:
            if run.finished:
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


def plan_trials(
    cells: list[Cell], runs: Path, reader: Reader, own: Backbone | None, augment: Augmentations | None
) -> list[Trial]:
    """Name each run's folder, and check the data of those that have yet to begin."""
    sources = {name: source_digest(methods.find(name)) for name in {cell.config.method.name for cell in cells}}
    trials = []
    for cell in cells:
        config, setup = cell.config, Setup(cell.config, reader, own, augment=augment)
        if not setup.source.has_held_out:
            raise InputError("A comparison needs test or validation images, and this data has neither.")
        free = {key: value for key, value in config.said().items() if key in cell.varied.keys() & FREE_SETTINGS}
        parts = {name: part for name, part in setup.own_parts.items() if own or augment or name != identity.CODE}
        digest = name_for(config, free, setup.data_digest, parts, sources[config.method.name])
        name = re.sub(r"[^\w-]", "_", config.method.name)[:64]
        trials.append(Trial(cell, reader, own, augment, runs / f"{name}-seed{config.train.seed}-{digest[:12]}"))
        if not trials[-1].folder.exists():
            setup.labeled  # noqa: B018
    return trials
