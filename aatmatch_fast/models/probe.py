"""A pretrained body, a readout of what it sees, and one linear head."""

from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from aatmatch_fast.config.data import LARGEST_SIDE
from aatmatch_fast.errors import InputError


@dataclass(frozen=True)
class Readout:
    """Where a body's features are. With the number of classes, it gives a `Probe` its shape."""

    widths: tuple[int, ...]
    """Of each part: the body's own summary of the image, then any statistics over its patches."""
    layer: str | None = None
    """The layer whose input is the only part, in a body that is not timm's."""
    side: int | None = None
    """The square that images are resized to for the body. Small images so stay small in the pool and in its views."""
    int8: bool = False
    """Whether the body's linear layers may run on integers, where that is the fastest precision."""

    def __post_init__(self) -> None:
        if not 8 <= (self.side or 8) <= LARGEST_SIDE:
            raise ValueError(f"a probe's side is from 8 to {LARGEST_SIDE}")


class Probe(nn.Module):
    """Maps normalised images to logits. Each part of the features is centred and scaled to length 1 for the head."""

    centre: Tensor

    def __init__(self, body: nn.Module, readout: Readout, classes: int) -> None:
        super().__init__()
        self.body = body
        self.readout = readout
        self.register_buffer("centre", torch.zeros(sum(readout.widths)))
        self.head = nn.Linear(sum(readout.widths), classes)

    def forward(self, images: Tensor) -> Tensor:
        return self.logits(self.features(images))

    def features(self, images: Tensor) -> Tensor:
        """The parts side by side, in float32. They depend on the body alone."""
        if self.readout.side is not None:
            images = _resized(images, self.readout.side)
        if self.readout.layer is None:
            return torch.cat(_timm_parts(self.body, images), 1)
        return _input_of(self.readout.layer, self.body, images)

    def logits(self, features: Tensor) -> Tensor:
        kind = features.device.type
        # In bfloat16, close logits would tie. The test keeps autocast out of an exported graph.
        with torch.autocast(kind, enabled=False) if torch.is_autocast_enabled(kind) else nullcontext():
            return self.head(unit_parts(features, self.centre, self.readout.widths))

    @torch.no_grad()
    def set_head(self, centre: Tensor, weight: Tensor, bias: Tensor) -> None:
        self.centre.copy_(centre)
        self.head.weight.copy_(weight)
        self.head.bias.copy_(bias)


def unit_parts(features: Tensor, centre: Tensor, widths: tuple[int, ...]) -> Tensor:
    """What the head reads."""
    return torch.cat([F.normalize(part, dim=1) for part in (features - centre).split(list(widths), 1)], 1)


@torch.no_grad()
def find_readout(body: nn.Module, images: Tensor, side: int | None = None) -> Readout:
    """Learn where the features are from one pass over some normalised images. It leaves the body in eval mode."""
    body.eval()
    images = images if side is None else _resized(images, side)
    if hasattr(body, "pretrained_cfg") and hasattr(body, "forward_head"):
        return Readout(tuple(part.shape[1] for part in _timm_parts(body, images)), side=side)
    ran: list[str] = []
    hooks = [
        layer.register_forward_pre_hook(lambda *_, name=name: ran.append(name))
        for name, layer in body.named_modules()
        if isinstance(layer, nn.Linear | nn.Conv2d)
    ]
    try:
        body(images)
    finally:
        for hook in hooks:
            hook.remove()
    if not ran or getattr(body.get_submodule(ran[-1]), "kernel_size", (1, 1)) != (1, 1):
        raise InputError("A pretrained module must end in a linear layer or a 1×1 convolution.")
    return Readout((_input_of(ran[-1], body, images).shape[1],), ran[-1], side)


def _resized(images: Tensor, side: int) -> Tensor:
    """Pillow's bicubic filter as two products, whose gradient is repeatable on a GPU and which any runtime exports."""
    down, across = (_filter(own, side, images) for own in images.shape[2:])
    return down @ images @ across.T


def _filter(own: int, side: int, like: Tensor) -> Tensor:
    """`[side, own]`: Keys's cubic with a = −1/2, widened where it shrinks."""
    new, old = (torch.arange(count, device=like.device, dtype=like.dtype) + 0.5 for count in (side, own))
    x = (new[:, None] * (own / side) - old).abs() / max(own / side, 1)
    weights = torch.where(x < 1, (1.5 * x - 2.5) * x * x + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2) * (x < 2)
    return weights / weights.sum(1, keepdim=True)


def _timm_parts(body: Any, images: Tensor) -> list[Tensor]:
    maps = body.forward_features(images)
    summary = body.forward_head(maps, pre_logits=True).float().flatten(1)
    if not isinstance(maps, Tensor) or maps.ndim < 3:  # A few networks have several branches, or pool early.
        return [summary]
    channels_last = maps.ndim == 3 or getattr(body, "output_fmt", "NCHW") == "NHWC"
    prefix = getattr(body, "num_prefix_tokens", 0) if maps.ndim == 3 else 0
    patches = _positions(maps.float(), channels_last)[:, prefix:]
    # Without a class token, the summary is made from the mean.
    return [summary, *[patches.mean(1)] * bool(prefix), patches.amax(1)]


def _input_of(name: str, body: nn.Module, images: Tensor) -> Tensor:
    """What a layer is given the last time that it runs, averaged over any positions."""
    layer = body.get_submodule(name)
    inputs: list[Tensor] = []
    with layer.register_forward_pre_hook(lambda _, given: inputs.append(given[0])):
        body(images)
    return head_input(layer, inputs[-1].float())


def head_input(head: nn.Module, x: Tensor) -> Tensor:
    """A linear layer's or a convolution's input as `[rows, features]`, averaged over any positions."""
    return x if x.ndim == 2 else _positions(x, isinstance(head, nn.Linear)).mean(1)


def _positions(maps: Tensor, channels_last: bool) -> Tensor:
    """`[rows, positions, channels]`."""
    return (maps if channels_last else maps.movedim(1, -1)).unsqueeze(1).flatten(1, -2)
