"""Training as a scikit-learn classifier."""

import copy
import signal
from collections.abc import Collection, Mapping
from dataclasses import replace
from numbers import Integral
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse import issparse
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import check_is_fitted
from torch import nn

from aatmatch_fast.config.layers import IN_MEMORY
from aatmatch_fast.data import UNLABELED, Source, arrays
from aatmatch_fast.data.classes import find_classes
from aatmatch_fast.data.image_set import Images
from aatmatch_fast.data.targets import number_classes, read_labels
from aatmatch_fast.errors import InputError, Interrupted
from aatmatch_fast.features.embedding import embed
from aatmatch_fast.features.strangeness import strangeness
from aatmatch_fast.hardware import find_device
from aatmatch_fast.inference.evaluation import stream_probabilities
from aatmatch_fast.models.backbone import Backbone, as_backbone
from aatmatch_fast.models.classifier import Classifier
from aatmatch_fast.runs.config import Config
from aatmatch_fast.runs.trainer import Trainer


class AatMatchClassifier(ClassifierMixin, BaseEstimator):
    """Learns from images of which only some have a label. -1, None, "" or `pd.NA` marks the others.

    Images are arrays or tensors shaped `[count, height, width]`, with or without an axis of 1 or 3 channels, first
    or last. The parameters are `aatmatch train`'s flags, and None leaves one to the data and the device. `model` may
    also be a module or a `Backbone`, which is copied. `settings` takes any other setting by its dotted key.

    After `fit`, `classes_` holds the labels, `model_` the trained model and `summary_` the facts of the run.
    `n_features_in_` is `X.shape[1]`, as scikit-learn counts it. With a pretrained network, `estimated_error_` has
    `value`, `low` and `high`, and `doubtful_labels_` maps rows of X, the worst first, to the class they look like.
    """

    _width: int | None = None
    """Of the training images, if they had no axis of channels."""

    def __init__(
        self,
        *,
        method: str | None = None,
        model: str | nn.Module | Backbone | None = None,
        steps: int | None = None,
        minutes: float | None = None,
        batch_size: int | None = None,
        mu: int | None = None,
        lr: float | None = None,
        image_size: int | None = None,
        backend: str | None = None,
        device: str = "auto",
        settings: Mapping[str, Any] | None = None,
        random_state: int | np.random.RandomState | None = None,
        verbose: bool = False,
    ) -> None:
        self.method = method
        self.model = model
        self.steps = steps
        self.minutes = minutes
        self.batch_size = batch_size
        self.mu = mu
        self.lr = lr
        self.image_size = image_size
        self.backend = backend
        self.device = device
        self.settings = settings
        self.random_state = random_state
        self.verbose = verbose

    def fit(self, X: Any, y: Any) -> Self:
        config = self._config()
        labels, labeled = read_labels(y)
        images, (classes, numbers) = _images(X, {3, 4}), number_classes(labels)
        names = find_classes(map(str, classes), order=[str(label) for label in classes])
        targets = np.full(len(labeled), UNLABELED)
        targets[labeled] = numbers
        listing = arrays.list_arrays({"train": (images, targets)})
        named = [None if target == UNLABELED else names[target] for target in targets.tolist()]
        source = Source(replace(listing, labels={"train": named}, class_order=names))

        network = as_backbone(self.model, in_place=False) if isinstance(self.model, nn.Module | Backbone) else None
        trainer = Trainer(config, source, network, quiet=not self.verbose)
        try:
            self.summary_ = trainer.fit()
        except Interrupted as stop:
            # A search takes any `Exception` for a failed fit, and goes on. The process's own handler comes first.
            signal.raise_signal(stop.signal)
            raise KeyboardInterrupt() if stop.signal == signal.SIGINT else SystemExit(128 + stop.signal) from None
        self.n_features_in_, self._width = images.shape[1], images.shape[2] if images.ndim == 3 else None
        self.classes_, self.config_, self.model_ = classes, trainer.config, trainer.model
        rows = {trainer.setup.pool.images.name(row): row for row in np.flatnonzero(labeled).tolist()}
        self.estimated_error_ = self.summary_.estimated_error
        self.doubtful_labels_ = {
            rows[doubt.path]: classes[names.index(doubt.looks_like)] for doubt in self.summary_.doubtful_labels or ()
        }
        self.model_.classifier.cpu()  # So that a pickle opens on a machine with no GPU.
        return self

    def predict_proba(self, X: Any) -> NDArray[np.float32]:
        """A row for each image, and a column for each of `classes_`."""
        return torch.cat(list(stream_probabilities(*self._prepared(X)))).numpy()

    def strangeness(self, X: Any) -> NDArray[np.float32]:
        """For each image. Higher is less like any labeled one."""
        classifier, images = self._prepared(X)
        if self.model_.exemplars is None:
            raise InputError("Strangeness needs a pretrained network with a fitted head.")
        return strangeness(embed(classifier, images), self.model_.exemplars).numpy()

    def _prepared(self, X: Any) -> tuple[Classifier, Images]:
        check_is_fitted(self)
        format = self.model_.format
        pixels = _images(X, {1, 3, 4} - {self._width}, colour=format.channels == 3)
        images = arrays.prepare_array(arrays.channels_last(pixels, self.config_.data.channel_axis), format)
        device, classifier = find_device(self.device), self.model_.classifier
        if device.type != "cpu":
            classifier = copy.deepcopy(classifier).to(device)
        return classifier, images

    def predict(self, X: Any) -> NDArray[Any]:
        best = self.predict_proba(X).argmax(axis=1)
        return self.classes_[best]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The accuracy on the images that have a label, so that cross-validation can take the same `y` as `fit`."""
        labels, labeled = read_labels(y)
        predictions = self.predict(X)
        if len(labeled) != len(predictions) or not labeled.any():
            raise InputError(f"y must have an entry for each of the {len(predictions)} images, and not only -1.")
        weights = None if sample_weight is None else arrays.as_array(sample_weight)[labeled]
        return float(np.average(predictions[labeled] == labels, weights=weights))

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "model_" in state and "legacy" not in vars(self.model_.format):  # Version 0.1.0 pickled it.
            self.model_ = replace(self.model_, format=replace(self.model_.format, legacy=True))
            self.summary_ = self.summary_.model_validate(vars(self.summary_))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array, tags.input_tags.three_d_array = False, True
        return tags

    def _config(self) -> Config:
        flags = self.get_params(deep=False)
        del flags["verbose"]
        seed = flags.pop("random_state")
        if not isinstance(seed, Integral):
            seed = check_random_state(seed).randint(2**31)
        if isinstance(self.model, nn.Module | Backbone):
            del flags["model"]
        return Config(IN_MEMORY, seed=int(seed), **flags)


def _images(X: Any, channel_counts: Collection[int], *, colour: bool = False) -> NDArray[Any]:
    """Refuses what could be one image, whose rows or channels would be taken for so many grey images."""
    if issparse(X):
        raise InputError("Sparse input is not supported. Pass an array of images.")
    if isinstance(X, torch.utils.data.Dataset | torch.utils.data.DataLoader):
        raise InputError("The estimator takes arrays. Give a torch data set to Trainer, through data.from_torch.")
    images = arrays.as_array(X)
    if images.ndim == 3:
        count, height, width = images.shape
        if (width in channel_counts and min(count, height) >= 8) or (count == 3 and colour):
            raise InputError(
                f"The shape {list(images.shape)} looks like one image. Pass X[None] if it is, "
                f"and X[..., None] if it is {count:,} grey images."
            )
    return images
