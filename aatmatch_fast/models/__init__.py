"""The networks, by name."""

from collections.abc import Callable
from functools import partial

from torch import nn

from aatmatch_fast.config.model import TIMM_PREFIX
from aatmatch_fast.data.image_set import ImageFormat
from aatmatch_fast.errors import unknown
from aatmatch_fast.models.pi import laine_network, tutorial_network
from aatmatch_fast.models.pretrained import timm_network
from aatmatch_fast.models.small import plain_network
from aatmatch_fast.models.wide_resnet import WideResNet

NETWORKS: dict[str, Callable[[int, int], nn.Module]] = {
    "tiny": partial(plain_network, layers=[(16, 1), (32, 2), (32, 1), (64, 2)]),
    "small": partial(plain_network, layers=[(32, 2), (32, 1), (64, 2), (64, 1), (128, 2)]),
    "wrn-28-2": partial(WideResNet, width=2),
    "wrn-28-8": partial(WideResNet, width=8),
    "pi-tutorial": tutorial_network,
    "pi-laine": laine_network,
}
"""Each takes the number of classes and of input channels."""


def build(name: str, classes: int, format: ImageFormat, *, pretrained: bool = False) -> nn.Module:
    if name.startswith(TIMM_PREFIX):
        return timm_network(name.removeprefix(TIMM_PREFIX), classes, format, pretrained)
    if name not in NETWORKS:
        raise unknown("model", name, [*NETWORKS, f"{TIMM_PREFIX}NAME"])
    return NETWORKS[name](classes, format.channels)
