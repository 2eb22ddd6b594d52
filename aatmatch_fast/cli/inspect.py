"""`aatmatch inspect`."""

import json
import sys
from pathlib import Path
from typing import Annotated

from typer import Option

from aatmatch_fast.cli import hints
from aatmatch_fast.cli.flags import RunFlags, with_run_flags
from aatmatch_fast.errors import InputError
from aatmatch_fast.terminal import command, visible


@with_run_flags
def inspect(
    flags: RunFlags,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
    save: Annotated[Path | None, Option(metavar="FILE.npz", help="Save the prepared images for train.")] = None,
    sheet: Annotated[Path | None, Option(metavar="FILE.png", help="The contact sheet. By default, in runs/.")] = None,
) -> None:
    """Show the classes, counts and images that train would find with the same flags."""
    from aatmatch_fast.runs import inspection

    config = flags.to_config()
    found = inspection.inspect(config, save=save, sheet=sheet)
    if sheet is None:
        try:
            found.save_sheet(sheet := Path("runs") / f"{Path(config.data.source).stem}-sheet.png")
        except InputError as error:  # Nobody asked for this file, so the rest is still worth printing.
            sheet = None
            print(visible(f"No contact sheet. {error}"), file=sys.stderr)
    if as_json:
        print(json.dumps(found.as_dict() | {"sheet": sheet and str(sheet)}, indent=2))
    else:
        print(found)
        if save is not None:
            print(visible(f"The prepared images are in {save}"))
        if sheet is not None:
            print(visible(f"Look over the contact sheet: {sheet}"))
    given = hints.as_flags({name: value for name, value in vars(flags).items() if name != "data"})
    hints.next_step(f"if this is right, train: {command('train', *[flags.data] * bool(flags.data), *given)}")
