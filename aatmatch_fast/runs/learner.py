"""A run's model and its step, from the first weights or from what the folder holds."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property

import torch

from aatmatch_fast.errors import InputError
from aatmatch_fast.hardware import explained_memory_errors
from aatmatch_fast.inference.model_file import StoredModel, TrainedModel
from aatmatch_fast.models.classifier import Classifier
from aatmatch_fast.models.fused import fuse_built_in
from aatmatch_fast.runs.head_fit import Fit, fit_to_features
from aatmatch_fast.runs.head_start import start_from_class_means
from aatmatch_fast.runs.resolver import check_machine
from aatmatch_fast.runs.setup import Setup
from aatmatch_fast.training import generators
from aatmatch_fast.training.checkpoints import Checkpoint
from aatmatch_fast.training.step import Step

_LOST_START = "The run has lost checkpoints/start.safetensors. Remove that folder to start again."


class Learner:
    """With a checkpoint it needs no pretrained weights: `start` holds those that the checkpoint leaves out.

    `deadline` is for the embedding, on the monotonic clock.
    """

    last_fit: Fit | None = None
    """What replaces the model's head, once the run has ended."""

    def __init__(
        self,
        setup: Setup,
        checkpoint: Checkpoint | None = None,
        start: StoredModel | None = None,
        deadline: float | None = None,
    ) -> None:
        self._setup, self._start, self._checkpoint, self._deadline = setup, start, checkpoint, deadline
        settings, dataset = setup.settings, setup.dataset
        format, classes = dataset.train.images.format, len(dataset.classes)
        check_machine(settings, setup.machine)
        if checkpoint is not None and start is None and settings.model.fits_head:
            raise InputError(_LOST_START)

        self._draws: dict[str, torch.Tensor] = {}
        with self._drawing():
            if start is not None:
                self._first = start.build(setup.own.build(classes, format) if setup.own else None)
                self._first.classifier.cpu().float().examine(format, classes)
            else:
                classifier, backbone = setup.classifier(pretrained=checkpoint is None), setup.backbone
                if settings.model.head == "class-means" and checkpoint is None:
                    start_from_class_means(classifier.to(setup.device), setup.pool, classes)
                self._first = TrainedModel(classifier, backbone.name, dataset.classes, format, backbone.architecture)

    @cached_property
    def untuned(self) -> Fit | None:
        """The head on the frozen network, in a run that fits one."""
        if not self._setup.settings.model.fits_head:
            return None
        with explained_memory_errors():
            self._first.classifier.to(self._setup.device)
            return fit_to_features(self._first, self._setup, deadline=self._deadline)

    @cached_property
    def step(self) -> Step:
        setup, settings, first = self._setup, self._setup.settings, self._first
        if settings.train.steps == 0:
            raise InputError("This run takes no steps. Give it a method, or a length.")
        with self._drawing():
            self._plain  # noqa: B018  It is copied before the step changes the network.
            if settings.model.tuned_blocks != "all":
                first.classifier.tune_last(settings.model.tuned_blocks, first.format)
            if settings.train.backend == "fast":
                fuse_built_in(first.classifier.network, settings.model)
            extras = setup.hidden_labels, setup.augment
            step = Step(settings, first.classifier, setup.pool, len(first.classes), setup.device, setup.ranks, *extras)
        if self._checkpoint and not self._start and not step.frozen.keys() <= self._checkpoint.tensors.keys():
            raise InputError(_LOST_START)
        return step

    @property
    def keeps_start(self) -> bool:
        """Whether a resume will need a `start`, and there is none yet."""
        return self._start is None and (self._setup.backbone.pretrained or bool(self.step.frozen) or bool(self.untuned))

    def model(self, source: Classifier | None = None) -> TrainedModel:
        """The momentum model's weights, or another's, in the one plain float32 copy, as a stored run loads them."""
        if self._setup.settings.train.steps != 0:
            self._plain.classifier.load_state_dict((source or self.step.momentum_model).state_dict())
        if (fit := self.last_fit) and (probe := self._plain.classifier.probe):
            probe.set_head(fit.head.centre, fit.head.weight, fit.head.bias)
            return replace(self._plain, exemplars=fit.exemplars)
        return self._plain

    @cached_property
    def _plain(self) -> TrainedModel:
        self.untuned  # noqa: B018
        classifier = copy.deepcopy(self._first.classifier).to(self._setup.device).eval()
        if self._setup.settings.model.channels_last:
            classifier.to(memory_format=torch.channels_last)
        return replace(self._first, classifier=classifier)

    @contextmanager
    def _drawing(self) -> Iterator[None]:
        """One stream of random numbers from the run's seed, which goes on where it was left."""
        device = self._setup.device
        with explained_memory_errors(), generators.forked(device):
            generators.seed(device, self._setup.settings.train.seed)
            generators.load_state(device, self._draws)
            yield
            self._draws = generators.state(device)
