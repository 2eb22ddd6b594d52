"""The flags that describe a run, which every command that trains shares."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from aatmatch_fast.config.options import SHORT_NAMES, given_settings, parse_assignments

if TYPE_CHECKING:
    from aatmatch_fast.runs.config import Config

Device = Annotated[str, Option(help="auto, cpu, cuda or cuda:N.")]


@dataclass(frozen=True)
class RunFlags:
    data: Annotated[
        str | None,
        Argument(
            help="digits (the default), cifar10, cifar100, svhn, or a folder, a table, or an npz or Parquet file."
        ),
    ] = None
    recipe: Annotated[str | None, Option(help="A named set of settings, such as cifar10-250.")] = None
    config: Annotated[Path | None, Option(help="A TOML file of settings, such as a run's config.toml.")] = None
    method: Annotated[str | None, Option(help="aatmatch (the default), supervised, fixmatch, pi, ...")] = None
    model: Annotated[str | None, Option(help="swift, wrn-28-2, timm/NAME, hf-hub:OWNER/NAME, a folder, ...")] = None
    weights: Annotated[Path | None, Option(help="A file with the pretrained weights of the --model.")] = None
    labels: Annotated[int | None, Option(help="Keep this many labels in all, and hide the rest.")] = None
    split: Annotated[Path | None, Option(help="The labeled images: a run's split.json, or a .npy.")] = None
    steps: Annotated[int | None, Option(help="The length of the run.")] = None
    minutes: Annotated[float | None, Option(help="Fit the run into this time.")] = None
    batch_size: Annotated[int | None, Option(help="Labeled images per step, over all GPUs.")] = None
    mu: Annotated[int | None, Option(help="Unlabeled images per labeled one.")] = None
    lr: Annotated[float | None, Option(help="The learning rate.")] = None
    seed: Annotated[int | None, Option(help="Decides the split, the first weights and the views.")] = None
    image_size: Annotated[int | None, Option(help="The side that images are resized to.")] = None
    backend: Annotated[str | None, Option(help="fast (the default) or reference.")] = None
    pipeline: Annotated[str | None, Option(help="native (the default) or dali.")] = None
    device: Annotated[str | None, Option(help="auto (the default), cpu, cuda or cuda:N.")] = None
    precision: Annotated[str | None, Option(help="auto (the default), fp32 or bf16.")] = None
    log_every: Annotated[int | None, Option(help="Steps between lines of metrics.jsonl.")] = None
    eval_every: Annotated[int | None, Option(help="Steps between evaluations.")] = None
    checkpoint_every: Annotated[int | None, Option(help="Steps between checkpoints, besides the timed ones.")] = None
    set: Annotated[list[str] | None, Option(metavar="SECTION.KEY=VALUE", help="Any setting. Repeatable.")] = None
    plugin: Annotated[list[Path] | None, Option(help="A Python file that registers methods of your own.")] = None

    def settings(self) -> dict[str, Any]:
        """What was given on the command line, by dotted key."""
        flags = {name: getattr(self, name) for name in SHORT_NAMES}
        return given_settings(flags, parse_assignments(self.set or []))

    def to_config(self) -> "Config":
        from aatmatch_fast.runs.config import Config

        return Config(recipe=self.recipe, file=self.config, settings=self.settings())


def with_run_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer each field of `RunFlags` in place of the command's first parameter, and load the plugins."""

    @functools.wraps(command)
    def wrapper(**arguments: Any) -> None:
        flags = RunFlags(**{field.name: arguments.pop(field.name) for field in fields(RunFlags)})
        for path in flags.plugin or []:
            from aatmatch_fast.methods.plugins import load_plugin

            load_plugin(path)
        command(flags, **arguments)

    data, *shared = inspect.signature(RunFlags).parameters.values()
    _, *own = inspect.signature(command).parameters.values()
    wrapper.__signature__ = inspect.Signature([data, *own, *shared])  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in (data, *own, *shared)}
    return wrapper
