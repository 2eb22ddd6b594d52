"""Hopper's convolutions, and chains of them, against float64 PyTorch."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from aatmatch_fast.models.fused import layers_of
from aatmatch_fast.models.layers import NormAct
from aatmatch_fast.models.wide_resnet import ResidualBlock
from aatmatch_fast.ops.conv import SHAPES, conv_chain
from aatmatch_fast.ops.library import native
from aatmatch_fast.ops.norm_act import norm_act
from aatmatch_fast.training.kernel_checks import examine
from tests.network.oracle import MODES, assert_as_good_as, assert_within, images, outcome, randomised

HALVES = [torch.bfloat16, torch.float16]
SLOPE = 0.1


class Case:
    """One layer's arguments, and what float64 autograd makes of them."""

    def __init__(self, shape, size, device, dtype=torch.float16):
        (inputs, outputs, self.stride), (count, height, width) = shape, size
        sides = [(side - 1) // self.stride + 1 for side in (height, width)]

        def random(*shape, scale=1):
            return (images(*shape) * scale).to(device, dtype)

        self.x = random(count, inputs, height, width)
        self.grad, self.other, self.skip = (random(count, outputs, *sides) for _ in range(3))
        self.weight = random(outputs, inputs, 3, 3, scale=(9 * inputs) ** -0.5)
        self.projects = inputs != outputs
        self.shortcut = random(outputs, inputs, 1, 1, scale=inputs**-0.5) if self.projects else None
        self.residual, self.grad_projected = (None, self.other) if self.projects else (self.other, None)
        self.norm = torch.randn(2, inputs, device=device).unbind()

    def exact(self, grad):
        x, weight = self.x.double(), self.weight.double().requires_grad_()
        standard = F.batch_norm(x, None, None, training=True)
        normalised = (standard * self.norm[0][:, None, None] + self.norm[1][:, None, None]).requires_grad_()
        activated = F.leaky_relu(normalised, SLOPE)
        found = {"out": F.conv2d(activated, weight, None, self.stride, 1)}
        leaves = {"grad_norm": normalised, "grad_weight": weight}
        if self.projects:
            leaves["grad_shortcut"] = self.shortcut.double().requires_grad_()
            found["projected"] = F.conv2d(activated, leaves["grad_shortcut"], None, self.stride)
        else:
            found["out"] += self.residual
        given = [grad.double(), self.other.double()][: len(found)]
        found |= zip(leaves, torch.autograd.grad(list(found.values()), list(leaves.values()), given), strict=True)
        return found | {"totals": torch.stack([found["grad_norm"], found["grad_norm"] * standard]).sum((1, 3, 4))}

    def forward(self, place=0):
        norm = *self.norm, None, None, None, 0.1, 1e-5, SLOPE
        filters = self.weight, self.shortcut, self.stride
        return native.conv_forward(self.x, native.norm_moments(self.x), *norm, *filters, self.residual, True, place)

    def backward(self, affine, *gradient, place=0):
        filters = self.weight, self.shortcut, self.stride, self.grad_projected
        return native.conv_input_gradient(self.x, affine, SLOPE, *filters, len(gradient) > 1, place, *gradient)

    def check(self, place=0):
        """Rounding costs at most eps / 2, once for the activations and once for the result."""
        out, projected, moments, affine = self.forward(place)
        grad_norm, sums, *_ = self.backward(affine, self.grad, place=place)
        grads = native.conv_weight_gradient(self.x, affine, SLOPE, self.stride, self.grad, self.grad_projected, place)
        found = {"out": out, "grad_norm": grad_norm, "totals": sums.sum(0), "grad_weight": grads[0]}
        found |= {"projected": projected, "grad_shortcut": grads[1]} if self.projects else {}
        assert_within(found, self.exact(self.grad), torch.finfo(out.dtype).eps)
        variance, mean = torch.var_mean(out.double(), (0, 2, 3), correction=0)
        torch.testing.assert_close(pooled(moments), (variance, mean), rtol=2e-5, atol=1e-6)


def pooled(moments):
    count, mean, squares = moments.double().unbind(1)
    overall = (count * mean).sum(0) / count.sum(0)
    return (squares + count * (mean - overall) ** 2).sum(0) / count.sum(0), overall


class Chain(nn.Module):
    """Residual blocks, and the norm that takes the chain's moments.

    The slopes are 1, or else the errors would be those of a few activations that flip by chance.
    """

    def __init__(self, *shapes):
        super().__init__()
        self.blocks = nn.Sequential(*(ResidualBlock(*shape) for shape in shapes))
        self.norm = NormAct(shapes[-1][1])
        for norm in randomised(self).modules():
            norm.slope = 1.0

    def forward(self, x):
        if x.dtype == torch.float64 or torch.is_autocast_enabled(x.device.type):
            return self.norm(self.blocks(x))
        x, moments = conv_chain(x, list(map(layers_of, self.blocks)))
        return norm_act(x, self.norm, self.norm.slope, moments=moments)[0]

    def check(self, size, device, mode="train", dtype=torch.bfloat16):
        inputs = [images(size[0], self.blocks[0].conv1.in_channels, *size[1:], dtype=dtype)]
        found, stock = (outcome(self, inputs, mode, device, dtype, autocast) for autocast in (None, dtype))
        assert_as_good_as(found, stock, outcome(self, inputs, mode, dtype=torch.float64))


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_each_kernel(hopper, shape, dtype):
    """Tiles that overhang the image each way, and more of them than there are warpgroups."""
    side = 4096 // shape[1] // 4 * shape[2]
    size = (333, side + 3, side + 1) if hopper.type == "cuda" else (2, 9, side + 1 if dtype == HALVES[0] else 2)
    Case(shape, size, hopper, dtype).check()


@settings(max_examples=8, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.sampled_from(SHAPES[:3]), st.integers(3, 7), st.integers(1, 18), st.integers(1, 36), st.integers(0, 1))
def test_any_size(hopper, shape, count, height, width, place):
    torch.manual_seed(0)
    Case(shape, (count, height, width), hopper).check(place)


def test_many_tiles_a_warpgroup(hopper):
    Case((32, 32, 1), (1201 if hopper.type == "cuda" else 29, 3, 5), hopper).check(place=1)


@pytest.mark.parametrize("batch_statistics", [False, True])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_the_next_norms_backward(hopper, shape, batch_statistics):
    case = Case(shape, (2, 18, 35) if hopper.type == "cuda" else (1, 9 * shape[2], 3), hopper)
    stored, grad, skip = case.other + 3, case.grad + 1, None if case.projects else case.skip
    out = stored.double().requires_grad_()
    weight, bias = (torch.randn(shape[1], device=hopper).double().requires_grad_() for _ in range(2))
    variance, mean = torch.var_mean(out.detach(), (0, 2, 3), correction=0)
    result = F.batch_norm(out, mean.clone(), variance.clone(), weight, bias, training=batch_statistics)
    grad_out, *totals = torch.autograd.grad(result, (out, bias, weight), grad.double())
    inverse = (variance + 1e-5).rsqrt()
    affine, totals = torch.stack([mean, inverse, inverse * weight, bias]).detach().float(), torch.stack(totals)

    sums = torch.stack([totals / 4, totals * 3 / 4]).float()
    grad_norm, _, *others = case.backward(case.forward()[3], grad, stored, skip, sums, affine, batch_statistics)
    grad_out += 0 if skip is None else skip
    exact = case.exact(grad_out)["grad_norm"], grad_out, totals
    assert_within(dict(enumerate([grad_norm, *others])), dict(enumerate(exact)), torch.finfo(torch.float16).eps)


@pytest.mark.parametrize("dtype", HALVES)
def test_moments_are_accurate_far_from_zero(hopper, dtype):
    case = Case((32, 32, 1), (5, 9, 32), hopper, dtype)
    case.residual += 200
    out, _, moments, _ = case.forward()
    exact = torch.var_mean(out.double(), (0, 2, 3), correction=0)
    torch.testing.assert_close(pooled(moments), exact, rtol=2e-5, atol=0)


@pytest.mark.parametrize("mode", MODES)
def test_a_chain(hopper, mode):
    Chain((16, 32, 1), (32, 32, 1), (32, 64, 2)).check((3, 6, 7), hopper, mode)


def test_frozen_weights_get_no_gradient_kernel(hopper):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        Chain((32, 32, 1), (32, 32, 1)).requires_grad_(False).check((3, 3, 5), hopper, "batch statistics")
    assert {event.name for event in profile.events() if "aatmatch::conv" in event.name} == {
        "aatmatch::conv_forward",
        "aatmatch::conv_input_gradient",
    }


def test_norms_in_different_modes(hopper, monkeypatch):
    chain = Chain((32, 32, 1), (32, 32, 1))
    chain.blocks[0].norm2.eval()
    chain.blocks[1].norm2.eval()
    monkeypatch.setattr(nn.Module, "train", lambda self, mode: self)
    chain.check((3, 3, 5), hopper)


def test_same_bits_on_every_run(hopper):
    gpu = hopper.type == "cuda"
    chain = Chain(*SHAPES[: 6 if gpu else 1])
    inputs = [images(*((257, 16, 32, 32) if gpu else (3, 16, 2, 9)))]
    first = outcome(chain, inputs, "train", hopper, torch.bfloat16)
    for _ in range(10 if gpu else 1):
        assert_within(outcome(chain, inputs, "train", hopper, torch.bfloat16), first, 0)


def test_the_doctor_passes_them(hopper):
    (finding,) = examine(hopper, ["conv_chain"])
    assert finding.verdict == "ok", finding.detail


@pytest.mark.parametrize(
    ("shape", "spoil", "message"),
    [
        ((16, 16, 1), {}, "no kernel goes from 16 to 16 channels with stride 1"),
        ((32, 32, 1), {"residual": lambda t: t[:1]}, r"residual must have shape \[2, 32, 3, 3\]"),
        ((32, 32, 1), {"weight": lambda t: t[:, :, :1, :1]}, r"weight must have shape \[32, 32, 3, 3\]"),
        ((32, 32, 1), {"weight": lambda t: t.float()}, "weight must be float16"),
        ((32, 32, 1), {"x": lambda t: t.contiguous()}, "x must be channels-last"),
        ((16, 32, 1), {"shortcut": lambda t: None}, "has a shortcut just if it changes the shape"),
    ],
)
def test_refuses(hopper, shape, spoil, message):
    case = Case(shape, (2, 3, 3), hopper)
    for name, change in spoil.items():
        setattr(case, name, change(getattr(case, name)))
    with pytest.raises(RuntimeError, match=message):
        case.forward()
