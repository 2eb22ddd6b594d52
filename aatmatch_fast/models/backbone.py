"""All that the rest of the package must know about a network."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, get_args

import torch
from torch import Tensor, nn

from aatmatch_fast import torch_private
from aatmatch_fast.config.data import LARGEST_SIDE, Filter
from aatmatch_fast.data.image_set import ImageFormat, Images
from aatmatch_fast.errors import InputError, unknown
from aatmatch_fast.models.classifier import Classifier
from aatmatch_fast.models.probe import Probe, find_readout

CUSTOM = "custom"
"""The name of a module of the user's own."""

Builder = Callable[[int, ImageFormat], nn.Module]
"""Makes a network for a number of classes and a format of images."""


@dataclass(frozen=True)
class Backbone:
    name: str
    build: Builder
    """Needs no file and no download."""
    load: Builder | None = None
    """Gives the pretrained weights, if there are any."""
    normalisation: tuple[Sequence[float], Sequence[float]] | None = None
    """Each channel's mean and deviation. Without them the pool's are used."""
    resize: Filter = "bilinear"
    side: int | None = None
    """The size that it was trained at."""
    accepts: Callable[[int, int], bool] = lambda height, width: True
    stride: int = 16
    """The distance between the sides that are worth trying."""
    has_batch_norm: bool = True
    channels_last: bool = True
    """Whether that layout is known to be safe."""
    int8: bool = False
    """Whether its features are known to stand 8-bit integers."""
    architecture: Mapping[str, Any] | None = None
    """What a model file needs beside the name, to build it again."""
    adapt: Callable[[Classifier, Images], None] = lambda classifier, images: None
    """Sets those of a new network's weights that come from the training images."""
    recipe: str | None = None
    """The recipe that it is trained from scratch with, if it has one of its own."""

    @classmethod
    def from_module(
        cls,
        module: nn.Module,
        *,
        mean: Sequence[float],
        std: Sequence[float],
        side: int = 224,
        any_size: bool = True,
        resize: Filter = "bilinear",
    ) -> Self:
        """A pretrained module of your own, with one logit for each of your classes. Each run trains a copy.

        `mean` and `std` are its normalisation of pixels in [0, 1], `side` the size that it was trained at, and
        `resize` the filter. Turn `any_size` off if it takes no other size.
        """
        if len(mean) not in (1, 3) or len(std) != len(mean) or not all(0 < value <= 1 for value in std):
            raise InputError("mean and std need 1 or 3 values each, for pixels in [0, 1], and std must be above 0.")
        if not 8 <= side <= LARGEST_SIDE:
            raise InputError(f"side must be from 8 to {LARGEST_SIDE}, not {side}.")
        if resize not in get_args(Filter):
            raise unknown("filter", resize, get_args(Filter))

        def build(classes: int, format: ImageFormat) -> nn.Module:
            return copy.deepcopy(module)

        return cls(
            CUSTOM,
            build,
            load=build,
            normalisation=(mean, std),
            resize=resize,
            side=side,
            accepts=lambda height, width: any_size or height == width == side,
            has_batch_norm=has_batch_norm(module),
            channels_last=False,
        )

    @property
    def pretrained(self) -> bool:
        return self.load is not None

    def nearest_side(self, wanted: int) -> int:
        """The side of the smallest square from `wanted` up that it accepts, or else its own."""
        own = self.side or wanted
        sides = range(wanted + -wanted % self.stride, max(own, wanted + self.stride), self.stride)
        return next((side for side in sides if self.accepts(side, side)), own)

    def probe(
        self, classes: int, format: ImageFormat, side: int | None, *, pretrained: bool, int8: bool = False
    ) -> Probe:
        """The network as the body of a probe, for which images are resized to `side`."""
        assert self.normalisation is not None
        side = None if format.height == format.width == side else side
        body = (self.load if pretrained and self.load else self.build)(0, format.squared(side))
        shape = (1, max(len(self.normalisation[0]), format.channels), format.height, format.width)
        try:
            return Probe(body, replace(find_readout(body.cpu().float(), torch.zeros(shape), side), int8=int8), classes)
        except (RuntimeError, AssertionError) as error:
            raise InputError(f"The network cannot take images of shape {list(shape)}: {error}") from error

    def training_bytes(self, format: ImageFormat) -> tuple[int, int]:
        """The size of its weights, and of what it keeps of one image for the backward pass, in float32."""
        kept: dict[int, int] = {}

        def count(tensor: Tensor) -> Tensor:
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        channels = len(self.normalisation[0]) if self.normalisation else 1
        images = torch.zeros(2, max(channels, format.channels), format.height, format.width, requires_grad=True)
        with torch.random.fork_rng([]), torch.enable_grad():
            network = copy.deepcopy(self.build(2, format)).cpu().float().eval()
            with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
                network(images)
        weights = sum(kept.pop(parameter.data_ptr(), parameter.nbytes) for parameter in network.parameters())
        return weights, sum(kept.values()) // len(images)


def as_backbone(network: nn.Module | Backbone, *, in_place: bool) -> Backbone:
    """Of a bare module nothing is known, so it is trained as if from scratch."""
    if isinstance(network, Backbone):
        return network
    if not isinstance(network, nn.Module):
        raise InputError(f"A network must be an nn.Module or a Backbone, not a {type(network).__name__}.")
    module = network
    return Backbone(CUSTOM, lambda *_: module if in_place else copy.deepcopy(module), channels_last=False)


def has_batch_norm(network: nn.Module) -> bool:
    return any(isinstance(module, torch_private.BatchNorm) for module in network.modules())
