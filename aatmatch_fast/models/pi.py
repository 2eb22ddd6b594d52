"""The two networks that the Π model is known by."""

from torch import Tensor, nn

from aatmatch_fast.models.layers import NormAct, conv3x3, initialise


class GaussianNoise(nn.Module):
    """Adds noise in training, and nothing in evaluation."""

    def __init__(self, deviation: float) -> None:
        super().__init__()
        self.deviation = deviation

    def forward(self, x: Tensor) -> Tensor:
        return x.add(x.new_empty(x.shape).normal_(), alpha=self.deviation) if self.training else x


def tutorial_network(classes: int, channels: int) -> nn.Module:
    """Six convolutions and a dense layer, with dropout and no norm layers, initialised as Keras does."""
    network = nn.Sequential()
    for width in (32, 64, 128):
        network.extend([nn.Conv2d(channels, width, 3, padding=1), nn.ReLU()])
        network.extend([nn.Conv2d(width, width, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Dropout(0.2)])
        channels = width
    # A 32 × 32 image is already 4 × 4 here. The pooling lets other sizes in.
    network.extend([nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(16 * channels, 512), nn.ReLU()])
    network.extend([nn.Dropout(0.5), nn.Linear(512, classes)])
    for name, parameter in network.named_parameters():
        (nn.init.zeros_ if name.endswith("bias") else nn.init.xavier_uniform_)(parameter)
    return network


def laine_network(classes: int, channels: int) -> nn.Module:
    """Laine and Aila's 13 layers, with ordinary batch norm. Images must be at least 12 pixels wide."""
    network = nn.Sequential(GaussianNoise(0.15))
    for width in (128, 256):
        for _ in range(3):
            network.extend([conv3x3(channels, width), NormAct(width)])
            channels = width
        network.extend([nn.MaxPool2d(2), nn.Dropout(0.5)])
    for width, side in ((512, 3), (256, 1), (128, 1)):
        network.extend([nn.Conv2d(channels, width, side, bias=False), NormAct(width)])
        channels = width
    network.extend([nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, classes)])
    initialise(network)
    return network
