import shutil

import numpy as np
import pytest

from aatmatch_fast.data import describe, fingerprint, from_arrays, pixel_statistics
from aatmatch_fast.data.arrays import ArrayImages
from tests.data.samples import load, noise, write

FILES = ["a/1.png", "b/1.png", "b/2.png", "test/a/1.png"]


@pytest.mark.parametrize(
    ("change", "aspects"),
    [
        (lambda root: (root / "b/2.png").rename(root / "b/3.png"), set()),
        (lambda root: write(root, {"b/2.png": noise("new")}), {"training images"}),
        (lambda root: (root / "b/1.png").rename(root / "a/2.png"), {"training labels"}),
        (lambda root: (root / "b").rename(root / "c"), {"classes"}),
        (lambda root: (root / "test/a").rename(root / "test/b"), {"test set"}),
        (lambda root: write(root, ["val/a/1.png"]), {"validation set"}),
    ],
)
def test_the_fingerprint_says_what_changed(tmp_path, change, aspects):
    before = fingerprint(load(write(tmp_path / "first", FILES)))
    change(shutil.copytree(tmp_path / "first", tmp_path / "moved"))
    after = fingerprint(load(tmp_path / "moved"))
    assert {aspect for aspect in before if before[aspect] != after[aspect]} == aspects


def test_pixel_statistics():
    images = np.stack([noise(index) for index in range(100)]) // np.array([1, 4, 1], np.uint8)
    images[..., 2] = 9
    mean, deviation = pixel_statistics(ArrayImages(images))
    assert mean == pytest.approx((images / 255).mean(axis=(0, 1, 2)))
    assert deviation == pytest.approx([*(images / 255).std(axis=(0, 1, 2))[:2], 1 / 255])


def test_describe():
    images = np.zeros((4, 8, 12), np.uint8)
    dataset = from_arrays(images, ["cat", "dog", "dog", "dog"], images[:1], ["cat"])
    assert describe(dataset, np.array([0, 1, 2])) == [
        "2 classes, with their labels: cat (1), dog (2)",
        "Images: 3 labeled, 1 unlabeled, 1 test",
        "Format: 12 × 8 pixels, 1 channel",
    ]
