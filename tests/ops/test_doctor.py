import math

import pytest
from typer.testing import CliRunner

from aatmatch_fast import ops, reference
from aatmatch_fast.cli import app
from aatmatch_fast.ops import library, loaded
from aatmatch_fast.training.kernel_checks import CHECKS


def test_a_sound_build_passes(device):
    result = CliRunner().invoke(app, ["doctor", "--device", device.type])
    assert result.exit_code == 0, result.output
    assert result.output.count("ok: ") + result.output.count("not used: ") == len(CHECKS)
    assert ("nvcc" in result.output) == library.has_cuda()


def test_every_native_op_has_a_check():
    names = {name.removeprefix("aatmatch::").removesuffix("_backward") for name in loaded.NAMES}
    chained = {"conv_forward", "conv_input_gradient", "conv_weight_gradient", "norm_moments"}
    assert {"conv_chain" if name in chained else name for name in names} == set(CHECKS)


def refuse(*arguments):
    raise RuntimeError("no kernel image is available")


@pytest.mark.parametrize(
    ("broken", "report"),
    [
        (lambda *arguments: reference.adversarial_step(*arguments) + 1e-7, "relative error"),
        (lambda x_adv, *others: x_adv * math.nan, "relative error nan"),
        (refuse, "RuntimeError: no kernel image"),
    ],
)
def test_a_broken_op_fails_and_the_rest_are_still_checked(monkeypatch, broken, report):
    monkeypatch.setattr(ops, "adversarial_step", broken)
    result = CliRunner().invoke(app, ["doctor", "--device", "cpu"])
    assert result.exit_code == 1
    assert f"FAILED: {report}" in result.output
    assert result.output.count("ok: ") == len(CHECKS) - 2
    assert "not used: fused convolutions need a Hopper GPU" in result.output
