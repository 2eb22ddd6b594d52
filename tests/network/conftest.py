import pytest
import torch

from aatmatch_fast.ops import conv


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def hopper(device):
    """Where the fused convolutions run: a Hopper GPU, or the CPU under the host shim."""
    if conv.obstacle(device, torch.bfloat16):
        pytest.skip("needs a Hopper GPU, or the host shim")
    return device
