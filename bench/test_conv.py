"""Two residual blocks on the fused convolutions, against cuDNN's between the fused norms."""

import copy
from functools import partial

import pytest
import torch
from torch import nn

from aatmatch_fast import hardware
from aatmatch_fast.models.fused import fuse
from aatmatch_fast.models.layers import NormAct
from aatmatch_fast.models.wide_resnet import ResidualBlock, WideResNet
from aatmatch_fast.ops import conv


@pytest.mark.parametrize(
    ("channels", "images", "side"),
    [(32, 512, 32), (64, 512, 16), (128, 512, 8), (128, 512, 32), (32, 77, 28), (128, 77, 7), (64, 33, 112)],
)
def test_two_blocks(race, device, channels, images, side):
    """Forward and backward, with the norm that follows."""
    if obstacle := conv.obstacle(device, torch.bfloat16):
        pytest.skip(obstacle)
    network = WideResNet(10)
    network.stem, network.norm, network.head = nn.Identity(), NormAct(channels), nn.Identity()
    network.blocks = nn.Sequential(*(ResidualBlock(channels, channels, 1) for _ in range(2)))
    network.to(device, memory_format=torch.channels_last)
    x = torch.randn(images, side, side, channels, device=device).bfloat16().permute(0, 3, 1, 2)

    def both_ways(network):
        with torch.autocast(device.type, torch.bfloat16, cache_enabled=False):
            out = network(leaf := x.detach().requires_grad_())
        torch.autograd.grad(out, [leaf, *network.parameters()], out)
        return out.detach()

    rivals = {level: partial(both_ways, fuse(copy.deepcopy(network), level)) for level in ("conv", "norm")}
    with hardware.cudnn_tuned(deterministic=False):
        race(rivals, check=partial(torch.testing.assert_close, rtol=0.02, atol=0.02), graph=True)
