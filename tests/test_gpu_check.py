"""The check for a GPU leaves no test out, loses no result, and has a fair rival and a small kit."""

import copy
import json
import sys
import zipfile
from argparse import Namespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from aatmatch_fast.models.wide_resnet import WideResNet
from aatmatch_fast.reference.aatmatch import AatMatchReference
from bench import gpu_check
from bench.tuned import TunedStep
from scripts import gpu_kit


@pytest.fixture
def check(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    options = {"device": "cuda", "timeout": 120, "commit": "abc", "methods": "pi", "minutes": 1, "data": "cifar10"}
    return gpu_check.Check(Namespace(out=tmp_path / "gpu.json", workers=1, **options), tmp_path)


def run_tests(check, monkeypatch, source):
    """The `tests` part, on one file of marked tests. Gives what was saved."""
    file = check.scratch / "test_made_up.py"
    file.write_text(f"import os, time, pytest\npytestmark = pytest.mark.gpu\ndef test_good(): pass\n{source}")
    monkeypatch.setenv("PYTEST_ADDOPTS", str(file))
    check.part("tests")
    return json.loads(check.options.out.read_text())


def test_the_marker_takes_every_kind_of_gpu_test(check):
    check.pytest("-m", "gpu", "--collect-only", "tests/network/test_conv.py", "tests/ops/test_library.py")
    names = {test.partition("::")[2].partition("[")[0] for test, *_ in gpu_check.whole_lines(check.test_log)}
    assert names >= {
        "test_each_kernel",
        "test_torch_compile_takes_them_in_one_graph",
        "test_tensors_on_two_devices_are_refused",
    }
    assert "test_nothing_waits_for_the_host" not in names


@pytest.mark.parametrize(
    ("body", "passed"), [("pytest.skip('needs a GPU')", False), ("pytest.importorskip('no_such_extra')", True)]
)
def test_a_test_that_is_left_out_needs_an_excuse(check, monkeypatch, body, passed):
    saved = run_tests(check, monkeypatch, f"def test_other(): {body}")
    assert saved["parts"]["tests"]["passed"] == passed
    assert saved["tests"] == {"passed": 1, "failed": 0, "skipped": 1}


def time_out_once(ready, check, monkeypatch):
    """The check's clock jumps past its limit when a file appears."""
    monkeypatch.setattr(gpu_check, "SAVE_SECONDS", 0.05)
    monkeypatch.setattr(gpu_check, "time", Namespace(monotonic=lambda: 2 * check.options.timeout * ready.exists()))


def test_tests_that_time_out_keep_their_counts(check, monkeypatch, tmp_path):
    time_out_once(tmp_path / "hung", check, monkeypatch)
    source = f"def test_hangs(): os.mkdir({str(tmp_path / 'hung')!r}); time.sleep(60)\ndef test_later(): pass"
    part = run_tests(check, monkeypatch, source)["parts"]["tests"]
    assert part["timed_out"] and not part["passed"]
    assert (part["tests"]["passed"], part["tests"]["left_out"]) == (1, {"not reached": 1})
    assert [name.partition("::")[2] for name in part["tests"]["failed"]] == ["test_hangs"]


def test_a_training_that_times_out_keeps_its_curve(check, monkeypatch, tmp_path):
    time_out_once(tmp_path / "hung", check, monkeypatch)
    (tmp_path / "pi").mkdir()
    (tmp_path / "pi/metrics.jsonl").write_text('{"step": 2000, "test_error": 40.0}\n{"step": 2100}\n{"step": 22')
    (tmp_path / "python").write_text(f"#!/bin/sh\nmkdir {tmp_path}/hung\nsleep 60\n")
    (tmp_path / "python").chmod(0o755)
    monkeypatch.setattr(sys, "executable", tmp_path / "python")
    assert not check.part("accuracy")
    (result,) = json.loads(check.options.out.read_text())["accuracy"]
    assert (result["steps"], result["curve"]) == (2100, {"2000": 40.0}) and "test_error" not in result


def test_packages_that_are_missing_are_named(monkeypatch):
    monkeypatch.setattr(gpu_check, "TOOLS", ["numpy>=99", "no-such-tool"])
    monkeypatch.setattr(gpu_check, "TEST_IMPORTS", ["no-such-package"])
    assert gpu_check.missing_packages(["step"]) == ["no-such-tool"]
    assert gpu_check.missing_packages(["tests"]) == ["no-such-tool", "no-such-package"]


def test_two_checks_share_a_file(check):
    other = gpu_check.Check(check.options, check.scratch)
    for each, name in ((check, "a"), (other, "b"), (check, "a")):
        each.results = {"parts": {name: {}}, "accuracy": [{"method": name, "minutes": 1}]}
        saved = each.save()
    assert list(saved["parts"]) == [run["method"] for run in saved["accuracy"]] == ["a", "b"]


@pytest.mark.parametrize("weak_pass", ["joint", "own"])
def test_the_rival_takes_the_references_step(weak_pass):
    torch.manual_seed(0)
    network, images = WideResNet(10, depth=10, width=1).double(), torch.rand(14, 3, 8, 8).double()
    batch = Namespace(images=images, labels=torch.tensor([3, 7]), index=torch.arange(6))
    reference = AatMatchReference(copy.deepcopy(network), 10, 6, weak_pass=weak_pass)
    terms = reference.step(images[:2], batch.labels, images[2:8], images[8:], batch.index)
    rival = TunedStep(network.float(), batch, 10, 6, torch.float32, compile=False, weak_pass=weak_pass)
    rival.images = rival.images.float()
    rival()
    assert float(rival.loss) == pytest.approx(float(sum(terms.values())), abs=1e-4)
    torch.testing.assert_close(rival.student.state_dict(), reference.student.float().state_dict(), atol=1e-4, rtol=0)


def test_the_rival_averages_its_weights_in_a_few_ops():
    class Counting(TorchDispatchMode):
        ops = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            self.ops += 1
            return op(*args, **(kwargs or {}))

    batch = Namespace(images=torch.zeros(1, 3, 8, 8), labels=torch.zeros(1), index=torch.zeros(1))
    rival = TunedStep(WideResNet(10), batch, 10, 5, torch.float32, compile=False)
    before = {name: tensor.clone() for name, tensor in rival.student.state_dict().items()}
    for tensor in rival.student.state_dict().values():
        tensor += 1
    with Counting() as counting:
        rival.average()
    assert counting.ops < 20 < len(before)
    moved = {name: tensor + (0.9 if tensor.is_floating_point() else 1) for name, tensor in before.items()}
    torch.testing.assert_close(rival.momentum_model.state_dict(), moved)


def test_the_kit_takes_the_wheels_asked_for_and_those_that_they_miss(tmp_path, monkeypatch):
    index = {
        "app": {"1": ["Lib_A", "lib-b", "torch", "old; python_version < '3.12'", "docs; extra == 'docs'"]},
        "lib-a": {"2": [], "1": []},
        "lib-b": {"1": ["lib-a<2", "new; python_version >= '3.12'"]},
        "new": {"1": []},
    }

    def download(name, versions, python, folder):
        version = next(versions.filter(index[name]))
        lines = [f"Version: {version}", *(f"Requires-Dist: {need}" for need in index[name][version])]
        with zipfile.ZipFile(wheel := folder / f"{name}-{version}.whl", "w") as archive:
            archive.writestr(f"{name}.dist-info/METADATA", "\n".join(lines))
        return wheel

    monkeypatch.setattr(gpu_kit, "download", download)
    gpu_kit.fetch_wheels(["app"], ["torch"], "3.12", tmp_path)
    assert sorted(path.stem for path in tmp_path.iterdir()) == ["app-1", "lib-a-1", "lib-b-1", "new-1"]
