"""Distribution alignment, which ReMixMatch introduced."""

import torch
from torch import Tensor, nn

from aatmatch_fast.methods.context import Context
from aatmatch_fast.methods.targets import TINY, normalised


class Alignment(nn.Module):
    """Rescales predictions so that their average follows the classes' frequencies, `prior`.

    With a `strength` under 1 the aim is a mixture, in which the rest is the average as it stands.
    """

    prior: Tensor
    recent: Tensor
    """The mean prediction of each of the last `window` batches."""

    def __init__(self, prior: Tensor, window: int, strength: float = 1.0) -> None:
        super().__init__()
        self.strength = strength
        self.register_buffer("prior", prior)
        self.register_buffer("recent", torch.zeros(window, len(prior)))

    def forward(self, probabilities: Tensor, context: Context) -> Tensor:
        """Normalize(q · p(y) / p̃(y)). The window's sum stands for p̃, so its empty slots count for nothing."""
        remember(self.recent, context.ranks.gather(probabilities).mean(0), context.step)
        total, aim = self.recent.sum(0), self.prior
        if self.strength < 1:
            aim = normalised(total).lerp(normalised(aim), self.strength)
        return normalised(probabilities * aim / total.clamp(min=TINY))


def remember(ring: Tensor, entry: Tensor, step: Tensor) -> None:
    """Write this step's entry over the ring's oldest."""
    ring.index_copy_(0, (step % len(ring))[None], entry[None])
