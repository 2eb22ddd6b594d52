"""Starts a network's last layer as a nearest-mean classifier, so that the first pseudo-labels are good ones."""

from contextlib import ExitStack

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from aatmatch_fast.data.image_set import ImageSet, spread
from aatmatch_fast.errors import InputError
from aatmatch_fast.inference.evaluation import classify
from aatmatch_fast.models.classifier import Classifier, Head
from aatmatch_fast.models.probe import head_input

_IMAGES_PER_CLASS = 8
_LOGIT_DEVIATION = 2.5
"""On the labeled images. Clear cases pass a threshold from the first step, and doubtful ones do not."""


@torch.no_grad()
def start_from_class_means(classifier: Classifier, pool: ImageSet, classes: int) -> None:
    """Point each class's weights from the centre of all classes' features to the mean of its own."""
    members = [np.flatnonzero(pool.labels == label) for label in range(classes)]
    chosen = [rows[spread(len(rows), _IMAGES_PER_CLASS)] for rows in members]
    counts = [len(rows) for rows in chosen]
    seen: dict[Head, list[Tensor]] = {head: [] for head in classifier.heads()}
    with ExitStack() as hooks:
        for head in seen:
            hooks.enter_context(head.register_forward_pre_hook(lambda head, x: seen[head].append(head_input(head, *x))))
        classify(classifier.eval(), pool.images, np.concatenate(chosen))
    if not seen or any(sum(map(len, batches)) != sum(counts) for batches in seen.values()):
        raise InputError(
            'model.head = "class-means" needs a network that ends in a linear layer or a 1×1 convolution. '
            'Set it to "random".'
        )
    for head, batches in seen.items():
        _point_at_means(head, torch.cat(batches), counts)


def _point_at_means(head: Head, features: Tensor, counts: list[int]) -> None:
    means = torch.stack([own.mean(0) for own in features.split(counts)])
    centre = means.mean(0)
    weight = F.normalize(means - centre)
    if head.bias is None:  # Then the centre can only score 0 by lying at a right angle to every class's weights.
        axis = F.normalize(centre, dim=0)
        weight -= torch.outer(weight @ axis, axis)
    deviation = ((features - centre) @ weight.T).std()
    if deviation > 0:
        weight *= _LOGIT_DEVIATION / deviation
    head.weight.copy_(weight.view_as(head.weight))
    if head.bias is not None:
        head.bias.copy_(-weight @ centre)
