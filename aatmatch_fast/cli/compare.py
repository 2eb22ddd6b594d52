"""`aatmatch compare`."""

import re
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from aatmatch_fast.cli import hints
from aatmatch_fast.cli.flags import RunFlags, with_run_flags
from aatmatch_fast.config.options import parse_value
from aatmatch_fast.errors import InputError, Interrupted, TrainingError


@with_run_flags
def compare(
    flags: RunFlags,
    out: Annotated[Path, Option(help="The folder for the runs, the table and the plot.")] = Path("runs/comparison"),
    methods: Annotated[
        str | None, Option(metavar="A,B", help="Names, or all. By default, supervised and the --method.")
    ] = None,
    seeds: Annotated[int, Option(help="How many seeds each gets, counted up from --seed.")] = 3,
    vary: Annotated[
        list[str] | None, Option(metavar="SECTION.KEY=A,B", help="Try each value of a setting. Repeatable.")
    ] = None,
    shard: Annotated[str, Option(metavar="I/N", help="Train every N-th run from the I-th, as one of N jobs.")] = "0/1",
) -> None:
    """Compare methods or settings over several seeds. The same command given again goes on with it."""
    from aatmatch_fast.comparison import runner
    from aatmatch_fast.methods import METHODS
    from aatmatch_fast.terminal import visible

    share = re.fullmatch(r"(\d{1,9})/(\d{1,9})", shard)
    if share is None:
        raise InputError(f"A shard is written I/N, such as 0/8, not {shard!r:.80}.")
    names = None if methods is None else [name.strip() for name in methods.split(",")]
    try:
        comparison = runner.compare(
            out=out,
            methods=list(METHODS) if names == ["all"] else names,
            seeds=seeds,
            vary=_parse_variations(vary or []),
            shard=(int(share[1]), int(share[2])),
            recipe=flags.recipe,
            file=flags.config,
            settings=flags.settings(),
        )
    except Interrupted as stop:
        raise Interrupted(f"{stop} The same command goes on from there.", stop.signal) from None

    print(comparison.to_markdown())
    print(f"The runs, results.csv, results.md and results.png are in {out}")
    failures = [visible(f"{result.folder}: {result.failure}") for result in comparison.results if result.failure]
    if failures:
        raise TrainingError("\n".join([f"{len(failures)} of {len(comparison.results)} runs failed.", *failures]))
    if any(result.status == "pending" for result in comparison.results):
        hints.next_step("once the other shards have ended, give this command again for the whole table.")
    else:
        hints.next_step(f"look at {out / 'results.png'}. With --seeds {seeds + 2}, only the new runs are trained.")


def _parse_variations(variations: list[str]) -> dict[str, list[Any]]:
    varied: dict[str, list[Any]] = {}
    for variation in variations:
        key, _, text = (part.strip() for part in variation.partition("="))
        if not text or key in varied:
            raise InputError(f"A setting is varied once, as section.key=a,b,c, not as {variation!r:.80}.")
        values = parse_value(f"[{text}]")  # A list, unless some names lack TOML's quotes.
        varied[key] = values if isinstance(values, list) else [parse_value(part.strip()) for part in text.split(",")]
    return varied
