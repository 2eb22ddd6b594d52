"""The end of a run: its model, its scores, its warnings and its report."""

import platform
from collections.abc import Callable, Iterator
from importlib import metadata
from typing import Any

import numpy as np
import torch

from aatmatch_fast import __version__
from aatmatch_fast.data.files import printable
from aatmatch_fast.features import self_check
from aatmatch_fast.hardware import device_name
from aatmatch_fast.inference.evaluation import Scores, score
from aatmatch_fast.inference.model_file import save_model
from aatmatch_fast.report import write_report
from aatmatch_fast.report.galleries import Guesses, rows_to_guess
from aatmatch_fast.report.summary import DoubtfulLabel, Estimate, Rival, Summary, score_fields
from aatmatch_fast.runs import head_fit
from aatmatch_fast.runs.learner import Learner
from aatmatch_fast.runs.recorder import Recorder
from aatmatch_fast.runs.setup import Setup

_MOST_DOUBTFUL = 100


def images_scored(setup: Setup) -> int:
    """How many images `conclude` passes through a network."""
    held_out = len(setup.held_out or ())
    if setup.settings.model.fits_head:
        return held_out + len(head_fit.embedded_rows(setup))
    return 2 * held_out + len(rows_to_guess(setup.pool, setup.device))


def conclude(
    setup: Setup, learner: Learner, recorder: Recorder, ms_per_step: float | None, say: Callable[[str], None]
) -> tuple[Summary, head_fit.Fit | None]:
    """Also gives the last fit, in a run that has one."""
    settings, dataset, folder, held_out = setup.settings, setup.dataset, recorder.folder, setup.held_out
    step, fit = learner.step if settings.train.steps else None, learner.untuned
    model = learner.model()
    if fit and step:
        say("Embedding the images with the tuned network, and fitting the head again.")
        fit = head_fit.fit_to_features(model, setup, fit)
    learner.last_fit = fit
    if folder is not None:
        save_model(learner.model(), folder.model_file)

    if fit:
        scores, guesses = fit.scores, fit.guesses
        fields = _self_check(setup, learner) | (_against_rivals(setup, learner, scores) if scores else {})
    else:
        student = score(learner.model(learner.step.student), held_out) if held_out else None
        scores = score(learner.model(), held_out) if held_out else None
        guesses = Guesses.of(model, setup.pool)
        fields = score_fields(scores, student) if scores else {}

    libraries = {library: metadata.version(library) for library in ("numpy", "pillow")}
    summary = Summary(
        **fields,
        evaluated_on=None if scores is None else "val" if dataset.test is None else "test",
        stages=["embed", *["spread"] * head_fit.spreads(setup), *["tune"] * bool(step)] if fit else ["train"],
        trust=fit.head.trust if fit and head_fit.spreads(setup) else None,
        method=settings.method.name,
        model=model.network_name,
        backend=settings.train.backend,
        pipeline=settings.augment.pipeline,
        device=device_name(setup.device),
        precision=settings.train.precision,
        ranks=setup.ranks.count,
        steps=int(step.number) if step else 0,
        ms_per_step=ms_per_step,
        classes=list(dataset.classes),
        labeled=len(setup.labeled),
        unlabeled=len(setup.pool) - len(setup.labeled),
        per_class={name: values.tolist() for name, values in step.method.per_class().items()} if step else {},
        warnings=list(_warnings(setup, learner, guesses, recorder.largest_mask_rate)),
        versions={"aatmatch_fast": __version__, "python": platform.python_version(), "torch": torch.__version__}
        | libraries,
    )
    if folder is not None:
        try:
            write_report(folder.path, summary, folder.metrics(), step, guesses, setup.pool, scores, dataset.notes)
        except Exception as error:  # The run is whole without its report.
            say(f"The model is saved, but report.html could not be written: {error!r}")
        summary.save(folder.summary_file)  # Last, since it marks the run as finished.
        folder.drop_checkpoints()
    return summary, fit


def _self_check(setup: Setup, learner: Learner) -> dict[str, Any]:
    """From the frozen features, since a tuned network has seen every label."""
    assert learner.untuned
    pool, classes, held_out = setup.pool, setup.dataset.classes, learner.untuned.head.held_out
    labels = torch.from_numpy(pool.labels[setup.labeled])
    places, rivals = (found[:_MOST_DOUBTFUL].tolist() for found in self_check.doubted(held_out, labels))
    doubts = [
        DoubtfulLabel(path=printable(pool.images.name(row)), label=classes[pool.labels[row]], looks_like=classes[rival])
        for row, rival in zip(setup.labeled[places].tolist(), rivals, strict=True)
    ]
    guesses = learner.untuned.guesses
    error = None if setup.held_out else self_check.expected_error(held_out, labels, guesses.best, guesses.confidence)
    return {
        "doubtful_labels": doubts,
        "estimated_error": None if error is None else Estimate.of(error, len(labels)),
        "suggested_labels": int(np.isin(setup.labeled, setup.dataset.suggested).sum()),
    }


def _against_rivals(setup: Setup, learner: Learner, scores: Scores) -> dict[str, Any]:
    untuned = learner.untuned
    assert untuned and untuned.scores and untuned.labels_only
    return score_fields(scores) | {
        "labels_only": Rival.of(untuned.labels_only, scores),
        "untuned": Rival.of(untuned.scores, scores) if setup.settings.train.steps else None,
    }


def _warnings(setup: Setup, learner: Learner, guesses: Guesses, largest_mask_rate: float | None) -> Iterator[str]:
    """Signs that the time given or the unlabeled images did nothing, or did harm."""
    train, spread = setup.settings.train, head_fit.spreads(setup)
    if train.steps and (done := int(learner.step.number)) < train.steps:
        yield f"A callback stopped the run after {done:,} of {train.steps:,} steps."
    if train.minutes is not None and not train.steps:
        yield "The network was not tuned: the time given leaves none for the steps and a second embedding."
    if not spread and not (train.steps and learner.step.layout.unlabeled):
        return
    if len(setup.labeled) == len(setup.pool):
        yield "The run used no unlabeled image: every image has a label."
    elif largest_mask_rate == 0:
        user = "The tuning" if spread else "The run"
        yield f"{user} used no unlabeled image: no prediction reached its threshold. Train longer, or lower it."
    if len(guesses.rows) >= 20 and len(predicted := guesses.best.unique()) == 1:
        yield (
            f"The pseudo-labels fell into one class: all {len(guesses.rows):,} sampled unlabeled images are predicted "
            f"as {setup.dataset.classes[predicted[0]]}. Compare with --baseline."
        )
