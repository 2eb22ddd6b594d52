"""A network made to learn quickly, after the ideas of airbench (Jordan, 2024)."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from aatmatch_fast.data.image_set import Images, spread
from aatmatch_fast.models.classifier import Classifier
from aatmatch_fast.models.layers import MaxPool, NormAct, conv3x3

_PATCH = 2
_NOISE = 0.01
"""Added to each variance of the patches, so that no direction is magnified more than tenfold."""
_SAMPLED_PIXELS, _SAMPLED_IMAGES = 1 << 19, 32
_HEAD_WIDTH = 16
"""The features are scaled as if there were this many, so that the head stands the hidden layers' rate."""


class Whitening(nn.Module):
    """A fixed convolution that gives each patch's principal components, at a variance of about 1."""

    weight: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.register_buffer("weight", torch.eye(channels * _PATCH**2).view(-1, channels, _PATCH, _PATCH))

    def forward(self, images: Tensor) -> Tensor:
        return F.conv2d(images, self.weight, padding=_padding(images))

    def fit(self, batches: Iterable[Tensor]) -> None:
        """To batches of normalised images."""
        moments, count = torch.zeros(len(self.weight), len(self.weight), dtype=torch.float64), 0
        for images in batches:
            patches = F.unfold(images.double(), _PATCH, padding=_padding(images)).transpose(1, 2).flatten(0, 1)
            moments, count = moments + patches.T @ patches, count + len(patches)
        variances, components = torch.linalg.eigh(moments / count)
        self.weight.copy_((components / (variances + _NOISE).sqrt()).T.reshape(self.weight.shape))


class Swift(nn.Module):
    """A whitening stem, then a 3×3 convolution for each (width, whether it is pooled), a global maximum and a head.

    A convolution starts by passing its input on in its first channels. Pooling comes before the norm, which then has
    a quarter of the work.
    """

    def __init__(self, classes: int, channels: int, layers: Sequence[tuple[int, bool]]) -> None:
        super().__init__()
        self.stem = Whitening(channels)
        self.layers = nn.Sequential()
        features = len(self.stem.weight)
        for width, pooled in layers:
            convolution = conv3x3(features, width)
            nn.init.dirac_(convolution.weight[:features])
            self.layers.extend([convolution, *[MaxPool()] * pooled, NormAct(width)])
            features = width
        self.head = nn.Linear(features, classes)
        nn.init.zeros_(self.head.bias)

    def forward(self, images: Tensor) -> Tensor:
        # Pooled with the channels last, so that the gradient comes back in that layout.
        features = self.layers(self.stem(images)).permute(0, 2, 3, 1).amax((1, 2))
        return self.head(features * (_HEAD_WIDTH / self.head.in_features))


def whiten(classifier: Classifier, images: Images) -> None:
    """Fit the stem of a new `Swift` to a fixed sample of the images."""
    assert isinstance(classifier.network, Swift)
    rows = spread(len(images), max(_SAMPLED_IMAGES, _SAMPLED_PIXELS // (images.format.height * images.format.width)))
    parts = (torch.tensor(images.read(part)) for part in np.array_split(rows, min(len(rows), _SAMPLED_IMAGES)))
    classifier.network.stem.fit(classifier.normalised(part.permute(0, 3, 1, 2) / 255) for part in parts)


def _padding(images: Tensor) -> tuple[int, int]:
    """None, unless a side is shorter than a patch."""
    return int(images.shape[2] < _PATCH), int(images.shape[3] < _PATCH)
