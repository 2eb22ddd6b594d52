"""SGD and the momentum model for a Wide ResNet, also against PyTorch's own fused SGD and `foreach` ops."""

import copy

import pytest
import torch
from torch import nn

from aatmatch_fast.config.optimizer import OptimizerSettings
from aatmatch_fast.models.wide_resnet import WideResNet
from aatmatch_fast.ranks import Ranks
from aatmatch_fast.training.fused_update import FusedUpdate
from aatmatch_fast.training.update import PlainUpdate, averaged_pairs, decays

SETTINGS = OptimizerSettings()
MOMENTUM = 0.999


class StockUpdate:
    """It is spared the schedules: its rate and momentum are constants."""

    def __init__(self, student, momentum_model, heads, settings, ranks):
        self.parameters = list(student.parameters())
        groups = [
            {"params": list(filter(decays, self.parameters)), "weight_decay": settings.weight_decay},
            {"params": [parameter for parameter in self.parameters if not decays(parameter)]},
        ]
        self.optimizer = torch.optim.SGD(groups, settings.lr, settings.momentum, nesterov=True, fused=True)
        pairs = [(average, own) for own, average in averaged_pairs(student, momentum_model)]
        self.floats = list(zip(*(pair for pair in pairs if pair[0].is_floating_point()), strict=True))
        self.integers = list(zip(*(pair for pair in pairs if not pair[0].is_floating_point()), strict=True))

    @torch.no_grad()
    def __call__(self, gradients, lr, momentum):
        for parameter, gradient in zip(self.parameters, gradients, strict=True):
            parameter.grad = gradient
        self.optimizer.step()
        torch._foreach_lerp_(*self.floats, 1 - MOMENTUM)
        torch._foreach_copy_(*self.integers)


@pytest.mark.parametrize("width", [2, 8], ids=["wrn-28-2", "wrn-28-8"])
def test_fused_update(race, device, graph, width):
    network = WideResNet(10, width=width).to(device, memory_format=torch.channels_last)
    gradients = [torch.randn_like(parameter) / 100 for parameter in network.parameters()]
    scalars = torch.tensor([SETTINGS.lr, MOMENTUM], dtype=torch.float64, device=device).unbind()

    def rival(kind):
        models = nn.ModuleList([copy.deepcopy(network), copy.deepcopy(network).requires_grad_(False)])
        update, state = kind(*models, nn.Module(), SETTINGS, Ranks()), models.state_dict()

        def run():
            update(gradients, *scalars)
            return state

        return run

    kinds = {"fast": FusedUpdate, "stock fused": StockUpdate}
    if not graph:  # It reads the learning rate on the host.
        kinds["eager"] = PlainUpdate
    race({name: rival(kind) for name, kind in kinds.items()}, graph=graph)
