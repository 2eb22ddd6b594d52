"""The `aatmatch` command. Each subcommand imports torch only once it runs."""

import os
import sys
from typing import Annotated, NoReturn

import typer

from aatmatch_fast import __version__
from aatmatch_fast.cli import compare, doctor, evaluate, export, inspect, predict, suggest, train
from aatmatch_fast.errors import InputError, Interrupted, TrainingError
from aatmatch_fast.linux import threads
from aatmatch_fast.terminal import print_any_text, visible

app = typer.Typer(
    help="Train an image classifier from a few labels and many unlabeled images.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"aatmatch {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


app.command()(inspect.inspect)
app.command()(suggest.suggest)
app.command()(train.train)
app.command()(evaluate.evaluate)
app.command()(compare.compare)
app.command()(predict.predict)
app.command()(export.export)
app.command()(doctor.doctor)


def main() -> None:
    print_any_text()
    try:
        with threads.managed():
            app(prog_name="aatmatch")
    except Interrupted as stop:
        _exit(str(stop), 128 + stop.signal)
    except InputError as error:
        _exit(f"Error: {error}", 2)
    except TrainingError as error:
        _exit(f"Error: {error}", 1)


def _exit(message: str, status: int) -> NoReturn:
    message = "\n".join(map(visible, message.split("\n")))
    rank = os.environ.get("RANK", "0")
    print(message if rank == "0" else f"Rank {rank}: {message}", file=sys.stderr)
    sys.exit(status)
