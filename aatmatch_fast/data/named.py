"""The data sets that are known by name."""

import sys
from contextlib import redirect_stderr
from http.client import HTTPException
from io import StringIO
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aatmatch_fast.data.arrays import list_arrays, prepare_array
from aatmatch_fast.data.image_set import ImageFormat
from aatmatch_fast.data.listing import Listing
from aatmatch_fast.errors import InputError

NAMES = ("digits", "cifar10", "cifar100", "svhn")

# The network halves its input more often than the scans' own 8 pixels allow.
_DIGITS_FORMAT = ImageFormat(16, 16, 1, window=(0, 16))


def list_named(name: str) -> Listing[NDArray[Any]]:
    return _digits() if name == "digits" else _published(name)


def _digits() -> Listing[NDArray[Any]]:
    from sklearn.datasets import load_digits

    digits = load_digits()
    labels = digits.target
    images = prepare_array(digits.images[..., None], _DIGITS_FORMAT).read(np.arange(len(labels)))
    held_out = np.zeros(len(labels), bool)
    for digit in range(10):
        held_out[np.flatnonzero(labels == digit)[3::4]] = True
    return list_arrays({"train": (images[~held_out], labels[~held_out]), "test": (images[held_out], labels[held_out])})


def _published(name: str) -> Listing[NDArray[Any]]:
    """torchvision checks each file against its published checksum before it opens it."""
    import torch.hub
    from filelock import FileLock
    from torchvision import datasets

    root = Path(torch.hub.get_dir()) / "datasets"
    images: dict[str, NDArray[Any]] = {}
    labels: dict[str, Any] = {}
    progress = sys.stderr if sys.stderr.isatty() else StringIO()
    try:
        root.mkdir(parents=True, exist_ok=True)
        # The lock lets one rank download while the others wait.
        with FileLock(root / f"{name}.lock"), redirect_stderr(progress):
            for split in ("train", "test"):
                if name == "svhn":
                    part = datasets.SVHN(root, split, download=True)
                    classes, targets = [str(digit) for digit in range(10)], part.labels
                    images[split] = np.ascontiguousarray(part.data.transpose(0, 2, 3, 1))
                else:
                    cifar = datasets.CIFAR10 if name == "cifar10" else datasets.CIFAR100
                    part = cifar(root, split == "train", download=True)
                    classes, targets = part.classes, part.targets
                    images[split] = np.ascontiguousarray(part.data)
                labels[split] = [classes[target] for target in targets]
    except (OSError, RuntimeError, HTTPException) as error:
        raise InputError(
            f"Cannot download {name}: {error}. Check the connection, or put the official files in {root}."
        ) from error
    return Listing(images, labels, classes)
