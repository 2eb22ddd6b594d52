"""A run's steps: how many there are, and what is said, scored and stored around them."""

import timeit
from collections.abc import Callable, Sequence

import numpy as np
from rich.console import Console

from aatmatch_fast.hardware import device_name
from aatmatch_fast.inference.evaluation import Predictor, score
from aatmatch_fast.runs import outcome
from aatmatch_fast.runs.learner import Learner
from aatmatch_fast.runs.recorder import Recorder
from aatmatch_fast.runs.setup import Setup
from aatmatch_fast.terminal import visible
from aatmatch_fast.training.checkpoints import Checkpoint
from aatmatch_fast.training.clock import TooShort, steps_within
from aatmatch_fast.training.graph import launcher
from aatmatch_fast.training.loop import Callback, Evaluation, run_steps
from aatmatch_fast.training.progress import ProgressDisplay
from aatmatch_fast.training.rehearsal import check_own_views, check_single_rows
from aatmatch_fast.training.step import Step


def take_steps(
    setup: Setup,
    learner: Learner,
    checkpoint: Checkpoint | None,
    recorder: Recorder,
    begin: Callable[[int], None],
    console: Console,
    deadline: float | None,
    callbacks: Sequence[Callback],
) -> float | None:
    """Gives the milliseconds that a step took. `begin` is called with the steps done, once the settings are final."""
    step, say = learner.step, console.print
    (checkpoint or setup.ranks.from_first(lambda: Checkpoint.initial(step))).restore(step)
    check_own_views(step)
    check_single_rows(step)
    with launcher(step, say) as launch:
        if deadline is not None:
            step.total.fill_(steps := _steps_that_fit(setup, learner, launch, deadline))
            setup.settings = setup.settings.replace({"train.steps": steps})
        done, total = int(step.number), int(step.total)
        if not total:
            begin(0)
            return None
        say(_plan(setup, step) + f"\nGoing on from step {done}." * bool(done))
        begin(done)
        if learner.keeps_start:
            recorder.save_start(learner.model(step.student), Checkpoint.of(step))
        with ProgressDisplay(console, done, total) as display:
            return run_steps(step, launch, recorder, _evaluation(setup, learner), display, callbacks)


def _evaluation(setup: Setup, learner: Learner) -> Evaluation | None:
    """The curve during training. It reads the test images only when asked to."""
    dataset, every = setup.dataset, setup.settings.train.eval_every
    name, images = ("test", dataset.test if every else None) if dataset.val is None else ("val", dataset.val)
    if images is None:
        return None

    def measure() -> dict[str, float]:
        return {f"{name}_error": score(learner.model(), images, cached=False).error}

    return Evaluation(every or max(int(learner.step.total) // 10, 1), lambda: setup.ranks.from_first(measure))


def _steps_that_fit(setup: Setup, learner: Learner, launch: Callable[[], None], deadline: float) -> int:
    """Leaves time for every image that will be scored. A fitted head is a result without any step."""
    train, images, val, test = setup.settings.train, setup.pool.images, setup.dataset.val, setup.dataset.test
    predict = Predictor(learner.model().classifier, images.format, cached=False)
    sample = np.arange(min(predict.rows, len(images)))
    per_image = min(timeit.repeat(lambda: predict(images.read(sample)), number=1, repeat=2)) / len(sample)
    once = outcome.images_scored(setup) + (0 if train.eval_every else 10 * len(val or ()))
    per_step = len(val or test or ()) / train.eval_every if train.eval_every else 0
    try:
        return steps_within(deadline, learner.step, launch, once * per_image, per_step * per_image)
    except TooShort:
        if learner.untuned:
            return 0
        raise


def _plan(setup: Setup, step: Step) -> str:
    config, layout, ranks = setup.settings, step.layout, setup.ranks.count
    blocks, method = config.model.tuned_blocks, config.method.name
    what = (
        f"Training {method} with {config.model.name}"
        if blocks == "all"
        else f"Tuning the last {blocks} blocks with {method}"
    )
    return visible(
        f"{what} for {config.train.steps} steps of {layout.labeled} labeled and {layout.unlabeled} pool images, "
        f"on {device_name(setup.device)}{f' × {ranks}' * (ranks > 1)} "
        f"({config.train.backend} backend, {config.train.precision}, {config.augment.pipeline} pipeline)."
    )
