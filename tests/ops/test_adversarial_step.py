import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from aatmatch_fast import ops, reference
from aatmatch_fast.ops.library import native
from tests.ops.checks import assert_out_of_range, spread_out, threads

RADIUS = 8 / 255
LAYOUTS = {
    "contiguous": torch.Tensor.contiguous,
    "channels_last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "spread_out": spread_out,
    "unaligned": lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape),
}


def make_inputs(device, shape=(5, 3, 9, 7), classes=10, dtype=torch.float32, seed=0):
    torch.manual_seed(seed)
    x = torch.rand(shape, dtype=dtype)
    inputs = {
        "x_adv": (x + RADIUS * (2 * torch.rand_like(x) - 1)).clamp(0, 1),
        "x": x,
        "grad": torch.randn_like(x) * (torch.rand_like(x) > 0.2),
        "target": torch.randint(classes, shape[:1]),
        "class_eps": torch.rand(classes) * RADIUS,
    }
    return {name: tensor.to(device) for name, tensor in inputs.items()} | {"radius": RADIUS}


@pytest.mark.parametrize("module", [ops, reference])
def test_a_worked_example(device, module):
    x = torch.tensor([[0.5, 0.5, 0.5, 0.5, 0.9375, 0.0]] * 2, device=device)
    x_adv = x + torch.tensor([0, 0, 0, 0.1875, 0, 0], device=device)
    grad = torch.tensor([[3, -1e-30, 0, 1, 1, -1]] * 2, device=device)
    target, eps = torch.tensor([1, 0], device=device), torch.tensor([0, 0.125], device=device)
    moved = module.adversarial_step(x_adv, x, grad, target, eps, 0.25)
    assert moved.tolist() == [[0.625, 0.375, 0.5, 0.75, 1, 0], x_adv[1].tolist()]
    unbounded = module.adversarial_step(x_adv, x, grad, target, eps, 0.25, bounds=None)
    assert unbounded[0, 4:].tolist() == [1.0625, -0.125]


@given(
    shape=st.tuples(st.integers(0, 5), st.sampled_from([1, 3]), st.integers(1, 36), st.integers(1, 36)),
    classes=st.integers(2, 1000),
    dtype=st.sampled_from([torch.float32, torch.float64]),
    bounds=st.sampled_from([(0.0, 1.0), (0.1, 0.7), None]),
    layouts=st.tuples(*[st.sampled_from(list(LAYOUTS))] * 3),
)
def test_equals_the_reference(device, shape, classes, dtype, bounds, layouts):
    inputs = make_inputs(device, shape, classes, dtype)
    expected = reference.adversarial_step(**inputs, bounds=bounds)
    inputs |= {name: LAYOUTS[layout](inputs[name]) for name, layout in zip(inputs, layouts, strict=False)}
    inputs |= {name: spread_out(inputs[name]) for name in ("target", "class_eps")}
    assert torch.equal(ops.adversarial_step(**inputs, bounds=bounds), expected)


@pytest.mark.parametrize("count", [1, 3])
def test_large_images_for_any_thread_count(device, count):
    inputs = make_inputs(device, (2, 3, 130, 130))
    inputs["class_eps"] = torch.linspace(0, 3.1e-6, 10, device=device)
    with threads(count):
        assert torch.equal(ops.adversarial_step(**inputs), reference.adversarial_step(**inputs))


def test_numbers_that_are_not_finite(device):
    inputs = make_inputs(device)
    for row, name in enumerate(["x_adv", "x", "grad"]):
        inputs[name][row, 0, 0, :3] = torch.tensor([math.nan, math.inf, -math.inf])
    expected = reference.adversarial_step(**inputs)
    torch.testing.assert_close(ops.adversarial_step(**inputs), expected, rtol=0, atol=0, equal_nan=True)


def test_the_result_is_new_detached_and_laid_out_like_x_adv(device):
    inputs = make_inputs(device)
    x_adv = inputs["x_adv"] = LAYOUTS["channels_last"](inputs["x_adv"]).requires_grad_()
    before = x_adv.clone()
    with torch.autocast(device.type):
        result = ops.adversarial_step(**inputs)
    assert (result.stride(), result.dtype, result.requires_grad) == (x_adv.stride(), torch.float32, False)
    assert torch.equal(x_adv, before)


def step_towards(device, target):
    inputs = make_inputs(device)
    inputs["target"][3] = target
    ops.adversarial_step(**inputs)


@pytest.mark.parametrize("target", [-1, 10])
def test_a_class_out_of_range(device, target):
    assert_out_of_range(step_towards, device, target)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"grad": torch.zeros(5, 3, 9)}, r"grad must have shape \[5, 3, 9, 7\], not \[5, 3, 9\]"),
        ({"x": torch.zeros(5, 3, 9, 7).double()}, "x must be float32, not float64"),
        (dict.fromkeys(["x_adv", "x", "grad"], torch.zeros(5, 2).half()), "float32 or float64, not float16"),
        ({"target": torch.zeros(5)}, "target must be int64"),
        ({"class_eps": torch.tensor(0.1)}, r"class_eps must have shape \[classes\]"),
        ({"radius": -1.0}, "radius must be at least 0"),
        ({"bounds": (1.0, 0.0)}, "bounds must be"),
    ],
)
def test_bad_arguments(change, message):
    with pytest.raises(RuntimeError, match=message):
        ops.adversarial_step(**make_inputs("cpu") | change)


@pytest.mark.parametrize("layout", ["contiguous", "channels_last", "spread_out"])
def test_opcheck(device, layout):
    x_adv, *others = make_inputs(device).values()
    torch.library.opcheck(native.adversarial_step, (LAYOUTS[layout](x_adv), *others, 0.0, 1.0))
