import math

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from aatmatch_fast import ops, reference
from aatmatch_fast.ops.library import native
from aatmatch_fast.ops.masked_cross_entropy import WEIGHT_MAPS
from tests.ops.checks import (
    LOGIT_DTYPES,
    assert_out_of_range,
    assert_within_float32,
    error,
    spread_out,
    threads,
)


def make_inputs(device, rows=37, classes=10, dtype=torch.float32, scale=3.0):
    """About half of the targets are the largest logit, and about a third of the rows are masked."""
    torch.manual_seed(rows * classes)
    logits = (scale * torch.randn(rows, classes)).to(dtype)
    inputs = {
        "logits": logits,
        "target": torch.where(torch.rand(rows) < 0.5, logits.argmax(1), torch.randint(classes, (rows,))),
        "confidence": torch.rand(rows),
        "thresholds": 0.66 * torch.rand(classes),
    }
    return {name: tensor.to(device) for name, tensor in inputs.items()}


def loss_and_gradient(module, logits, **others):
    logits = logits.detach().requires_grad_()
    loss = module.masked_cross_entropy(logits, **others)
    return loss.detach(), torch.autograd.grad(1.5 * loss, logits)[0]


def exact(logits, **others):
    return loss_and_gradient(reference, logits.double(), **others)


@pytest.mark.parametrize("module", [ops, reference])
@pytest.mark.parametrize(
    ("weight_map", "weights"),
    [
        ("none", (1, 1)),
        ("linear", (0.5, 1)),
        ("concave", (1 / 3, 1)),
        ("convex", (1 - math.exp(-2.5), 1 - math.exp(-5))),
    ],
)
def test_a_worked_example(device, module, weight_map, weights):
    """The first row ties with its threshold and is kept. The last is masked, but counts in the mean."""
    arguments = ([[0, 0], [0, math.log(3)], [9, 0]], [0, 1, 1], [0.4, 0.8, 0.5], [0.4, 0.6])
    loss = module.masked_cross_entropy(*(torch.tensor(a, device=device) for a in arguments), weight_map)
    assert loss.item() == pytest.approx((weights[0] * math.log(2) + weights[1] * math.log(4 / 3)) / 3)


@given(
    rows=st.integers(1, 40),
    classes=st.integers(2, 40) | st.integers(2, 1000),
    scale=st.sampled_from([0.0, 1.0, 10.0, 1e4, 1e30]),
    weight_map=st.sampled_from(WEIGHT_MAPS),
    k=st.floats(0.01, 50),
    max_confidence=st.sampled_from([None, 1.0]),
    contiguous=st.booleans(),
)
@example(rows=1, classes=1000, scale=10.0, weight_map="convex", k=5.0, max_confidence=None, contiguous=True)
@example(rows=601, classes=2, scale=10.0, weight_map="convex", k=5.0, max_confidence=None, contiguous=True)
@example(rows=1027, classes=3, scale=1.0, weight_map="linear", k=5.0, max_confidence=None, contiguous=True)
def test_float32_matches_the_reference(device, rows, classes, scale, contiguous, weight_map, k, max_confidence):
    inputs = make_inputs(device, rows, classes, scale=scale)
    if not contiguous:
        inputs = {name: spread_out(tensor) for name, tensor in inputs.items()}
    inputs |= {"weight_map": weight_map, "k": k, "max_confidence": max_confidence}
    for actual, expected in zip(loss_and_gradient(ops, **inputs), exact(**inputs), strict=True):
        assert_within_float32(actual, expected)


@pytest.mark.parametrize("classes", [10, 77])
def test_float64_matches_the_reference(device, classes):
    inputs = make_inputs(device, classes=classes, dtype=torch.float64)
    torch.testing.assert_close(loss_and_gradient(ops, **inputs), exact(**inputs), rtol=1e-12, atol=1e-16)


@pytest.mark.parametrize("classes", [10, 333])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_as_good_as_stock_autocast(device, dtype, classes):
    inputs = make_inputs(device, classes=classes, dtype=dtype)
    with torch.autocast(device.type, dtype):
        loss, gradient = loss_and_gradient(ops, **inputs)
        stock_gradient = loss_and_gradient(reference, **inputs)[1]
    exact_loss, exact_gradient = exact(**inputs)
    assert (loss.dtype, gradient.dtype) == (torch.float32, dtype)
    assert_within_float32(loss, exact_loss)
    assert error(gradient, exact_gradient) <= 2 * error(stock_gradient, exact_gradient)


@pytest.mark.parametrize("dtype", LOGIT_DTYPES)
def test_the_mask_is_exact_for_any_mix_of_types(device, dtype):
    inputs = make_inputs(device, rows=90)
    inputs["thresholds"] = inputs["thresholds"].double() + 1e-12 * (torch.arange(10, device=device) % 2)
    inputs["confidence"] = inputs["thresholds"][inputs["target"]].to(dtype)
    inputs["confidence"][:9] = inputs["confidence"][:9].nextafter(inputs["confidence"].new_zeros(()))
    kept = inputs["confidence"].double() >= inputs["thresholds"][inputs["target"]]
    assert kept.any() and not kept.all()
    assert torch.equal(loss_and_gradient(ops, **inputs)[1].any(1), kept)


def test_a_confident_row_keeps_its_small_loss_and_gradient(device):
    inputs = make_inputs(device, rows=1, classes=2)
    inputs["logits"] = 30.0 * torch.nn.functional.one_hot(inputs["target"], 2)
    inputs["thresholds"].zero_()
    loss, gradient = loss_and_gradient(ops, **inputs, weight_map="none")
    assert loss.item() == pytest.approx(math.exp(-30), rel=1e-6, abs=0)
    assert gradient.abs().tolist() == [pytest.approx([1.5 * math.exp(-30)] * 2, rel=1e-6, abs=0)]


@pytest.mark.parametrize("classes", [10, 50])
@pytest.mark.parametrize("threshold", [0.0, 2.0], ids=["no_confidence", "all_masked"])
def test_no_row_counts(device, classes, threshold):
    inputs = make_inputs(device, classes=classes)
    inputs["confidence"].zero_()
    inputs["thresholds"].fill_(threshold)
    for result in (*loss_and_gradient(ops, **inputs), *exact(**inputs)):
        assert not result.any()


@pytest.mark.parametrize("classes", [10, 50])
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("confidence", [0.0, 1.0], ids=["masked", "kept"])
def test_logits_that_are_not_finite(device, classes, value, confidence):
    inputs = make_inputs(device, classes=classes)
    inputs["logits"][4, -1], inputs["target"][4], inputs["confidence"][4] = value, 0, confidence
    loss, gradient = loss_and_gradient(ops, **inputs)
    torch.testing.assert_close(loss, exact(**inputs)[0].float(), equal_nan=True)
    assert loss.isfinite() == gradient.isfinite().all() == (confidence == 0 or value == -math.inf)


def test_ranks_that_share_the_maximum_get_the_whole_batchs_loss(device):
    *rows, thresholds = make_inputs(device, rows=12).values()
    halves = [
        ops.masked_cross_entropy(*(t[rank::2] for t in rows), thresholds, max_confidence=rows[2].max())
        for rank in range(2)
    ]
    torch.testing.assert_close(sum(halves) / 2, ops.masked_cross_entropy(*rows, thresholds))


def test_the_same_bits_on_every_run_and_thread_count(device):
    inputs = make_inputs(device, rows=101, classes=999)
    first = loss_and_gradient(ops, **inputs)
    for count in (1, 2, 3):
        with threads(count):
            assert all(map(torch.equal, loss_and_gradient(ops, **inputs), first))


@pytest.mark.parametrize("module", [ops, reference])
def test_the_gradient_goes_to_the_logits_only(module):
    logits, target, confidence, thresholds = make_inputs("cpu").values()
    leaves = [tensor.requires_grad_() for tensor in (logits, confidence, thresholds)]
    module.masked_cross_entropy(logits, target, confidence, thresholds).backward()
    assert [leaf.grad is not None for leaf in leaves] == [True, False, False]


def test_the_gradient_matches_finite_differences():
    logits, *others = make_inputs("cpu", rows=5, classes=4, dtype=torch.float64).values()
    assert torch.autograd.gradcheck(lambda x: ops.masked_cross_entropy(x, *others), logits.requires_grad_())


def test_a_second_derivative_is_refused():
    logits, *others = make_inputs("cpu").values()
    loss = ops.masked_cross_entropy(logits.requires_grad_(), *others)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(loss, logits, create_graph=True)


def loss_towards(device, target, classes):
    inputs = make_inputs(device, classes=classes)
    inputs["target"][-1] = target
    ops.masked_cross_entropy(**inputs)


@pytest.mark.parametrize(("target", "classes"), [(-1, 10), (10, 10), (2**32, 50)])
def test_a_class_out_of_range(device, target, classes):
    assert_out_of_range(loss_towards, device, target, classes)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"logits": torch.zeros(37)}, r"logits must have shape \[rows, classes\]"),
        ({"logits": torch.zeros(0, 10)}, "at least one row"),
        ({"logits": torch.zeros(37, 10).long()}, "logits must be float32 or .*, not int64"),
        ({"target": torch.zeros(37).int()}, "target must be int64, not int32"),
        ({"confidence": torch.zeros(36)}, r"confidence must have shape \[37\], not \[36\]"),
        ({"thresholds": torch.zeros(9)}, r"thresholds must have shape \[10\]"),
        ({"max_confidence": torch.ones(2)}, "max_confidence must hold one number"),
        ({"weight_map": "cubic"}, "weight_map must be one of none, linear, concave, convex"),
    ],
)
def test_bad_arguments(change, message):
    with pytest.raises((RuntimeError, ValueError), match=message):
        ops.masked_cross_entropy(**make_inputs("cpu") | change)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_opcheck(device, dtype):
    logits, target, *others = make_inputs(device, dtype=dtype).values()
    arguments = (logits.requires_grad_(), target, *others, 3, 5.0, None)
    torch.library.opcheck(native.masked_cross_entropy, arguments)
    loss, saved = native.masked_cross_entropy(*arguments)
    arguments = (loss.detach(), logits.detach(), target, saved)
    torch.library.opcheck(native.masked_cross_entropy_backward, arguments)


def backward_of(logits, rest, target):
    """With a peak of 0 and a scale of 1, the gradient is −rest for the target and exp(logit) for the others."""
    saved = torch.stack([torch.zeros_like(rest), rest, torch.ones_like(rest)], 1)
    target = torch.full_like(rest, target, dtype=torch.int64)
    return native.masked_cross_entropy_backward(rest.new_ones(()), logits, target, saved)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_cpu_converts_every_half_precision_number_as_torch_does(dtype):
    every = torch.arange(-(2**15), 2**15).short().view(dtype)
    zeros = torch.zeros(len(every))
    widened = ops.adversarial_step(zeros, zeros, zeros + 1, torch.arange(len(every)), every, math.inf, None)
    torch.testing.assert_close(widened, every.float(), rtol=0, atol=0, equal_nan=True)

    ties = ((every[1:].double() + every[:-1].double()) / 2).float()
    beside = [ties.nextafter(torch.tensor(limit)) for limit in (-math.inf, math.inf)]
    values = torch.cat([every.float(), ties, *beside, torch.tensor([65519.0, 65520.0, 3.4e38])])
    narrowed = backward_of(torch.zeros(len(values), 1, dtype=dtype), -values, 0)[:, 0]
    torch.testing.assert_close(narrowed, values.to(dtype), rtol=0, atol=0, equal_nan=True)


def test_the_cpus_exponential_is_within_two_ulp():
    x = torch.linspace(0, -87, 10**6)
    exps = backward_of(x[None], -torch.ones(1), 0)[0]
    torch.testing.assert_close(exps.double(), x.double().exp(), rtol=2**-23, atol=0)
