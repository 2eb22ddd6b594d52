"""Linear layers on 8-bit integers, for an x86 CPU without bfloat16."""

import copy
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from aatmatch_fast import torch_private
from aatmatch_fast.models.probe import Probe

VERSION = 1
"""Of the rounding, for the cache's keys."""
_LARGEST_WEIGHT = 63
"""AVX2 adds two products in 16 bits, which saturate if the weights take all 8."""
_GRAINS = (2, 5, 13, 37, 224)
_TWINS: WeakKeyDictionary[Probe, tuple[object, Probe]] = WeakKeyDictionary()
"""Each probe's last twin, with what it was made from. Making one takes as long as embedding ten images."""


def available(device: torch.device) -> bool:
    return device.type == "cpu" and torch.backends.cpu.get_cpu_capability().startswith("AVX")


@torch.no_grad()
def integer_twin(probe: Probe, shape: tuple[int, int, int]) -> Probe:
    """For normalised images of this `[channels, height, width]`. It shares all but the body's linear layers.

    They are scaled on made-up pictures, so that an image's features depend on no other image.
    """
    source = shape, [tensor.sum().item() for tensor in (*probe.body.parameters(), *probe.body.buffers())]
    if probe not in _TWINS or _TWINS[probe][0] != source:
        layers = {id(layer): _IntegerLinear(layer) for layer in probe.body.modules() if type(layer) is nn.Linear}
        twin = copy.deepcopy(probe, layers | {id(weight): weight for weight in probe.parameters()})
        twin.features(_mosaics(*shape))
        _TWINS[probe] = source, twin
    return _TWINS[probe][1]


class _IntegerLinear(nn.Module):
    """Each row of the input is rounded to 256 levels between its own extremes. The first input sets the scales."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias = layer.weight, layer.bias  # Some networks use these themselves, in float32.
        self._rounded = False

    def forward(self, x: Tensor) -> Tensor:
        if not self._rounded:
            self._round_weights(x.flatten(0, -2).double())
            self._rounded = True
        x = torch.addcmul(self._shift, x, self._stretch)
        low = x.amin(-1, keepdim=True)
        step = (x.amax(-1, keepdim=True) - low).clamp_(min=1e-12) / 255
        levels = x.mul_(1 / step).add_(0.5 - low / step).to(torch.uint8)
        sums = self._product(levels)
        return torch.addcmul(self._bias, sums, step, out=sums).addcmul_(low, self._totals)

    def _round_weights(self, rows: Tensor) -> None:
        """A few channels are far larger than the rest. So each is centred, and shares its range with its weights.

        The sharing is SmoothQuant's (Xiao and others, 2023).
        """
        weight, mean, deviation = self.weight.double(), rows.mean(0), rows.std(0, correction=0)
        ranges = (deviation + 0.3 * deviation.mean()).clamp(min=1e-6) / weight.norm(dim=0).clamp(min=1e-6)
        self._stretch, self._shift = ranges.rsqrt().float(), (-mean * ranges.rsqrt()).float()
        self._bias = (weight @ mean + (0 if self.bias is None else self.bias)).float()

        weight = weight * ranges.sqrt()
        steps = weight.abs().amax(1).clamp(min=1e-12) / _LARGEST_WEIGHT
        rounded = (weight / steps[:, None]).round()
        self._product = torch_private.integer_linear(rounded.to(torch.int8), steps.float())
        self._totals = (steps * rounded.sum(1)).float()


def _mosaics(channels: int, height: int, width: int) -> Tensor:
    """Squares of every size on top of each other: edges and flat parts, with more contrast in light than in colour."""
    generator, pictures = torch.Generator().manual_seed(0), torch.zeros(4, channels, height, width)
    for cells in _GRAINS:
        colour, light = (torch.randn(4, count, cells, cells, generator=generator) for count in (channels, 1))
        pictures += F.interpolate(0.45 * colour + 0.75 * light, (height, width)) / cells**0.25
    return pictures
