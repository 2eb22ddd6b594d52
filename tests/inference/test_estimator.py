import pickle

import numpy as np
import pytest
import torch
from sklearn.base import clone, is_classifier
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import cross_val_score
from torch import nn

from aatmatch_fast import AatMatchClassifier
from aatmatch_fast.errors import InputError
from tests.inference.photos import stripes

TRUTH = np.arange(40) % 2
IMAGES = stripes(TRUTH)
FEW = np.where(np.arange(40) % 10 < 2, TRUTH, -1)


def quick(**parameters):
    return AatMatchClassifier(**{"steps": 40, "batch_size": 4, "mu": 1, "random_state": 0} | parameters)


@pytest.fixture(scope="module")
def fitted():
    return quick().fit(IMAGES, FEW)


def test_it_learns_from_a_few_labels(fitted):
    probabilities = fitted.predict_proba(IMAGES)
    assert fitted.classes_.tolist() == [0, 1]
    assert (fitted.summary_.labeled, fitted.summary_.unlabeled) == (8, 32)
    assert probabilities.sum(axis=1) == pytest.approx(1)
    assert (fitted.predict(IMAGES) == probabilities.argmax(axis=1)).all()
    assert fitted.score(IMAGES, TRUTH) > 0.9


def test_score_skips_the_unlabeled_and_takes_weights(fitted):
    labels = fitted.predict(IMAGES[:3])
    assert fitted.score(IMAGES[:3], [labels[0], 1 - labels[1], -1], sample_weight=[3, 1, 9]) == 0.75


def test_tensors_and_floats_predict_the_same(fitted):
    assert (fitted.predict_proba(torch.tensor(IMAGES)[:, None] / 255) == fitted.predict_proba(IMAGES)).all()


def test_pickle(fitted):
    assert (pickle.loads(pickle.dumps(fitted)).predict_proba(IMAGES) == fitted.predict_proba(IMAGES)).all()


def test_clone_starts_afresh_and_the_seed_decides():
    first = quick(steps=2, device="cpu").fit(IMAGES, FEW)
    twin = clone(first)
    assert is_classifier(twin)
    with pytest.raises(NotFittedError):
        twin.predict(IMAGES)
    expected = first.predict_proba(IMAGES)
    assert (twin.fit(IMAGES, FEW).predict_proba(IMAGES) == expected).all()
    assert (twin.set_params(random_state=1).fit(IMAGES, FEW).predict_proba(IMAGES) != expected).any()


@pytest.mark.parametrize("container", [list, lambda labels: np.array(labels, object)])
@pytest.mark.parametrize("values", [("zebra", "ant"), (10, -5), (2.5, 0.5)])
def test_any_label_values(values, container):
    classifier = quick().fit(IMAGES, container([-1 if label < 0 else values[label] for label in FEW]))
    assert classifier.classes_.tolist() == sorted(values)
    assert classifier.score(IMAGES, [values[label] for label in TRUTH]) > 0.9


def test_a_module_is_copied_and_not_changed():
    network = nn.Sequential(nn.Conv2d(1, 8, 3), nn.ReLU(), nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(8, 2))
    before = network[0].weight.clone()
    classifier = quick(model=network, steps=2).fit(IMAGES, FEW)
    assert torch.equal(network[0].weight, before)
    assert not torch.equal(classifier.model_.classifier.network[0].weight, before)


def test_cross_validation():
    assert cross_val_score(quick(method="supervised"), IMAGES, FEW, cv=2, error_score="raise").min() >= 0.75


@pytest.mark.parametrize(
    ("parameters", "labels", "message"),
    [
        ({}, np.full(40, -1), "No training image has a label"),
        ({}, np.where(TRUTH, 7, -1), "Every label is 7"),
        ({}, np.where(FEW < 0, np.nan, FEW), "NaN"),
        ({}, FEW[:30], "one label for each image"),
        ({"steps": 0}, FEW, "train.steps"),
        ({"settings": {"method.taw": 0.5}}, FEW, "method.tau"),
    ],
)
def test_refusals(parameters, labels, message):
    with pytest.raises(InputError, match=message):
        quick(**parameters).fit(IMAGES, labels)


@pytest.mark.parametrize(
    ("parameters", "side"),
    [
        ({}, 300),
        ({"image_size": 12}, 12),
        ({"settings": {"data.largest_side": 20}}, 20),
        ({"settings": {"data.smallest_side": 320}}, 320),
    ],
)
def test_images_keep_their_size_unless_a_setting_says_otherwise(parameters, side):
    images = np.random.default_rng(0).integers(0, 256, (4, 300, 300), dtype=np.uint8)
    assert quick(steps=1, **parameters).fit(images, [0, 1, -1, -1]).model_.format.height == side
