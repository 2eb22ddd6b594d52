"""What the tests of the ops share."""

import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

LOGIT_DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]


def error(actual, exact):
    return (actual.detach().cpu().double() - exact.detach().cpu()).norm().item()


def assert_within_float32(actual, exact):
    """The bound on a float32 op, against its reference in float64."""
    assert error(actual, exact) <= 1e-5 * exact.norm().item() + 1e-7


def spread_out(tensor):
    """An equal tensor that is not contiguous, nor aligned to 16 bytes."""
    return torch.stack([torch.zeros_like(tensor), tensor], -1)[..., 1]


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def assert_out_of_range(function, device, *arguments):
    """`function(device, *arguments)` fails. A GPU is useless after that, so it gets a process of its own."""
    if device.type == "cpu":
        with pytest.raises(RuntimeError, match="out of range"):
            function(device, *arguments)
        return
    program = (
        f"import torch, {function.__module__} as tests\n"
        f"tests.{function.__name__}(torch.device('{device}'), *{arguments})\n"
        "torch.cuda.synchronize()"
    )
    root = Path(__file__).parents[2]
    result = subprocess.run([sys.executable, "-c", program], cwd=root, capture_output=True, text=True)
    assert result.returncode != 0
    assert "is out of range" in result.stdout + result.stderr
