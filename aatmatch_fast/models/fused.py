"""Turn a plain network into one that runs on the fused kernels."""

from typing import Literal, cast

from torch import Tensor, nn

from aatmatch_fast.errors import InputError
from aatmatch_fast.models.layers import NormAct
from aatmatch_fast.models.wide_resnet import ResidualBlock, WideResNet
from aatmatch_fast.ops.norm_act import norm_act


class FusedNormAct(NormAct):
    def forward(self, x: Tensor) -> Tensor:
        return norm_act(x, self, self.slope)[0]


class FusedWideResNet(WideResNet):
    """Each block leaves its residual sum to the next norm, which has to read it anyway."""

    def forward(self, images: Tensor) -> Tensor:
        x, residual = self.stem(images), None
        for block in cast(list[ResidualBlock], self.blocks):
            activated, x = norm_act(x, block.norm1, block.norm1.slope, residual)
            residual = x if block.shortcut is None else block.shortcut(activated)
            x = block.conv2(block.norm2(block.conv1(activated)))
        activated, _ = norm_act(x, self.norm, self.norm.slope, residual)
        # Pooled with the channels last, so that the gradient comes back in that layout.
        return self.head(activated.permute(0, 2, 3, 1).mean((1, 2)))


def fuse(network: nn.Module, level: Literal["norm", "conv"]) -> nn.Module:
    """Switch `network` to the fused kernels in place, and return it."""
    if level != "norm":
        raise InputError(f"model.fusion = {level!r} is not available; use 'norm'")
    fused = {NormAct: FusedNormAct, WideResNet: FusedWideResNet}
    for module in network.modules():
        module.__class__ = fused.get(type(module), type(module))
    return network
