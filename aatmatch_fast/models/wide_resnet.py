"""The Wide ResNet of Zagoruyko and Komodakis (2016), with leaky ReLUs."""

from torch import Tensor, nn

from aatmatch_fast.models.layers import NormAct, conv3x3, initialise


class ResidualBlock(nn.Module):
    """Two pre-activated convolutions. A block that changes shape projects its activated input."""

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.norm1 = NormAct(inputs)
        self.conv1 = conv3x3(inputs, outputs, stride)
        self.norm2 = NormAct(outputs)
        self.conv2 = conv3x3(outputs, outputs)
        reshapes = inputs != outputs or stride != 1
        self.shortcut = nn.Conv2d(inputs, outputs, 1, stride, bias=False) if reshapes else None

    def forward(self, x: Tensor) -> Tensor:
        activated = self.norm1(x)
        residual = x if self.shortcut is None else self.shortcut(activated)
        return self.conv2(self.norm2(self.conv1(activated))) + residual


class WideResNet(nn.Module):
    """WRN-`depth`-`width`, for images of any size."""

    def __init__(self, classes: int, channels: int = 3, depth: int = 28, width: int = 2) -> None:
        super().__init__()
        features = 16
        self.stem = conv3x3(channels, features)
        self.blocks = nn.Sequential()
        for group in range(3):
            outputs = 16 * width * 2**group
            for block in range((depth - 4) // 6):
                self.blocks.append(ResidualBlock(features, outputs, 2 if group and not block else 1))
                features = outputs
        self.norm = NormAct(features)
        self.head = nn.Linear(features, classes)
        initialise(self)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.norm(self.blocks(self.stem(images))).mean((2, 3)))
