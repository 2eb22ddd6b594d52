"""Runs a network forward and backward in one of the step's modes, for comparison with float64 PyTorch."""

import copy

import torch
from torch import nn

MODES = ["train", "batch statistics", "eval"]


def randomised(network):
    """The network, with batch norms far from the identity that they start as."""
    for norm in network.modules():
        if isinstance(norm, nn.BatchNorm2d):
            nn.init.normal_(norm.weight)
            nn.init.normal_(norm.bias, std=0.5)
            nn.init.normal_(norm.running_mean, std=0.5)
            nn.init.uniform_(norm.running_var, 0.5, 2)
    return network.to(memory_format=torch.channels_last)


def set_mode(network, mode):
    network.train(mode != "eval")
    for norm in network.modules():
        if isinstance(norm, nn.BatchNorm2d):
            norm.track_running_stats = mode != "batch statistics"


def images(*shape, dtype=torch.float32):
    return torch.randn(shape).to(dtype, memory_format=torch.channels_last)


def outcome(network, inputs, mode, device="cpu", dtype=torch.float32, autocast=None):
    """Every output, gradient and buffer of one pass through a copy of `network`, by name."""
    network = copy.deepcopy(network).to(device, torch.promote_types(dtype, torch.float32))
    set_mode(network, mode)
    inputs = [x.to(device, dtype, copy=True).requires_grad_() for x in inputs]
    with torch.autocast(torch.device(device).type, autocast, enabled=autocast is not None):
        outputs = network(*inputs)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    generator = torch.Generator().manual_seed(0)
    # Every dtype holds these gradients exactly.
    grads = [torch.randint(-64, 65, y.shape, generator=generator).to(y) / 64 for y in outputs]
    torch.autograd.backward(outputs, grads)
    found = {f"output {i}": y for i, y in enumerate(outputs)} | dict(network.named_buffers())
    found |= {f"gradient of input {i}": x.grad for i, x in enumerate(inputs)}
    found |= {f"gradient of {name}": p.grad for name, p in network.named_parameters() if p.requires_grad}
    return {name: value.detach().cpu().double() for name, value in found.items()}


def assert_within(found, exact, relative, absolute=0.0):
    assert found.keys() == exact.keys()
    for name, value in exact.items():
        assert (found[name] - value).norm() <= relative * value.norm() + absolute, name


def assert_as_good_as(found, stock, exact):
    """The bound for 16 bits: twice the error of stock PyTorch, over the outputs, gradients and buffers."""

    def error(results, kind):
        names = [name for name in exact if kind in name]
        return sum((results[name] - exact[name]).square().sum() for name in names) ** 0.5

    assert found.keys() == exact.keys()
    for kind in ["output", "gradient of input", "weight", "bias", "running_mean", "running_var", "tracked"]:
        assert error(found, kind) <= 2 * error(stock, kind), kind
