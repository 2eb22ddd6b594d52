"""`aatmatch suggest`, from Python: a run's stages as far as the features, and then the images to label next."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aatmatch_fast.data import UNLABELED, Dataset, Source, describe, mark_output
from aatmatch_fast.data import label_table as table
from aatmatch_fast.data.class_folders import class_home
from aatmatch_fast.data.files import DiskFiles, printable
from aatmatch_fast.data.listing import Entry, counted, list_entries
from aatmatch_fast.data.named import NAMES
from aatmatch_fast.data.names import copy_name
from aatmatch_fast.data.placing import check_folder, place
from aatmatch_fast.data.sheet import check_sheet_path, save_sheet
from aatmatch_fast.data.walk import Walk
from aatmatch_fast.errors import InputError
from aatmatch_fast.features.choosing import MOST_PICKS, choose, rows_to_compare
from aatmatch_fast.features.embedding import Embedder
from aatmatch_fast.hardware import device_name, explained_memory_errors
from aatmatch_fast.inference.output import check_writable, write_output
from aatmatch_fast.models.classifier import Classifier
from aatmatch_fast.runs.config import Config
from aatmatch_fast.runs.setup import Setup
from aatmatch_fast.runs.sources import Reader
from aatmatch_fast.training import generators

_FIRST_ROW = 2
"""A spreadsheet's number for the first pick, below the header. The sheet and the copies show those numbers."""


@dataclass(frozen=True)
class Suggestion:
    paths: list[Path]
    """The images to label, the most useful first."""
    round: int
    sheet: Path | None
    copies: list[Path]
    class_home: Path | None
    """Where a folder for each class would give the copies their labels, if the data is read by its folders."""


def suggest(
    data: str | Path,
    count: int = 20,
    out: str | Path | None = None,
    *,
    copy_to: str | Path | None = None,
    sheet: str | Path | None = None,
    random: bool = False,
    ignore_folders: bool = False,
    say: Callable[[str], None] = lambda line: None,
    settings: Mapping[str, Any] | None = None,
    **flags: Any,
) -> Suggestion:
    """Pick the `count` images that are most worth labeling, or a `random` sample to validate on.

    `out` names the CSV to fill in, which gets a contact sheet beside it. `say` is given what the command prints.
    The rest is as for `Config`: with `train`'s network, size and device, each finds the other's features.
    """
    config = Config(data, settings=settings, **flags)
    out, copy_to, sheet = (None if path is None else Path(path) for path in (out, copy_to, sheet))
    sheet = sheet or (out and out.with_name(f"{out.stem}-sheet.png"))
    name = Path(config.data.source)
    source, root = _open(name, ignore_folders)
    _check_request(config, count, out, copy_to, sheet)
    entries = table.seen_from(out.parent if out else root, root, source.listing.entries)

    def check_table(out: Path) -> None:
        table.check_nothing_is_lost(out, entries, is_source=out.exists() and out.samefile(name))

    notes = table.unwritable_notes(entries) if out else []
    if out:
        check_table(out)
    setup = Setup(config, Reader(source))
    dataset = setup.dataset
    for line in describe(replace(dataset, notes=[*dataset.notes, *notes]), setup.labeled):
        say(line)

    # Which of the entries each of the pool's images is.
    places = np.flatnonzero([entry.split == "train" for entry in entries])[dataset.source_rows]
    listed = np.array([out is None or table.is_writable(entries[at]) for at in places.tolist()])
    open_rows = _open_rows(dataset, listed, say)
    if len(open_rows) < count:
        say(f"Only {counted(len(open_rows), 'image')} can still be picked.")
    round = max(entry.round for entry in entries) + 1
    if random:
        rows = np.random.default_rng([setup.settings.train.seed, round]).permutation(open_rows)[:count]
    else:
        rows = _choose(setup, open_rows, count, say)

    picked, split = places[rows].tolist(), "val" if random else "train"
    paths = [root / source.listing.entries[at].path for at in picked]
    if out:
        check_table(out)  # Again, since a person may have saved it while the images were embedded.
        write_output(out, table.table_text(_with_picks(entries, picked, round, split)))
    if sheet:
        captions = [f"{number}  {printable(path.name)}" for number, path in enumerate(paths, _FIRST_ROW)]
        save_sheet({f"Round {round}, by row of the table": dataset.train.images.read(rows)}, sheet, captions)
    copies = [] if copy_to is None else _copy(paths, round, copy_to, root)
    by_folders = source.listing.by_folders
    home = root / class_home(source.listing.entries, split) if by_folders else None
    return Suggestion(paths, round, sheet, copies, home)


def _check_request(config: Config, count: int, out: Path | None, copy_to: Path | None, sheet: Path | None) -> None:
    if not isinstance(count, int | np.integer) or not 1 <= count <= MOST_PICKS:
        raise InputError(f"The count is a whole number from 1 to {MOST_PICKS:,}, not {count!r}.")
    if config.data.labels is not None or config.data.split is not None:
        raise InputError("suggest uses every label that there is. Unset data.labels and data.split.")
    if out is not None:
        if out.suffix.lower() != ".csv":
            raise InputError(f"The table is a .csv file, and {out} is not.")
        check_writable(out)
        if out.exists() and not os.access(out, os.W_OK):
            raise InputError(f"{out} is protected. Choose another --out.")
    if copy_to is not None:
        check_folder(copy_to)
    if sheet is not None:
        check_sheet_path(sheet)


def _open(name: Path, ignore_folders: bool) -> tuple[Source, Path]:
    """The data, and the folder that its entries' paths start from."""
    not_files = InputError(f"suggest needs a folder of image files or a table of them, and {name} is neither.")
    if str(name) in NAMES:
        raise not_files
    if not ignore_folders:
        source = Source.open(str(name), unfinished=True)
    elif name.is_dir():
        walk = Walk()
        if not (entries := [Entry("train", path, None) for path in walk.images(name)]):
            raise walk.no_images(name)
        source = Source(replace(list_entries(name, entries), notes=walk.notes(), unfinished=True), keeps_copies=False)
    else:
        raise InputError(f"--ignore-folders is for a folder, and {name} is not one.")
    if None not in source.listing.labels.get("train", ()):
        advice = " If the folders' names are not classes, add --ignore-folders." * name.is_dir()
        raise InputError(f"Every training image in {name} has a label already.{advice}")
    if not isinstance(files := source.listing.images["train"], DiskFiles):
        raise not_files
    return source, files.root


def _open_rows(dataset: Dataset, listed: NDArray[np.bool_], say: Callable[[str], None]) -> NDArray[np.int64]:
    """One row for each image that may be picked, in the order of their hashes, which no renaming or sorting changes."""
    digests, unlabeled = dataset.train.images.digests, dataset.train.labels == UNLABELED
    if skipped := int(unlabeled[dataset.suggested].sum()):
        say(f"Not picked again: {counted(skipped, 'image')} that an earlier round picked, with no label yet.")
    rows = np.flatnonzero(unlabeled & listed & ~np.isin(digests, digests[dataset.suggested]))
    if not len(rows):
        raise InputError("Every training image has a label or has been picked already.")
    return rows[np.unique(digests[rows], return_index=True)[1]]


def _choose(setup: Setup, open_rows: NDArray[np.int64], count: int, say: Callable[[str], None]) -> NDArray[np.int64]:
    pool = setup.dataset.train
    known = np.union1d(setup.labeled, setup.dataset.suggested)
    rows = np.concatenate([known[pool.images.digests[known].argsort(kind="stable")], rows_to_compare(open_rows)])
    if len(rows) < len(known) + len(open_rows):
        say(f"Picking among a sample of {len(rows) - len(known):,} of the unlabeled images.")
    features, widths = _features(setup, rows, say)
    return rows[choose(features, widths, pool.labels[rows], count, seen=np.arange(len(known)))]


def _features(
    setup: Setup, rows: NDArray[np.int64], say: Callable[[str], None]
) -> tuple[NDArray[np.float32], tuple[int, ...]]:
    model, backbone, images = setup.settings.model, setup.backbone, setup.dataset.train.images
    if not model.fits_head or backbone.normalisation is None:
        raise InputError(
            f"suggest needs a pretrained network with a fitted head, and the {model.name} that train would use here "
            "is not one. Name one with --model, such as timm/vit_small_patch14_dinov2.lvd142m."
        )
    say(f"Embedding {len(rows):,} images with {model.name} at {model.side} pixels, on {device_name(setup.device)}.")
    with explained_memory_errors(), generators.forked(setup.device):
        probe = backbone.probe(2, images.format, model.side, pretrained=True, int8=bool(model.int8))  # For its body.
        classifier = Classifier(probe, *backbone.normalisation).float().to(setup.device)
        return Embedder(classifier, images.format).of(images, rows), probe.readout.widths


def _with_picks(entries: Sequence[Entry], picked: list[int], round: int, split: str) -> list[Entry]:
    """The picks, then the earlier rounds from the latest on, then the other labels, and then the rest."""
    first = {at: entries[at]._replace(split=split, label=None, round=round) for at in picked}
    rest = [entry for at, entry in enumerate(entries) if at not in first]
    return [*first.values(), *sorted(rest, key=lambda entry: (-entry.round, entry.label is None))]


def _copy(paths: list[Path], round: int, folder: Path, root: Path) -> list[Path]:
    """Among the data, the copies are marked. Else their folder would be a class until they are dragged out of it."""
    copies = [place(path, folder / copy_name(round, at, path.name)) for at, path in enumerate(paths, _FIRST_ROW)]
    homes = (root.resolve(), Path(os.path.commonpath([path.parent.resolve() for path in paths])))
    for copy in copies if any(map(folder.resolve().is_relative_to, homes)) else []:
        mark_output(copy)
    return copies
