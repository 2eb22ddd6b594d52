import os

import pytest
import torch


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def triton_device():
    """Where the fused convolutions run: the CPU in Triton's interpreter, or else a Hopper GPU."""
    pytest.importorskip("triton")
    if os.environ.get("TRITON_INTERPRET") == "1":
        return torch.device("cpu")
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("needs a Hopper GPU, or TRITON_INTERPRET=1")
    return torch.device("cuda")


@pytest.fixture(scope="session")
def half(triton_device):
    """The interpreter's bfloat16 products are wrong."""
    return torch.float16 if triton_device.type == "cpu" else torch.bfloat16


@pytest.fixture(scope="session")
def interpreter(triton_device):
    """For float32, which gives sharp bounds, and which only the interpreter runs."""
    if triton_device.type != "cpu":
        pytest.skip("needs TRITON_INTERPRET=1")
