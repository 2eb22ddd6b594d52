"""`summary.json`: how a run ended."""

import platform
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from pydantic import BaseModel, ValidationError

from aatmatch_fast import __version__
from aatmatch_fast.data.image_set import UNLABELED, ImageSet
from aatmatch_fast.inference.evaluation import Scores, classify
from aatmatch_fast.inference.model_file import TrainedModel
from aatmatch_fast.storage import DamagedFile, read_json, write_json
from aatmatch_fast.terminal import visible

FORMAT = 1
SAMPLED_FOR_WARNINGS = 256


class Summary(BaseModel):
    """Errors are in percent, and None where the data has no held-out images."""

    test_error: float | None = None
    """The last momentum model's."""
    student_test_error: float | None = None
    balanced_error: float | None = None
    recall: list[float | None] | None = None
    evaluated_on: str | None = None
    """`test`, or `val` if that is all there is."""
    method: str
    model: str
    backend: str
    pipeline: str
    device: str
    precision: str
    ranks: int
    steps: int
    ms_per_step: float | None
    """After warm-up, without evaluations and checkpoints, since the last resume."""
    classes: list[str]
    labeled: int
    unlabeled: int
    per_class: dict[str, list[float]]
    """The method's last state for each class, such as its threshold."""
    warnings: list[str]
    versions: dict[str, str]

    def save(self, path: Path) -> None:
        write_json(path, self.model_dump(mode="json"), FORMAT)

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            return cls.model_validate(read_json(path, FORMAT))
        except ValidationError as error:
            fault = error.errors()[0]
            raise DamagedFile(f"{path} is damaged: {fault['loc'][0]}: {fault['msg']}") from None

    def lines(self) -> Iterator[str]:
        yield from map(visible, self.warnings)
        if self.test_error is None:
            yield "There are no test images, so the run has no error rate to give."
        else:
            yield f"{self.evaluated_on} error {self.test_error:.2f}% (balanced {self.balanced_error:.2f}%)"


def errors(split: str, scores: Scores, student_error: float) -> dict[str, Any]:
    return {
        "test_error": scores.error,
        "student_test_error": student_error,
        "balanced_error": scores.balanced_error,
        "recall": scores.recall,
        "evaluated_on": split,
    }


def versions() -> dict[str, str]:
    libraries = {name: metadata.version(name) for name in ("numpy", "pillow")}
    return {
        "aatmatch_fast": __version__,
        "python": platform.python_version(),
        "torch": torch.__version__,
    } | libraries


def warnings(model: TrainedModel, pool: ImageSet, largest_mask_rate: float | None) -> Iterator[str]:
    """Signs that the unlabeled images did nothing, or did harm."""
    unlabeled = np.flatnonzero(pool.labels == UNLABELED)
    if not len(unlabeled):
        yield "The run used no unlabeled image: every image has a label."
    elif largest_mask_rate == 0:
        yield "The run used no unlabeled image: no prediction reached its threshold. Train longer, or lower it."
    if len(unlabeled) >= 20:
        sample = np.sort(np.random.default_rng(0).permutation(unlabeled)[:SAMPLED_FOR_WARNINGS])
        predicted = np.unique(classify(model.classifier, pool.images, sample))
        if len(predicted) == 1:
            yield (
                f"The pseudo-labels fell into one class: all {len(sample)} sampled unlabeled images are predicted as "
                f"{model.classes[predicted[0]]}. Compare with --baseline."
            )
