"""Starts a network's last layer as a nearest-mean classifier, so that the first pseudo-labels are good ones."""

from collections import defaultdict
from contextlib import ExitStack

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional as F

from aatmatch_fast.data.image_set import Images, ImageSet, spread
from aatmatch_fast.errors import InputError
from aatmatch_fast.inference.evaluation import classify
from aatmatch_fast.models.classifier import Classifier

_IMAGES_PER_CLASS = 8
_LOGIT_DEVIATION = 2.5
"""On the labeled images. Clear cases pass a threshold from the first step, and doubtful ones do not."""

Head = nn.Linear | nn.Conv2d


@torch.no_grad()
def start_from_class_means(classifier: Classifier, pool: ImageSet, classes: int) -> None:
    """Point each class's weights from the centre of all classes' features to the mean of its own."""
    members = [np.flatnonzero(pool.labels == label) for label in range(classes)]
    chosen = [rows[spread(len(rows), _IMAGES_PER_CLASS)] for rows in members]
    head, features = _head_and_features(classifier.eval(), pool.images, np.concatenate(chosen), classes)

    means = torch.stack([own.mean(0) for own in features.split([len(rows) for rows in chosen])])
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


def _head_and_features(
    classifier: Classifier, images: Images, rows: NDArray[np.int64], classes: int
) -> tuple[Head, Tensor]:
    """The last layer to run that has an output for each class, and its input, averaged over any positions."""
    seen: dict[Head, list[Tensor]] = defaultdict(list)

    def keep(layer: Head, inputs: tuple[Tensor, ...]) -> None:
        x = inputs[0].movedim(1, -1) if isinstance(layer, nn.Conv2d) else inputs[0]
        seen[layer].append(x.reshape(len(x), -1, x.shape[-1]).mean(1))

    with ExitStack() as hooks:
        for layer in classifier.modules():
            if _could_be_head(layer, classes):
                hooks.enter_context(layer.register_forward_pre_hook(keep))
        classify(classifier, images, rows)
    head = next(reversed(seen), None)
    if head is None or sum(map(len, seen[head])) != len(rows):
        raise InputError(
            'model.head = "class-means" needs a network that ends in a linear layer or a 1×1 convolution. '
            'Set it to "random".'
        )
    return head, torch.cat(seen[head])


def _could_be_head(layer: nn.Module, classes: int) -> bool:
    if isinstance(layer, nn.Conv2d):
        return layer.out_channels == classes and layer.kernel_size == (1, 1) and layer.groups == 1
    return isinstance(layer, nn.Linear) and layer.out_features == classes
