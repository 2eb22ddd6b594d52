"""`aatmatch train`."""

import os
from pathlib import Path
from typing import Annotated

from typer import Option

from aatmatch_fast import terminal
from aatmatch_fast.cli import hints
from aatmatch_fast.cli.flags import RunFlags, with_run_flags
from aatmatch_fast.errors import InputError, Interrupted


@with_run_flags
def train(
    flags: RunFlags,
    out: Annotated[Path | None, Option(help="The run folder. By default, one under runs/.")] = None,
    resume: Annotated[Path | None, Option(metavar="RUN", help="Go on with this run.")] = None,
    baseline: Annotated[bool, Option("--baseline", help="Also train on the labels alone, and compare.")] = False,
) -> None:
    """Train a classifier. The same command given again goes on with its run."""
    from aatmatch_fast.runs import advice, commands
    from aatmatch_fast.runs.folder import RunFolder
    from aatmatch_fast.runs.trainer import Trainer

    if resume is not None and (flags.recipe or flags.config or out not in (None, resume)):
        raise InputError("--resume takes the settings from its run, so it cannot go with --recipe, --config or --out.")
    if resume is None:
        trainer = Trainer(config := flags.to_config())
        folder = out or commands.folder_for(config, trainer.setup)
    else:
        trainer, folder = commands.resumer(resume, flags.settings()), resume
    if baseline and resume is not None:
        advice.check_source(trainer.setup.source_name, RunFolder(resume))
    if baseline and not trainer.setup.source.has_held_out:
        raise InputError("--baseline needs test or validation images to compare on, and this data has neither.")
    try:
        summary = trainer.fit(folder)
        alone = commands.train_baseline(folder, flags.settings()) if baseline else None
    except Interrupted as stop:
        moved = [flags.data] if baseline and resume and flags.data else []  # A finished run keeps the old place.
        plugins = hints.as_flags({"plugin": flags.plugin})
        command = terminal.command("train", *moved, "--resume", folder, *plugins, *["--baseline"] * baseline)
        raise Interrupted(f"{stop} To go on: {command}", stop.signal) from None

    if os.environ.get("RANK", "0") != "0":
        return
    print(*summary.lines(), sep="\n")
    if alone is not None:
        verdict = commands.against_baseline(folder, trainer.setup.source_name, device=str(trainer.setup.device))
        print(f"With the labels alone: {alone.errors_text()}\nIn this run the unlabeled images {verdict}.")
    print(f"The run is in {folder}")
    predict = terminal.command("predict", folder, "IMAGES", "--sort-into", "sorted")
    hints.next_step(f"open {folder / 'report.html'}, or classify images: {predict}")
