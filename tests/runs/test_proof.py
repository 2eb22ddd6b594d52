"""The check that a GPU gets, made on whichever device is at hand."""

import re

import pytest
import torch

from aatmatch_fast import Config, InputError, TrainingError
from aatmatch_fast.config.options import parse_assignments
from aatmatch_fast.ops import library
from aatmatch_fast.runs import proof
from aatmatch_fast.training import kernel_checks
from tests.training import cases


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def checked(device):
    said = []
    proof.prove_kernels(Config().preview, device, said.append)
    return bool(said)


def test_a_pass_is_remembered_for_one_build_card_and_torch(device, monkeypatch, tmp_path):
    assert [checked(device), checked(device)] == [True, False]
    (tmp_path / "other.so").write_bytes(b"another build")
    for name, value in [
        ("torch.__version__", "9.9"),
        ("aatmatch_fast.hardware.device_name", lambda _: "another card"),
        ("aatmatch_fast.ops.library.PATH", tmp_path / "other.so"),
    ]:
        monkeypatch.setattr(name, value)
        assert [checked(device), checked(device)] == [True, False]


@pytest.mark.parametrize("kernel", [name for name in kernel_checks.CHECKS if name != "conv_chain"])
def test_a_failure_names_the_kernel_and_a_way_round_that_never_launches_it(kernel, monkeypatch):
    monkeypatch.setitem(kernel_checks.CHECKS, kernel, (lambda _: [(torch.ones(1), torch.zeros(1))], 1e-5))
    for _ in range(2):
        with pytest.raises(TrainingError, match=f"The kernel {kernel} is wrong") as failure:
            checked(torch.device("cpu"))
    flag, value = re.search(r"new run with --(\w+) ([\w.=]+),", str(failure.value)).groups()
    way_round = {"settings": parse_assignments([value])} if flag == "set" else {flag: value}
    for options, launched in (({}, True), (way_round, False)):
        step = cases.trainer(**options, **{"model": "swift"} if kernel == "max_pool" else {}).step
        with torch.profiler.profile() as profile:
            step.advance()
        step.feed.close()
        assert any(event.name == f"aatmatch::{kernel}" for event in profile.events()) == launched


def test_every_kernel_is_proved_by_some_run():
    assert proof.kernels_used(Config(settings={"model.fusion": "conv"}).preview).keys() == kernel_checks.CHECKS.keys()


def test_a_cpu_only_build_refuses_a_gpu(monkeypatch):
    monkeypatch.setattr(library, "has_cuda", lambda: False)
    with pytest.raises(InputError, match="no CUDA kernels"):
        checked(torch.device("cuda"))
