import math

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from aatmatch_fast import ops, reference
from aatmatch_fast.ops.library import native
from tests.ops.checks import LOGIT_DTYPES, assert_out_of_range, spread_out, threads


def make_inputs(device, rows=37, classes=10, pool=50, dtype=torch.float32, scale=8.0, tau=0.8):
    """Rows within 1e-6 of τ may fall either way, so they are made flat."""
    torch.manual_seed(rows * classes)
    logits = (scale * torch.randn(rows, classes)).to(dtype)
    logits[(logits.double().softmax(1).amax(1) - tau).abs() < 1e-6] = 0
    table = torch.randint(classes, (pool,)).where(torch.rand(pool) < 0.6, -1)
    inputs = {
        "logits": logits,
        "index": torch.randint(pool, (rows,)),
        "table": table,
        "counts": torch.bincount(table + 1, minlength=classes + 1)[1:].clone(),
    }
    return {name: tensor.to(device) for name, tensor in inputs.items()} | {"tau": tau}


def row_by_row(logits, index, table, counts, tau):
    """The definition, with the counts made afresh."""
    table = table.tolist()
    for image, probabilities in zip(index.tolist(), logits.double().softmax(1).tolist(), strict=True):
        table[image] = probabilities.index(max(probabilities)) if max(probabilities) > tau else -1
    return table, [table.count(c) for c in range(len(counts))]


def updated(module, inputs):
    module.update_class_counts(**inputs)
    return inputs["table"].tolist(), inputs["counts"].tolist()


@pytest.mark.parametrize("module", [ops, reference])
@given(
    rows=st.integers(0, 40),
    classes=st.integers(2, 40) | st.integers(2, 1000),
    pool=st.integers(1, 60),
    dtype=st.sampled_from(LOGIT_DTYPES),
    scale=st.sampled_from([1.0, 8.0, 1e4]),
    tau=st.sampled_from([0.0, 0.3, 0.95]),
    contiguous=st.booleans(),
)
@example(rows=601, classes=10, pool=300, dtype=torch.float32, scale=8.0, tau=0.95, contiguous=True)
@example(rows=1027, classes=2, pool=300, dtype=torch.float32, scale=8.0, tau=0.95, contiguous=True)
def test_follows_the_definition(device, module, rows, classes, pool, dtype, scale, tau, contiguous):
    inputs = make_inputs(device, rows, classes, pool, dtype, scale, tau)
    if not contiguous:
        inputs |= {name: spread_out(inputs[name]) for name in ("logits", "index", "table", "counts")}
    expected = row_by_row(**inputs)
    assert updated(module, inputs) == expected


@pytest.mark.parametrize("module", [ops, reference])
@pytest.mark.parametrize("classes", [4, 50])
@pytest.mark.parametrize(
    ("row", "tau", "entry"),
    [
        ([0, 1e30, 1e30], 0.5, -1),  # A probability of exactly τ is not above it.
        ([0, 1e30, 1e30], 0.4, 1),  # The first of equals wins.
        ([0, 0, 1e30], 1.0, -1),
        ([0, math.nan, 9], 0.0, -1),
        ([0, math.inf, 9], 0.0, -1),
        ([-math.inf, 0, 9], 0.9, 2),
    ],
)
def test_ties_and_numbers_that_are_not_finite(device, module, classes, row, tau, entry):
    inputs = make_inputs(device, 1, classes, pool=1, tau=tau)
    inputs["logits"][0] = torch.tensor(row + [-math.inf] * (classes - 3))
    assert updated(module, inputs) == ([entry], [c == entry for c in range(classes)])


@pytest.mark.parametrize("count", [1, 3])
def test_the_counts_follow_the_table_over_many_batches(device, count):
    inputs = make_inputs(device, rows=70, classes=999, pool=100, scale=30.0)
    for _ in range(3):
        inputs["index"] = torch.randint_like(inputs["index"], 100)
        expected = row_by_row(**inputs)
        with threads(count), torch.autocast(device.type):
            assert updated(ops, inputs) == expected


def count_with(device, classes, name, value):
    inputs = make_inputs(device, classes=classes)
    inputs[name][inputs["index"][0] if name == "table" else -1] = value
    ops.update_class_counts(**inputs)


@pytest.mark.parametrize(
    "arguments",
    [(10, "index", -1), (50, "index", 50), (10, "table", 10), (50, "table", -2), (10, "table", 2**40)],
)
def test_an_index_or_entry_out_of_range(device, arguments):
    assert_out_of_range(count_with, device, *arguments)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"index": torch.zeros(36).long()}, r"index must have shape \[37\], not \[36\]"),
        ({"table": torch.zeros(50).int()}, "table must be int64, not int32"),
        ({"table": torch.zeros(5, 10).long()}, r"table must have shape \[images\]"),
        ({"table": torch.tensor(-1).expand(50)}, "must not be expanded"),
        ({"counts": torch.zeros(9).long()}, r"counts must have shape \[10\]"),
        ({"tau": 95.0}, "tau must be from 0 to 1"),
    ],
)
def test_bad_arguments(change, message):
    with pytest.raises(RuntimeError, match=message):
        ops.update_class_counts(**make_inputs("cpu") | change)


def test_opcheck(device):
    torch.library.opcheck(native.update_class_counts, tuple(make_inputs(device).values()))
