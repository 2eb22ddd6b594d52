"""From a pool of images to each step's views: the plan, and the feeds that carry it out."""

from aatmatch_fast.augment.batch import Batch, BatchLayout, Feed, View
from aatmatch_fast.augment.feeds import open_feed

__all__ = ["Batch", "BatchLayout", "Feed", "View", "open_feed"]
