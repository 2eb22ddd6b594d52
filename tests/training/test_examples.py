import runpy

import pytest
import torch

from tests.training import cases


@pytest.mark.parametrize("name", ["own_network", "own_loop"])
def test_an_example_learns(name):
    torch.manual_seed(0)
    assert runpy.run_path(str(cases.ROOT / "examples" / f"{name}.py"))["error"] < 35, "chance is 90%"
