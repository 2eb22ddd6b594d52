import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from aatmatch_fast.ops.library import native
from aatmatch_fast.ops.max_pool import max_pool

DTYPES = [torch.float64, torch.float32, torch.bfloat16, torch.float16]
SIDES = st.integers(1, 7)


def both_ways(pool, x):
    x = x.clone().requires_grad_()
    out = pool(x)
    grad = (torch.arange(out.numel()) % 99 + 1).view(out.shape).to(out)
    return out.cpu(), torch.autograd.grad(out, x, grad)[0].cpu()


@given(st.tuples(st.integers(1, 3), st.sampled_from([1, 3, 8, 32, 64, 300]), SIDES, SIDES), st.sampled_from(DTYPES))
def test_equals_torch_with_ties_too(device, shape, dtype):
    x = torch.randint(-2, 2, shape).to(dtype)
    expected = both_ways(lambda x: F.max_pool2d(x, 2, ceil_mode=True), x)
    assert all(map(torch.equal, both_ways(max_pool, x.to(device)), expected))


def test_a_nan_in_any_corner_comes_through(device):
    x = torch.zeros(4, 4).fill_diagonal_(torch.nan).view(1, 4, 2, 2)
    out, grad = both_ways(max_pool, x.to(device))
    assert out.isnan().all()
    assert torch.equal(grad != 0, x.isnan())


def test_refuses_other_shapes(device):
    with pytest.raises(RuntimeError, match=r"must have shape \[images, channels, height, width\]"):
        max_pool(torch.zeros(2, 3, 4, device=device))
    out, places = native.max_pool(torch.zeros(2, 3, 4, 4, device=device))
    with pytest.raises(RuntimeError, match=r"grad must have shape \[2, 3, 3, 2\]"):
        native.max_pool_backward(out, places, 5, 4)


def test_opcheck(device):
    x = torch.randn(2, 8, 5, 4, device=device)
    torch.library.opcheck(native.max_pool.default, (x,))
    torch.library.opcheck(native.max_pool_backward.default, (*native.max_pool(x), 5, 4))
