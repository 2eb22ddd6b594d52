import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from aatmatch_fast.ops.library import native
from aatmatch_fast.ops.norm_act import norm_act
from tests.network.oracle import MODES, assert_as_good_as, assert_within, images, outcome, randomised
from tests.ops.checks import threads


class Layer(nn.Module):
    def __init__(self, norm, fused):
        super().__init__()
        self.norm, self.fused = norm, fused

    def forward(self, x, residual=None):
        if self.fused:
            return norm_act(x, self.norm, 0.1, residual)
        total = x if residual is None else x + residual
        return F.leaky_relu(self.norm(total), 0.1), total


def layers(channels):
    norm = randomised(nn.BatchNorm2d(channels))
    return Layer(norm, fused=True), Layer(norm, fused=False)


# Rows that fill no line or block, channels that fill no pack or tile, and more than one part.
SHAPES = [(2, 1, 1, 3), (3, 5, 7, 9), (5, 16, 9, 7), (9, 32, 23, 21), (3, 160, 5, 3), (3, 515, 2, 2)]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("terms", [1, 2])
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("dtype", "bound"), [(torch.float32, 1e-5), (torch.float64, 1e-12)])
def test_matches_float64(device, dtype, bound, shape, terms, mode):
    fused, plain = layers(shape[1])
    inputs = [images(*shape) for _ in range(terms)]
    exact = outcome(plain, inputs, mode, dtype=torch.float64)
    assert_within(outcome(fused, inputs, mode, device, dtype), exact, bound, bound / 100)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("shape", [(5, 32, 9, 7), (3, 20, 11, 5)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bits_are_as_accurate_as_stock(device, dtype, shape, mode):
    fused, plain = layers(shape[1])
    inputs = [images(*shape, dtype=dtype) for _ in range(2)]
    found, stock = (outcome(layer, inputs, mode, device, dtype) for layer in (fused, plain))
    assert_as_good_as(found, stock, outcome(plain, inputs, mode, dtype=torch.float64))


@given(st.tuples(st.integers(3, 6), st.integers(1, 70), st.integers(1, 9), st.integers(1, 9)), st.booleans())
def test_any_shape_and_layout(device, shape, channels_last):
    torch.manual_seed(0)
    fused, plain = layers(shape[1])
    inputs = [images(*shape) if channels_last else torch.randn(shape), torch.randn(shape)]
    found, exact = (outcome(layer, inputs, "train", device, torch.float64) for layer in (fused, plain))
    assert_within(found, exact, 1e-10, 1e-12)


@pytest.mark.parametrize("mean", [1e2, -1e4])
def test_statistics_are_accurate_far_from_zero(device, mean):
    x = images(11, 16, 32, 32) + mean
    norm = nn.BatchNorm2d(16, momentum=1.0).to(device)
    norm_act(x.to(device), norm, 0.1)
    variance, exact_mean = torch.var_mean(x.double(), (0, 2, 3))
    torch.testing.assert_close(norm.running_mean.cpu().double(), exact_mean, rtol=2e-7, atol=0)
    torch.testing.assert_close(norm.running_var.cpu().double(), variance, rtol=1e-8 * abs(mean) + 2e-6, atol=0)


def test_a_constant_channel_gives_the_bias(device):
    norm = randomised(nn.BatchNorm2d(8)).to(device)
    activated, _ = norm_act(torch.full((3, 8, 5, 5), 1234.567, device=device), norm, 0.1)
    assert torch.equal(activated, F.leaky_relu(norm.bias, 0.1)[:, None, None].expand(3, 8, 5, 5))


def test_a_nan_stays_in_its_channel(device):
    x = images(3, 8, 5, 5).to(device)
    x[1, 2, 3, 4] = torch.nan
    activated, _ = norm_act(x, nn.BatchNorm2d(8).to(device), 0.1)
    assert activated.isnan().sum((0, 2, 3)).tolist() == [0, 0, 75, 0, 0, 0, 0, 0]


def test_same_bits_on_every_run_and_thread_count(device):
    fused, _ = layers(32)
    inputs = [images(13, 32, 32, 32) for _ in range(2)]
    first = outcome(fused, inputs, "train", device)
    with threads(3):
        assert_within(outcome(fused, inputs, "train", device), first, 0)


def test_images_that_are_not_aligned(device):
    norm = randomised(nn.BatchNorm2d(8)).to(device)
    x = torch.randn(1 + 3 * 5 * 5 * 8, device=device)[1:].view(3, 5, 5, 8).permute(0, 3, 1, 2)
    torch.testing.assert_close(norm_act(x, norm, 0.1)[0], F.leaky_relu(norm(x), 0.1))


def test_only_the_total_is_used(device):
    x, residual = (images(2, 4, 3, 3).to(device).requires_grad_() for _ in range(2))
    norm_act(x, nn.BatchNorm2d(4).to(device), 0.1, residual)[1].sum().backward()
    assert x.grad.eq(1).all()
    assert residual.grad.eq(1).all()


def test_eval_mode_takes_an_empty_batch(device):
    activated, _ = norm_act(torch.empty(0, 4, 3, 3, device=device), nn.BatchNorm2d(4).to(device).eval(), 0.1)
    assert activated.shape == (0, 4, 3, 3)


@pytest.mark.parametrize(
    ("x", "options", "residual", "message"),
    [
        (torch.zeros(2, 4), {}, None, "x must have shape"),
        (torch.zeros(2, 5, 3, 3), {}, None, r"weight must have shape \[5\]"),
        (torch.zeros(1, 4, 1, 1), {}, None, "more than 1 value per channel"),
        (torch.zeros(2, 4, 3, 3).double(), {}, None, "weight must be float64"),
        (torch.zeros(2, 4, 3, 3).long(), {}, None, "x must be float32"),
        (torch.zeros(2, 4, 3, 3), {}, torch.zeros(1, 4, 3, 3), "residual must have shape"),
        (torch.zeros(2, 4, 3, 3), {"momentum": None}, None, "momentum"),
        (torch.zeros(2, 4, 3, 3), {"affine": False}, None, "affine=True"),
    ],
)
def test_refuses(x, options, residual, message):
    with pytest.raises((RuntimeError, ValueError), match=message):
        norm_act(x, nn.BatchNorm2d(4, **options), 0.1, residual)


def test_opcheck(device):
    x, residual = (images(3, 8, 5, 5).to(device) for _ in range(2))
    state = nn.BatchNorm2d(8).to(device).state_dict().values()
    for given_residual in (residual, None):
        arguments = x, given_residual, None, *state, 0.1, 1e-5, 0.1, True
        torch.library.opcheck(native.norm_act.default, arguments)
    affine = native.norm_act(*arguments)[2]
    torch.library.opcheck(native.norm_act_backward.default, (residual, x, x, None, affine, True, 0.1))
