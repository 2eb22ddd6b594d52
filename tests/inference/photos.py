"""A user's folder that a small network learns in a few steps, and the command line to run on it."""

import sys
from unittest.mock import patch

import numpy as np

from aatmatch_fast import cli
from tests.data.samples import encode, noise, write

CLASSES = ("-1", "=SUM(A1)", "Café, <b>crème")


def photo(number, key):
    """Noise of some size, with one strong channel. A few are misleading, so that no model is always right."""
    pixels = noise(key, (12 + len(key) % 5, 16)) // 3
    pixels[..., (number + key.endswith("7.png")) % 3] += 150
    return encode(pixels)


def write_photos(root):
    files = {}
    for number, name in enumerate(CLASSES):
        paths = [f"train/{name}/{index}.png" for index in range(3)]
        paths += [f"test/{name}/{index}.png" for index in range(10)]
        paths += [f"unlabeled/{number}-{index}.png" for index in range(10)]
        files |= {path: photo(number, path) for path in paths}
    return write(root, files)


def stripes(labels):
    """Grey images whose stripes run across for an even label, and down for an odd one."""
    images = np.stack([noise(row)[..., 0] // 2 for row in range(len(labels))])
    for image, label in zip(images, labels, strict=True):
        (image.T if label % 2 else image)[::2] += 120
    return images


def aatmatch(*arguments):
    """Run the command in this process, and return its exit status."""
    with patch.object(sys, "argv", ["aatmatch", *map(str, arguments)]):
        try:
            cli.main()
        except SystemExit as end:
            return end.code
    return 0
