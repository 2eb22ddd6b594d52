"""Images, pools and feeds for the tests."""

import numpy as np
import torch
from PIL import Image

from aatmatch_fast.augment import BatchLayout, open_feed
from aatmatch_fast.augment.operations import MAGNITUDES
from aatmatch_fast.config.augment import AugmentSettings
from aatmatch_fast.data.arrays import ArrayImages
from aatmatch_fast.data.image_set import ImageSet
from aatmatch_fast.ops.views import VIEW_RECORD

NAMES = AugmentSettings().operations
LAYOUT = BatchLayout(4, ("weak",), 12, ("weak", "strong"))
CPU = torch.device("cpu")


def pictures(count, height=32, width=32, channels=3, seed=0):
    """Smooth shapes with grain, each channel in a range of levels of its own."""
    rng = np.random.default_rng(seed)
    coarse = rng.integers(0, 256, (count * channels, 4, 4), dtype=np.uint8)
    planes = np.stack([Image.fromarray(plane).resize((width, height)) for plane in coarse])
    planes = (planes + rng.normal(0, 8, planes.shape)) * rng.uniform(0.3, 1.2, (len(planes), 1, 1))
    planes = (planes + rng.uniform(-20, 60, (len(planes), 1, 1))).clip(0, 255).astype(np.uint8)
    return np.ascontiguousarray(planes.reshape(count, channels, height, width).transpose(0, 2, 3, 1))


def pool_of(images, classes=3):
    """Every fourth image has a label."""
    images = ArrayImages(images) if isinstance(images, np.ndarray) else images
    number = np.arange(len(images))
    return ImageSet(images, np.where(number % 4 == 0, number // 4 % classes, -1))


def every_magnitude(name, images):
    """A plan with one view for each magnitude of an operation."""
    records = np.zeros(MAGNITUDES, VIEW_RECORD)
    records["image"] = np.arange(MAGNITUDES) % images
    records["operations"][:, 1] = 1 + NAMES.index(name) * MAGNITUDES + np.arange(MAGNITUDES)
    return records


def feed_of(pool, layout=LAYOUT, *, device=CPU, channels_last=False, seed=0, rank=0, ranks=1, **settings):
    options = {"seed": seed, "device": device, "channels_last": channels_last, "rank": rank, "ranks": ranks}
    return open_feed(pool, layout, AugmentSettings(**settings), **options)


def batch_at(feed, step, device=CPU):
    feed.prepare(step)
    return feed.batch(torch.tensor(step, device=device))
