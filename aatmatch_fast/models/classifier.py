"""A network together with its normalisation."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


class Classifier(nn.Module):
    """Maps `[rows, channels, height, width]` pixels in [0, 1] to logits.

    Grey images broadcast against a colour mean, which is how they enter a pretrained network.
    """

    mean: Tensor
    deviation: Tensor

    def __init__(self, network: nn.Module, mean: Sequence[float], deviation: Sequence[float]) -> None:
        super().__init__()
        self.network = network
        # Constants: they stay out of the state dict, and so out of the momentum model's average.
        self.register_buffer("mean", torch.tensor(mean).view(-1, 1, 1), persistent=False)
        self.register_buffer("deviation", torch.tensor(deviation).view(-1, 1, 1), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        return self.network((images - self.mean) / self.deviation)

    def head(self) -> nn.Linear | None:
        """The last linear layer."""
        return next((layer for layer in reversed(list(self.modules())) if isinstance(layer, nn.Linear)), None)
