"""What the compiler makes of the fused convolutions for an H100."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from aatmatch_fast.ops.conv.tiles import TILES


@pytest.fixture(scope="module")
def kernels():
    pytest.importorskip("triton")
    command, root = [sys.executable, "-m", "tests.network.hopper"], Path(__file__).parents[2]
    return json.loads(subprocess.check_output(command, cwd=root, env=os.environ | {"TRITON_INTERPRET": "0"}))


def count(kernel, prefix):
    return sum(times for name, times in kernel["loop"].items() if name.startswith(prefix))


@pytest.mark.parametrize(("name", "channels"), TILES)
def test_fits_and_uses_the_tensor_cores_and_wide_loads(kernels, name, channels):
    variants = {label: kernel for label, kernel in kernels.items() if label.startswith(f"{name} at {channels} ")}
    assert variants
    for label, kernel in variants.items():
        assert kernel["spilled"] == 0, label
        assert kernel["shared"] <= 227 * 1024, label
        assert count(kernel, "HGMMA") > 0 == count(kernel, "HMMA"), label
        assert count(kernel, "WARPGROUP.DEPBAR") < count(kernel, "HGMMA"), f"{label}: ptxas serialised it"
        assert count(kernel, "LDGSTS") > 0, f"{label}: the loads are not pipelined"
        accesses = [name for name in kernel["loop"] if name.startswith(("LDG.", "LDGSTS", "STG"))]
        assert all(".128" in name for name in accesses), label
