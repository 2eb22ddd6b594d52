"""Switch a plain network to the fused kernels."""

from collections.abc import Iterable
from itertools import groupby
from typing import cast, get_args

from torch import Tensor, nn

from aatmatch_fast.config.model import Fusion, ModelSettings
from aatmatch_fast.errors import InputError, unknown
from aatmatch_fast.models import NETWORKS
from aatmatch_fast.models.layers import MaxPool, NormAct
from aatmatch_fast.models.wide_resnet import ResidualBlock, WideResNet
from aatmatch_fast.ops import conv
from aatmatch_fast.ops.max_pool import max_pool
from aatmatch_fast.ops.norm_act import norm_act

_LEVELS = [level for level in get_args(Fusion) if level != "none"]
_INSTEAD = 'Set model.fusion = "norm".'


def fuse(network: nn.Module, level: Fusion) -> nn.Module:
    """Switch `network` to the fused kernels in place, and return it. Its parameters and keys stay the same.

    "norm" fuses every `NormAct` and `MaxPool`, and a Wide ResNet's residual sums. "conv" also moves the norms and sums
    into the convolutions of its blocks of up to 128 channels, and "auto" does so in each pass that can. Subclasses are
    left as they are.
    """
    if level not in _LEVELS:
        raise unknown("fusion", level, _LEVELS)
    wide = [cast(WideResNet, m) for m in network.modules() if type(m) in (WideResNet, FusedWideResNet)]
    if level == "conv" and not any(_has_kernels(block) for module in wide for block in module.blocks):
        raise InputError(f"Fused convolutions need a Wide ResNet with 32, 64 or 128 channels. {_INSTEAD}")
    classes: dict[type, type] = {NormAct: FusedNormAct, MaxPool: FusedMaxPool, WideResNet: FusedWideResNet}
    for module in network.modules():
        module.__class__ = classes.get(type(module), type(module))
        if type(module) is FusedWideResNet:
            module.level = level
    return network


def is_fused(settings: ModelSettings) -> bool:
    """Whether the fast backend fuses this run's network."""
    return settings.name in NETWORKS and settings.fusion != "none"


def fuse_built_in(network: nn.Module, settings: ModelSettings) -> None:
    if is_fused(settings):
        fuse(network, settings.fusion)


def autocast_weights(network: nn.Module) -> list[Tensor]:
    """The parameters of a built-in network that its passes cast to their precision."""
    layers = [layer for layer in network.modules() if type(layer) in (nn.Conv2d, nn.Linear)]
    return [weight for layer in layers for weight in layer.parameters()]


class FusedNormAct(NormAct):
    def forward(self, x: Tensor) -> Tensor:
        return norm_act(x, self, self.slope)[0]


class FusedMaxPool(MaxPool):
    def forward(self, x: Tensor) -> Tensor:
        return max_pool(x)


class FusedWideResNet(WideResNet):
    """A run of blocks is one chain of fused convolutions, or else each leaves its residual sum to the next norm."""

    level: Fusion = "norm"

    def forward(self, images: Tensor) -> Tensor:
        x, residual, moments = self.stem(images), None, None
        obstacle = conv.obstacle(x.device, x.dtype)
        if obstacle and self.level == "conv":
            raise InputError(f"The convolutions cannot be fused: {obstacle}. {_INSTEAD}")
        chains = self.level != "norm" and not obstacle
        for chained, blocks in groupby(
            cast(Iterable[ResidualBlock], self.blocks), lambda b: chains and _has_kernels(b)
        ):
            if chained:
                x, moments = conv.conv_chain(x if residual is None else x + residual, list(map(layers_of, blocks)))
                residual = None
                continue
            for block in blocks:
                activated, x = norm_act(x, block.norm1, block.norm1.slope, residual, moments)
                residual = x if block.shortcut is None else block.shortcut(activated)
                x, moments = block.conv2(block.norm2(block.conv1(activated))), None
        activated, _ = norm_act(x, self.norm, self.norm.slope, residual, moments)
        # Pooled with the channels last, so that the gradient comes back in that layout.
        return self.head(activated.permute(0, 2, 3, 1).mean((1, 2)))


def layers_of(block: ResidualBlock) -> tuple[conv.Layer, conv.Layer]:
    shortcut = None if block.shortcut is None else block.shortcut.weight
    first = conv.Layer(block.norm1, block.norm1.slope, block.conv1.weight, block.conv1.stride[0], shortcut)
    return first, conv.Layer(block.norm2, block.norm2.slope, block.conv2.weight)


def _has_kernels(block: nn.Module) -> bool:
    if not isinstance(block, ResidualBlock):
        return False
    return all((c.in_channels, c.out_channels, c.stride[0]) in conv.SHAPES for c in (block.conv1, block.conv2))
