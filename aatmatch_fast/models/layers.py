"""The layers and the initialisation that the built-in networks share."""

from torch import Tensor, nn
from torch.nn import functional as F


class NormAct(nn.BatchNorm2d):
    """Batch norm, then leaky ReLU."""

    def __init__(self, channels: int, slope: float = 0.1) -> None:
        super().__init__(channels)
        self.slope = slope

    def forward(self, x: Tensor) -> Tensor:
        return F.leaky_relu(super().forward(x), self.slope, inplace=True)


class MaxPool(nn.Module):
    """The maximum of each 2×2 window, and of what is left at an odd edge."""

    def forward(self, x: Tensor) -> Tensor:
        return F.max_pool2d(x, 2, ceil_mode=True)


def conv3x3(inputs: int, outputs: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)


def initialise(network: nn.Module) -> None:
    """Kaiming normal (fan-out) for convolutions and Xavier normal for linear layers, as FixMatch has."""
    for module in network.modules():
        if isinstance(module, nn.Conv2d):
            nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="leaky_relu")
        elif isinstance(module, nn.Linear):
            nn.init.xavier_normal_(module.weight)
            nn.init.zeros_(module.bias)
