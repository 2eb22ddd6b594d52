"""Puts the CUDA kernels in the place of the CPU's, and runs each test that takes `device` in both orders."""

import ctypes
import warnings

import pytest
import torch

from aatmatch_fast.ops import conv, library
from tests.shim.build import LIBRARY, ORDERS

# These tests are about PyTorch's tracers and not the kernels, and are slow under the sanitizer.
LEFT_OUT = ("compile", "opcheck")


@pytest.fixture(scope="session", autouse=True, params=ORDERS)
def thread_order(request):
    library.load()  # It defines the ops whose kernels are replaced.
    with warnings.catch_warnings(action="ignore"):
        torch.ops.load_library(str(LIBRARY))
    ctypes.CDLL(str(LIBRARY)).shim_set_descending(request.param == "descending")
    conv.obstacle = lambda device, dtype: None if dtype.itemsize == 2 else "fused convolutions need 16 bits"


def pytest_collection_modifyitems(items):
    items[:] = [
        item
        for item in items
        if "device" in item.fixturenames and not any(word in item.originalname for word in LEFT_OUT)
    ]
