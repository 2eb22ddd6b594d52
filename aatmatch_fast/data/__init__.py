"""Data sources, each read into one `Dataset`."""

from aatmatch_fast.data.changes import image_record
from aatmatch_fast.data.facts import describe, fingerprint, pixel_statistics
from aatmatch_fast.data.image_set import UNLABELED, Dataset, ImageFormat, Images, ImageSet
from aatmatch_fast.data.loading import Source, check_format, from_arrays, load, load_evaluation
from aatmatch_fast.data.outputs import mark_output
from aatmatch_fast.data.split import choose_labeled, hide_labels, split_text
from aatmatch_fast.data.torch_sets import from_torch

__all__ = [
    "UNLABELED",
    "Dataset",
    "ImageFormat",
    "ImageSet",
    "Images",
    "Source",
    "check_format",
    "choose_labeled",
    "describe",
    "fingerprint",
    "from_arrays",
    "from_torch",
    "hide_labels",
    "image_record",
    "load",
    "load_evaluation",
    "mark_output",
    "pixel_statistics",
    "split_text",
]
