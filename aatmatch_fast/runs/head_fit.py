"""The first two stages of a pretrained network: the images are embedded, and a head is fitted to their features."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from aatmatch_fast.data.image_set import UNLABELED
from aatmatch_fast.errors import InputError
from aatmatch_fast.features.embedding import Embedder, embedding_dtype
from aatmatch_fast.features.spreading import FittedHead, fit_head
from aatmatch_fast.features.strangeness import exemplars_of, strangeness
from aatmatch_fast.hardware import device_name
from aatmatch_fast.inference.evaluation import Scores
from aatmatch_fast.inference.model_file import TrainedModel
from aatmatch_fast.report.galleries import Guesses, rows_to_guess
from aatmatch_fast.runs.setup import Setup

_JUDGED_AFTER = 0.05
"""The share of the time given after which the pace of the embedding is believed."""


@dataclass(frozen=True)
class Fit:
    """A fitted head, and all that its features tell for free."""

    head: FittedHead
    exemplars: Tensor
    guesses: Guesses
    scores: Scores | None
    labels_only: Scores | None
    """Of a head on the same features that no unlabeled image counted for."""


def spreads(setup: Setup) -> bool:
    return setup.settings.model.head == "spread" and len(setup.labeled) < len(setup.pool)


def embedded_rows(setup: Setup) -> NDArray[np.int64]:
    """Of the pool. A head on the labels alone needs only a sample of the rest, for the report."""
    if spreads(setup):
        return np.arange(len(setup.pool))
    return np.union1d(setup.labeled, rows_to_guess(setup.pool, setup.device))


def plan(setup: Setup) -> str:
    model, count = setup.settings.model, len(embedded_rows(setup)) + len(setup.held_out or ())
    precision = str(embedding_dtype(setup.device, bool(model.int8))).removeprefix("torch.")
    then = "spreading the labels over the pool" if spreads(setup) else "fitting a head to the labels"
    return (
        f"Embedding {count:,} images with {model.name} at {model.side} pixels, "
        f"on {device_name(setup.device)} ({precision}), then {then}."
    )


def fit_to_features(
    model: TrainedModel, setup: Setup, earlier: Fit | None = None, deadline: float | None = None
) -> Fit:
    """Set the model's head. After steps on the labels, they cannot judge a fit, so the `earlier` one's choices stay."""
    probe, held_out, rows = model.classifier.probe, setup.held_out, embedded_rows(setup)
    assert probe is not None
    embedder = Embedder(model.classifier, model.format)
    watch = _pace(len(rows) + len(held_out or ()), deadline)
    features, labels = embedder.of(setup.pool.images, rows, watch), setup.pool.labels[rows]
    unseen = None if held_out is None else embedder.of(held_out.images, np.arange(len(held_out)), watch)

    def fitted(spread: bool) -> tuple[FittedHead, Scores | None]:
        like = earlier and earlier.head
        head = fit_head(features, probe.readout.widths, labels, len(model.classes), spread=spread, like=like)
        probe.set_head(head.centre, head.weight, head.bias)
        if held_out is None or unseen is None:
            return head, None
        return head, Scores(held_out.labels, guess(unseen)[1].numpy(), model.classes)

    def guess(features: NDArray[np.float32]) -> tuple[Tensor, Tensor]:
        best = [embedder.probabilities(part).max(1) for part in torch.from_numpy(features).split(4096)]
        return torch.cat([part.values for part in best]), torch.cat([part.indices for part in best])

    alone = fitted(spread=False)[1] if earlier is None and held_out is not None and spreads(setup) else None
    head, scores = fitted(spreads(setup))
    unlabeled = labels == UNLABELED
    exemplars = exemplars_of(features, probe.readout.widths[0], labels)
    confidence, best = guess(features)
    found = confidence, best, strangeness(features, exemplars)
    guesses = Guesses(rows[unlabeled], *(each[torch.from_numpy(unlabeled)] for each in found))
    return Fit(head, exemplars, guesses, scores, earlier.labels_only if earlier else alone or scores)


def _pace(total: int, deadline: float | None) -> Callable[[int], None]:
    """Stops an embedding as soon as it is plain that it will end after the deadline."""
    began, marks, done = time.monotonic(), list[tuple[float, int]](), 0

    def watch(more: int) -> None:
        nonlocal done
        now, done = time.monotonic(), done + more
        marks.append((now, done))
        since, before = marks[0]  # The first round pays for warming up.
        if deadline is not None and before < done < total and now - since > _JUDGED_AFTER * (deadline - began):
            left = (total - done) * (now - since) / (done - before)
            if now + left > deadline:
                raise InputError(
                    f"Embedding the {total:,} images needs about {left / 60:.1f} minutes more, which is past the time "
                    "given. Leave out --minutes or raise it, and the work so far is kept. Or choose a smaller "
                    "--image-size, or train from scratch with --model swift."
                )

    return watch
