"""From settings and data to a trained model."""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from rich.console import Console
from torch import nn

from aatmatch_fast import data
from aatmatch_fast.augment.own import Augmentations
from aatmatch_fast.config.settings import Settings
from aatmatch_fast.errors import InputError
from aatmatch_fast.hardware import cudnn_tuned, explained_memory_errors
from aatmatch_fast.inference.model_file import StoredModel, TrainedModel
from aatmatch_fast.linux import heap
from aatmatch_fast.models.backbone import Backbone, as_backbone
from aatmatch_fast.ops import library
from aatmatch_fast.report.summary import Summary
from aatmatch_fast.runs import claim, head_fit, outcome
from aatmatch_fast.runs.config import Config
from aatmatch_fast.runs.folder import RunFolder
from aatmatch_fast.runs.learner import Learner
from aatmatch_fast.runs.proof import kernels_used, prove_kernels
from aatmatch_fast.runs.recorder import Recorder
from aatmatch_fast.runs.setup import Setup
from aatmatch_fast.runs.sources import Reader
from aatmatch_fast.runs.steps import take_steps
from aatmatch_fast.runs.stored import settings_of
from aatmatch_fast.terminal import visible
from aatmatch_fast.training import generators
from aatmatch_fast.training.loop import Callback
from aatmatch_fast.training.step import Step


class Trainer:
    """Trains one model. Nothing is read or built until it is needed.

    `dataset` replaces the config's data source. `network` replaces its model: any module that maps normalised
    images to logits, which is trained in place, or a `Backbone.from_module` for a pretrained one.
    `augment` is a function of a batch of views, or one for "weak" and one for "strong". Each of the `callbacks`
    is called as `callback(step, metrics)` whenever the metrics are logged, and may raise `StopTraining`.
    """

    def __init__(
        self,
        config: Config | Settings,
        dataset: data.Dataset | data.Source | Reader | None = None,
        network: nn.Module | Backbone | None = None,
        *,
        augment: Augmentations | None = None,
        callbacks: Sequence[Callback] = (),
        quiet: bool = False,
        split: Path | None = None,
    ) -> None:
        self._began = time.monotonic()
        own = None if network is None else as_backbone(network, in_place=True)
        self.setup = Setup(config, dataset if isinstance(dataset, Reader) else Reader(dataset), own, split, augment)
        if not isinstance(callbacks, Sequence) or not all(map(callable, callbacks)):
            raise InputError("callbacks must be a list of functions, each of the step and the metrics.")
        self._callbacks = callbacks
        quiet = quiet or not self.setup.ranks.first
        self._console = Console(stderr=True, quiet=quiet, markup=False, emoji=False, highlight=False, soft_wrap=True)
        self._result: Callable[[], TrainedModel] = lambda: self._learner.model()

    @property
    def config(self) -> Settings:
        """The settings as they were decided."""
        return self.setup.settings

    @property
    def model(self) -> TrainedModel:
        """The momentum model, and after `fit` the result."""
        return self._result()

    @property
    def step(self) -> Step:
        return self._learner.step

    @cached_property
    def _learner(self) -> Learner:
        return Learner(self.setup, deadline=self._deadline)

    @property
    def _deadline(self) -> float | None:
        """Of a run that is given in minutes, until its steps are decided."""
        train = self.config.train
        return self._began + 60 * train.minutes if train.minutes and train.steps is None else None

    def fit(self, out: str | Path | None = None) -> Summary:
        """Train to the last step. With a run folder, store the run there, or go on with it if it is there."""
        asked, folder, ranks = self.setup, None if out is None else RunFolder(out), self.setup.ranks
        with ExitStack() as stack:
            stack.enter_context(explained_memory_errors())
            stack.enter_context(generators.forked(asked.device))
            stored = None if folder is None else ranks.from_first(lambda: self._claim(folder, stack))
            if folder is not None and stored is not None:
                self.setup = Setup(settings_of(stored), asked.reader, asked.own, asked.split, asked.augment)
                if finished := ranks.from_first(lambda: self._finished(folder)):
                    self._console.print(f"{out} is already finished.")
                    self._result = cache(lambda: finished[1].build(self._own_network()))
                    return finished[0]
            return self._train(asked, folder if ranks.first else None, stack)

    def _claim(self, folder: RunFolder, stack: ExitStack) -> dict[str, Any] | None:
        """Lock the folder. If it holds a run, check that it is this one, and give the settings to go on with."""
        stack.enter_context(folder.locked())
        stored = folder.stored_settings()
        return None if stored is None else claim.settings_to_go_on(self.setup, stored, folder)

    def _finished(self, folder: RunFolder) -> tuple[Summary, StoredModel] | None:
        claim.check_inputs(self.setup, folder)
        return (Summary.load(folder.summary_file), StoredModel.read(folder.model_file)) if folder.finished else None

    def _own_network(self) -> nn.Module | None:
        return None if self.setup.own is None else self.setup.classifier(pretrained=False, bare=True).network

    def _train(self, asked: Setup, folder: RunFolder | None, stack: ExitStack) -> Summary:
        setup, ranks, say = self.setup, self.setup.ranks, self._console.print
        for line in [*getattr(asked.config, "notes", ()), *data.describe(setup.dataset, setup.labeled)]:
            say(visible(line))
        request = None if folder is None else claim.request_of(setup, folder)
        if setup.settings.train.steps != 0 and kernels_used(setup.settings):
            library.load()  # Before the embedding, which needs none of it.
            if setup.device.type == "cuda":
                prove_kernels(setup.settings, setup.device, say)
        stack.enter_context(cudnn_tuned(setup.settings.train.deterministic))
        recorder = stack.enter_context(closing(Recorder(folder, setup.settings.train.tensorboard)))
        checkpoint, start = ranks.from_first(lambda: recorder.saved(say))
        if setup is not asked:
            self._learner = Learner(setup, checkpoint, start)
        learner = self._learner
        if setup.device.type == "cpu":
            stack.enter_context(heap.keeping_freed_memory())

        def begin(done: int) -> None:
            if folder is not None and request is not None:
                images, split = data.image_record(setup.dataset), data.split_text(setup.dataset, setup.labeled)
                folder.describe(request, setup.settings, setup.fingerprint, images, split)
            recorder.begin(done)

        if setup.settings.model.fits_head:
            say(visible(head_fit.plan(setup)))
        ms_per_step = None
        if setup.settings.train.steps == 0:
            begin(0)
        else:
            stack.callback(learner.step.feed.close)
            ms_per_step = take_steps(
                setup, learner, checkpoint, recorder, begin, self._console, self._deadline, self._callbacks
            )

        summary, learner.last_fit = ranks.from_first(
            lambda: outcome.conclude(setup, learner, recorder, ms_per_step, say)
        )
        return summary
