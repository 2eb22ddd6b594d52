"""`aatmatch compare`, from Python."""

import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from filelock import FileLock
from torch import nn

from aatmatch_fast.augment.own import Augmentations
from aatmatch_fast.comparison.grid import grid
from aatmatch_fast.comparison.plot import plot
from aatmatch_fast.comparison.results import Comparison, spelled
from aatmatch_fast.comparison.trial import Trial, plan_trials
from aatmatch_fast.config.layers import IN_MEMORY
from aatmatch_fast.config.options import given_settings
from aatmatch_fast.data.image_set import Dataset
from aatmatch_fast.data.outputs import COMPARISON_FILES, mark_output
from aatmatch_fast.errors import InputError
from aatmatch_fast.inference.output import Output
from aatmatch_fast.models.backbone import Backbone, as_backbone
from aatmatch_fast.runs.config import Config
from aatmatch_fast.runs.sources import Reader
from aatmatch_fast.terminal import visible


def compare(
    data: str | Path | Dataset | None = None,
    *,
    out: str | Path,
    methods: Sequence[str] | None = None,
    model: str | Path | nn.Module | Backbone | None = None,
    augment: Augmentations | None = None,
    seeds: int = 3,
    vary: Mapping[str, Sequence[Any]] | None = None,
    shard: tuple[int, int] = (0, 1),
    recipe: str | None = None,
    file: str | Path | None = None,
    settings: Mapping[str, Any] | None = None,
    quiet: bool = False,
    **flags: Any,
) -> Comparison:
    """Train each method with each combination of the values in `vary`, on `seeds` seeds from `seed` up.

    `methods` defaults to the settings' own method beside `supervised`. `shard=(i, n)` trains every n-th run,
    from the i-th. `model` may be a module or a `Backbone`, of which each run trains a copy. `augment` is `Trainer`'s,
    and the other keywords are `Config`'s. The result, like the table and plot written to `out`, covers every run,
    whichever process trained it. A run that fails is reported as failed, and does not raise.
    """
    index, shards = shard
    if not (shards >= 1 and 0 <= index <= shards):
        raise InputError(f"There is no shard {index} of {shards}.")
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise InputError("A comparison does not run under torchrun. Give each GPU a --shard of it.")
    dataset = None if isinstance(data, str | os.PathLike) else data
    own = as_backbone(model, in_place=False) if isinstance(model, nn.Module | Backbone) else None
    given = given_settings(
        {"data": data if dataset is None else IN_MEMORY, "model": None if own else model, **flags}, settings or {}
    )
    if methods is None:
        methods = list(dict.fromkeys(["supervised", Config(recipe=recipe, file=file, settings=given).method.name]))
    elif "method.name" in given:
        raise InputError("Give --methods or --method, not both.")

    out = Path(out)
    begun = any(out.glob("runs/*-seed*"))
    files = [Output(out / name, lambda _: begun, out / "runs" / f".{name}.written") for name in COMPARISON_FILES]
    trials = plan_trials(
        grid(methods, seeds, vary or {}, given, recipe, file), out / "runs", Reader(dataset), own, augment
    )
    try:
        (out / "runs").mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot write to {out}: {error.strerror}.") from None

    share = trials[index % shards :: shards]
    for number, trial in enumerate(share, 1):
        if trial.result().status != "finished":
            if not quiet:
                print(f"Run {number} of {len(share)}: {_title(trial)}", file=sys.stderr)
            trial.run(quiet)
    return _publish(trials, out, files)


def _title(trial: Trial) -> str:
    config, varied = trial.cell.config, trial.cell.varied
    values = (f"{key} = {spelled(value)}" for key, value in varied.items())
    return visible(", ".join([config.method.name, *values, f"seed {config.train.seed}"]))


def _publish(trials: list[Trial], out: Path, files: list[Output]) -> Comparison:
    """The runs are read under the lock, so the last shard to write has seen what every other one finished."""
    with FileLock(out / ".lock"):
        comparison = Comparison([trial.result() for trial in trials])
        table, markdown, picture = files
        table.write(comparison.to_csv())
        markdown.write(comparison.to_markdown())
        mark_output(picture.path)
        picture.write(plot(comparison))
    return comparison
