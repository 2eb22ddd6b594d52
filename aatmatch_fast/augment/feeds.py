"""Chooses the feed for a run."""

import math

import numpy as np
import torch

from aatmatch_fast.augment.batch import BatchLayout, Feed
from aatmatch_fast.augment.cursor import Cursor
from aatmatch_fast.augment.native import ResidentFeed, StreamedFeed
from aatmatch_fast.augment.plan import Plan
from aatmatch_fast.config.augment import AugmentSettings
from aatmatch_fast.data.image_set import UNLABELED, Images, ImageSet
from aatmatch_fast.errors import InputError
from aatmatch_fast.linux.memory import free_bytes

_RESIDENT_SHARE = 0.25  # Of the free memory. The rest is for the network, whose needs are not yet known.


def open_feed(
    pool: ImageSet,
    layout: BatchLayout,
    settings: AugmentSettings,
    *,
    seed: int,
    device: torch.device,
    channels_last: bool,
    rank: int = 0,
    ranks: int = 1,
) -> Feed:
    """The batches of one rank, which gets a contiguous and equal share of each stream.

    The labeled stream draws from the images of `pool` that have a label, and the other from all of them.
    """
    if not layout.unlabeled_views:  # Then no other image need be decoded.
        pool = pool.take(np.flatnonzero(pool.labels != UNLABELED))
    cursor = Cursor(Plan(pool, layout, settings, seed=seed, rank=rank, ranks=ranks), device)
    if settings.pipeline == "dali":
        return _open_dali(pool.images, cursor, channels_last)
    if settings.storage == "memory" or (settings.storage == "auto" and _fits(pool, cursor, ranks)):
        return ResidentFeed(pool.images, cursor, channels_last)
    return StreamedFeed(pool.images, cursor, channels_last, settings.scratch_folder)


def _open_dali(images: Images, cursor: Cursor, channels_last: bool) -> Feed:
    try:
        from aatmatch_fast.augment.dali import DaliFeed
    except ModuleNotFoundError as error:
        raise InputError(
            'The dali pipeline needs NVIDIA DALI. Run `pip install ".[dali]"` in the checkout, '
            "or use --pipeline native."
        ) from error
    return DaliFeed(images, cursor, channels_last)


def _fits(pool: ImageSet, cursor: Cursor, ranks: int) -> bool:
    copies = ranks if cursor.device.type == "cpu" else 1
    needed = copies * len(pool) * math.prod(cursor.plan.image_shape)
    return needed <= _RESIDENT_SHARE * free_bytes(cursor.device)
