"""From settings and data to a trained model."""

import copy
import hashlib
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path

import torch
from rich.console import Console
from torch import nn

from aatmatch_fast import data
from aatmatch_fast.config.config import Config
from aatmatch_fast.errors import InputError
from aatmatch_fast.hardware import cudnn_tuned, device_name, explained_memory_errors, find_device
from aatmatch_fast.inference.evaluation import score
from aatmatch_fast.inference.model_file import TrainedModel, load_model, save_model
from aatmatch_fast.models.classifier import Classifier
from aatmatch_fast.ops.library import HAS_CUDA
from aatmatch_fast.ranks import Ranks
from aatmatch_fast.report import write_report
from aatmatch_fast.report.pictures import SEARCHED_FOR_DOUBTS
from aatmatch_fast.training import defaults, generators, student, summary
from aatmatch_fast.training.checkpoints import Checkpoint
from aatmatch_fast.training.clock import steps_within
from aatmatch_fast.training.graph import launcher
from aatmatch_fast.training.head_start import start_from_class_means
from aatmatch_fast.training.loop import Evaluation, run_steps
from aatmatch_fast.training.progress import ProgressDisplay
from aatmatch_fast.training.recorder import Recorder
from aatmatch_fast.training.run_folder import RunFolder
from aatmatch_fast.training.step import Step
from aatmatch_fast.training.summary import Summary


class Trainer:
    """Trains one model.

    `dataset` replaces the config's data source. `network` replaces its model, is trained in place, and may be
    any module that maps normalised images to logits. After `fit`, `model` is the result: the momentum model.
    """

    def __init__(
        self,
        config: Config,
        dataset: data.Dataset | None = None,
        network: nn.Module | None = None,
        *,
        quiet: bool = False,
        split: Path | None = None,
    ) -> None:
        self._began = time.monotonic()
        self.device = find_device(config.train.device)
        if self.device.type == "cuda":
            if not HAS_CUDA:
                raise InputError(
                    "This build has no CUDA kernels. Install again with nvcc on PATH, or add --device cpu."
                )
            torch.cuda.set_device(self.device)
        self.ranks = Ranks.join(self.device)
        self._console = Console(
            stderr=True,
            quiet=quiet or not self.ranks.first,
            markup=False,
            emoji=False,
            highlight=False,
            soft_wrap=True,
        )

        with explained_memory_errors(), generators.forked(self.device):
            if dataset is not None:
                config = config.for_python_data()
                data.check_format(dataset, config.data)
            self.dataset = dataset or defaults.load_data(config, self.device)
            self.config = config = defaults.complete(config, self.dataset, self.device, network is not None)
            choice = (
                config.data if split is None else config.replace({"data.split": str(split), "data.labels": None}).data
            )
            self.labeled = data.choose_labeled(self.dataset, choice, config.train.seed)
            self.pool = data.hide_labels(self.dataset.train, self.labeled)

            generators.seed(self.device, config.train.seed)
            classifier = student.plain_classifier(config, self.dataset, network)
            classes = len(self.dataset.classes)
            if config.model.head == "class-means":
                start_from_class_means(classifier.to(self.device), self.pool, classes)
            self._plain = copy.deepcopy(classifier).to(self.device)
            if config.model.channels_last:
                self._plain.to(memory_format=torch.channels_last)
            self.step = Step(config, student.fused(classifier, config), self.pool, classes, self.device, self.ranks)
        self.model = self._as_model(self.step.momentum_model)

    def fit(self, out: str | Path | None = None) -> Summary:
        """Train to the last step. With a run folder, store the run there, or go on with it if it is there."""
        folder = None if out is None else RunFolder(out)
        with ExitStack() as stack:
            stack.enter_context(explained_memory_errors())
            stack.enter_context(generators.forked(self.device))
            stack.enter_context(cudnn_tuned(self.config.train.deterministic))
            stack.callback(self.step.feed.close)
            if folder is not None:
                steps, result = self.ranks.from_first(lambda: self._claim(folder, stack))
                self._set_steps(steps)
                if result is not None:
                    self._console.print(f"{out} is already finished.")
                    weights = self.ranks.from_first(lambda: load_model(folder.path, self._plain.network).classifier)
                    self.model = self._as_model(weights)
                    return result
            return self._train(folder if self.ranks.first else None, stack)

    def _claim(self, folder: RunFolder, stack: ExitStack) -> tuple[int | None, Summary | None]:
        """Lock the folder and check that any run in it is this one. Gives its length, and its result if it has one."""
        stack.enter_context(folder.locked())
        stored = folder.stored_config()
        steps = self.config.train.steps or (stored.train.steps if stored else None)
        labeled = hashlib.sha256(self.labeled.tobytes()).hexdigest()
        self._fingerprint = data.fingerprint(self.dataset) | {"choice of labeled images": labeled}
        folder.check_same(self.config.replace({"train.steps": steps}), self._fingerprint)
        finished = folder.summary_file.exists() and folder.model_file.exists()
        return steps, Summary.load(folder.summary_file) if finished else None

    def _train(self, folder: RunFolder | None, stack: ExitStack) -> Summary:
        step, say = self.step, self._console.print
        for line in data.describe(self.dataset, self.labeled):
            say(line)
        recorder = stack.enter_context(closing(Recorder(folder, self.config.train.tensorboard)))
        self.ranks.from_first(lambda: recorder.checkpoint(say) or Checkpoint.initial(step)).restore(step)
        launch = launcher(step, say)
        if self.config.train.steps is None:
            self._set_steps(self._steps_that_fit(launch))
        start, total = int(step.number), int(step.total)
        say(self._plan())
        if start:
            say(f"Going on from step {start}.")
        if folder is not None:
            folder.describe(self.config, self._fingerprint, data.split_text(self.dataset, self.labeled))
        recorder.begin(start)

        with ProgressDisplay(self._console, start, total) as display:
            ms_per_step = run_steps(step, launch, recorder, self._evaluation(), display)
        self.model = self._as_model(step.momentum_model)
        return self.ranks.from_first(lambda: self._finish(folder, recorder.largest_mask_rate, ms_per_step))

    def _finish(self, folder: RunFolder | None, mask_rate: float | None, ms_per_step: float | None) -> Summary:
        if folder is not None:
            save_model(self.model, folder.model_file)
        config, errors, scores = self.config, {}, None
        name, held_out = ("val", self.dataset.val) if self.dataset.test is None else ("test", self.dataset.test)
        if held_out is not None:
            student_error = score(self._as_model(self.step.student), held_out).error
            self.model = self._as_model(self.step.momentum_model)
            scores = score(self.model, held_out)
            errors = summary.errors(name, scores, student_error)
        result = Summary(
            **errors,
            method=config.method.name,
            model=self.model.network_name,
            backend=config.train.backend,
            pipeline=config.augment.pipeline,
            device=device_name(self.device),
            precision=config.train.precision,
            ranks=self.ranks.count,
            steps=int(self.step.total),
            ms_per_step=ms_per_step,
            classes=list(self.dataset.classes),
            labeled=len(self.labeled),
            unlabeled=len(self.pool) - len(self.labeled),
            per_class={name: values.tolist() for name, values in self.step.method.per_class().items()},
            warnings=list(summary.warnings(self.model, self.pool, mask_rate)) if self.step.layout.unlabeled else [],
            versions=summary.versions(),
        )
        if folder is not None:
            try:
                write_report(folder, result, self.step, self.model, self.pool, scores, self.dataset.notes)
            except Exception as error:  # The run is whole without its report.
                self._console.print(f"The model is saved, but report.html could not be written: {error!r}")
            result.save(folder.summary_file)  # Last, since it marks the run as finished.
        return result

    def _as_model(self, source: Classifier) -> TrainedModel:
        """The source's weights in the one plain float32 copy, which is what a stored run loads as."""
        self._plain.load_state_dict(source.state_dict())
        name, dataset = str(self.config.model.name), self.dataset
        return TrainedModel(self._plain.eval(), name, dataset.classes, dataset.train.images.format)

    def _evaluation(self) -> Evaluation | None:
        """The curve during training. It reads the test images only when asked to."""
        val, every = self.dataset.val, self.config.train.eval_every
        name, images = ("test", self.dataset.test if every else None) if val is None else ("val", val)
        if images is None:
            return None

        def measure() -> dict[str, float]:
            return {f"{name}_error": score(self._as_model(self.step.momentum_model), images).error}

        return Evaluation(every or max(int(self.step.total) // 10, 1), lambda: self.ranks.from_first(measure))

    def _steps_that_fit(self, launch: Callable[[], None]) -> int:
        train, val, test = self.config.train, self.dataset.val, self.dataset.test
        assert train.minutes is not None
        scored = 2 * len(test or val or ()) + (0 if train.eval_every else 10 * len(val or ()))
        scored += summary.SAMPLED_FOR_WARNINGS + SEARCHED_FOR_DOUBTS[self.device.type]
        scored_per_step = len(val or test or ()) / train.eval_every if train.eval_every else 0
        deadline = self._began + 60 * train.minutes
        return steps_within(deadline, self.step, launch, self.model, self.pool.images, scored, scored_per_step)

    def _set_steps(self, steps: int | None) -> None:
        if steps is not None:
            self.config = self.config.replace({"train.steps": steps})
            self.step.total.fill_(steps)

    def _plan(self) -> str:
        config, layout = self.config, self.step.layout
        ranks = f" × {self.ranks.count}" * (self.ranks.count > 1)
        return (
            f"Training {config.method.name} with {config.model.name} for {config.train.steps} steps of "
            f"{layout.labeled} labeled and {layout.unlabeled} pool images, on {device_name(self.device)}{ranks} "
            f"({config.train.backend} backend, {config.train.precision}, {config.augment.pipeline} pipeline)."
        )
