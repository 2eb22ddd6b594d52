"""The networks, by name. Nothing outside this package asks what kind a network is."""

import os
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter
from torch import nn

from aatmatch_fast.config.layers import anchor
from aatmatch_fast.config.model import ModelSettings
from aatmatch_fast.data.image_set import ImageFormat
from aatmatch_fast.errors import InputError, unknown
from aatmatch_fast.models.backbone import CUSTOM, Backbone
from aatmatch_fast.models.pi import laine_network, tutorial_network
from aatmatch_fast.models.published import DINOV2, HUB, REGISTRY, Architecture, dinov2, published
from aatmatch_fast.models.small import plain_network
from aatmatch_fast.models.swift import Swift, whiten
from aatmatch_fast.models.wide_resnet import WideResNet

_SWIFTS = {
    "swift": [(32, True), (64, True), (128, True), (160, False)],
    **{f"swift-{k}": [(k * width, pooled) for width in (32, 64, 128) for pooled in (True, False)] for k in (2, 4)},
}
NETWORKS: dict[str, Callable[[int, int], nn.Module]] = {
    **{name: partial(Swift, layers=layers) for name, layers in _SWIFTS.items()},
    "tiny": partial(plain_network, layers=[(16, 1), (32, 2), (32, 1), (64, 2)]),
    "small": partial(plain_network, layers=[(32, 2), (32, 1), (64, 2), (64, 1), (128, 2)]),
    "wrn-28-2": partial(WideResNet, width=2),
    "wrn-28-8": partial(WideResNet, width=8),
    "pi-tutorial": tutorial_network,
    "pi-laine": laine_network,
}
"""The built-in ones. Each takes the number of classes and of input channels."""

_CHOICES = [*NETWORKS, f"{REGISTRY}NAME", f"{HUB}OWNER/NAME", "FOLDER"]


def find(settings: ModelSettings) -> Backbone:
    name = str(settings.name)
    if name == CUSTOM:
        raise InputError("This run trains a module of your own. In Python, pass one to Trainer.")
    if settings.weights is not None and (name in NETWORKS or not settings.pretrained):
        raise InputError(f"--weights are for a pretrained network. Name theirs too, as --model {REGISTRY}NAME.")
    if name in _SWIFTS:
        return Backbone(name, partial(build, name), adapt=whiten, recipe="swift")
    if name in NETWORKS:
        return Backbone(name, partial(build, name))
    if not name.startswith((REGISTRY, HUB)) and not Path(name).is_dir():
        raise unknown("model", name, _CHOICES)
    if settings.weights is not None and not Path(settings.weights).is_file():
        raise InputError(f"The weights {settings.weights} are not a file.")
    if name == DINOV2 and settings.pretrained:
        return dinov2(settings.weights)
    return published(name, settings.weights, settings.pretrained)


def build(name: str, classes: int, format: ImageFormat, architecture: Mapping[str, Any] | None = None) -> nn.Module:
    """A network with random weights, from what a model file stores."""
    if architecture is not None:
        return TypeAdapter(Architecture).validate_python(architecture).build(classes, format)
    if name.startswith(REGISTRY):
        return Architecture.of(name.removeprefix(REGISTRY)).build(classes, format)
    if name not in NETWORKS:
        raise unknown("model", name, _CHOICES)
    return NETWORKS[name](classes, format.channels)


def anchored(name: Any, folder: Path) -> Any:
    """A folder's path made absolute, and any other name as it is."""
    if isinstance(name, str) and (name in (*NETWORKS, CUSTOM) or name.startswith((REGISTRY, HUB))):
        return name
    is_path = isinstance(name, Path) or (isinstance(name, str) and ("/" in name or os.path.isdir(folder / name)))  # noqa: PTH112
    return anchor(name, folder) if is_path else name
