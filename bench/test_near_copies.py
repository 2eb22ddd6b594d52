"""How many re-encoded and resized test images are found in the pool, what else is, and what the search costs."""

import io
import os
import tarfile
import time
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from aatmatch_fast import data
from aatmatch_fast.config.data import DataSettings
from aatmatch_fast.data import pixels
from aatmatch_fast.data.arrays import ArrayImages
from aatmatch_fast.data.image_set import spread
from aatmatch_fast.data.near_copies import near_copies
from bench.sizes import on_a_gpu

# A scale, and a JPEG quality or none.
CHANGES = {"JPEG 75": (1, 75), "JPEG 40": (1, 40), "half size": (0.5, None), "half size, JPEG 75": (0.5, 75)}


def changed(content, scale, quality):
    image, file = Image.open(io.BytesIO(content)), io.BytesIO()
    image = image.resize((round(image.width * scale), round(image.height * scale)))
    image.save(file, "JPEG", quality=quality) if quality else image.save(file, "PNG")
    return file.getvalue()


@pytest.mark.skipif("AATMATCH_TEST_DATA" not in os.environ, reason="AATMATCH_TEST_DATA names no folder of real images")
@pytest.mark.parametrize("name", ["eurosat", "clothing", "tiles", "cifar100", on_a_gpu("cifar10")])
def test_near_copies(name, record, tmp_path):
    folder = Path(os.environ["AATMATCH_TEST_DATA"]) / name
    for archive in folder.glob("*.tar.xz"):
        with tarfile.open(archive) as packed:
            packed.extractall(tmp_path, filter="data")
        folder = tmp_path / name
    began = time.process_time()
    source = data.Source.open(str(folder))
    dataset = source.decode(DataSettings(largest_side=64))
    loading = time.process_time() - began

    pool, test = (part.images.read(np.arange(len(part))) for part in (dataset.train, dataset.test))
    began = time.process_time()
    present = near_copies(ArrayImages(pool), ArrayImages(test))
    share = (time.process_time() - began) / loading

    rows, files, format = spread(len(test), 100), source.listing.images["test"], dataset.test.images.format
    hits = {}
    for change, how in CHANGES.items():
        copies = [pixels.prepare(pixels.decode(changed(files.data(row), *how), format), format) for row in rows]
        pairs = near_copies(ArrayImages(np.concatenate([copies, pool])), ArrayImages(test[rows]))
        hits[change] = int(np.sum(pairs[:, 0] == pairs[:, 1]))
    record(found=hits, flagged=f"{len(set(present[:, 1]))} of {len(pool):,}", share_of_loading=round(share, 3))
    assert hits["JPEG 75"] >= 90
