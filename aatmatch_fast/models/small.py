"""Plain convolutional networks that train in minutes on a CPU."""

from collections.abc import Sequence

from torch import nn

from aatmatch_fast.models.layers import NormAct, conv3x3, initialise


def plain_network(classes: int, channels: int, layers: Sequence[tuple[int, int]]) -> nn.Module:
    """A 3×3 convolution for each (width, stride), then a global average and a linear layer."""
    network = nn.Sequential()
    for width, stride in layers:
        network.extend([conv3x3(channels, width, stride), NormAct(width)])
        channels = width
    network.extend([nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, classes)])
    initialise(network)
    return network
