"""A copy of the package with no native library, in a process that has none of Linux's calls."""

import os
import shutil
import subprocess
import sys

import pytest

from aatmatch_fast import Config, evaluate, train
from tests.inference.photos import write_photos
from tests.training import cases

ELSEWHERE = """
import os, sys
import aatmatch_fast
from aatmatch_fast import linux
assert aatmatch_fast.__file__.startswith(os.getcwd())
linux.PRESENT = False
import torch
del os.sched_getaffinity, os.posix_fallocate, os.pread
from aatmatch_fast import AatMatchClassifier, Backbone, Config, InputError, cli, ops

def aatmatch(*words):
    sys.argv[1:] = words
    try:
        cli.main()
    except SystemExit as end:
        print("status", end.code)

Config(recipe="cifar10-250")
assert not ops.library.has_cuda()
aatmatch("predict", "run", "photos/unlabeled", "--sort-into", "sorted")
aatmatch("evaluate", "run")
aatmatch("export", "run", "--out", "model.pt2")
layers = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(192, 2))
own = Backbone.from_module(layers, mean=[0.5] * 3, std=[0.2] * 3, side=8, any_size=False)
print(AatMatchClassifier(model=own, device="cpu").fit(torch.rand(9, 8, 8, 3), [0, 1] * 3 + [-1] * 3).summary_.stages)
aatmatch("train", "photos", "--out", "new")
aatmatch("doctor")
try:
    ops.masked_cross_entropy(*[torch.zeros(1)] * 4)
except InputError:
    print("refused")
"""


@pytest.mark.parametrize(("library", "cause"), [(None, "is not built"), (b"not a library", "Cannot load")])
def test_all_but_the_steps_work_and_those_say_why_not(library, cause, tmp_path):
    train(Config(write_photos(tmp_path / "photos"), steps=2, device="cpu"), tmp_path / "run", quiet=True)
    shutil.copytree(cases.ROOT / "aatmatch_fast", tmp_path / "aatmatch_fast", ignore=shutil.ignore_patterns("*.so"))
    if library:
        (tmp_path / "aatmatch_fast/ops/libaatmatch.so").write_bytes(library)
    on_the_cpu = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    ran = subprocess.run(
        [sys.executable, "-c", ELSEWHERE], cwd=tmp_path, env=on_the_cpu, capture_output=True, text=True
    )
    lines = ran.stdout.splitlines()
    assert [line[-1] for line in lines if line.startswith("status")] == list("00022"), ran.stderr
    assert "['embed', 'spread']" in lines and lines[-1] == "refused" and ran.stderr.count(cause) == 2
    assert f"error {evaluate(tmp_path / 'run').error:.2f}%" in ran.stdout and not (tmp_path / "new").exists()


def test_an_ops_first_use_may_be_inside_torch_compile():
    code = """
import torch
from aatmatch_fast import ops, reference
given = torch.randn(4, 3, requires_grad=True), torch.arange(4) % 3, torch.rand(4), torch.zeros(3)
assert "libaatmatch" not in str(torch.ops.loaded_libraries)
loss = torch.compile(ops.masked_cross_entropy, fullgraph=True, backend="aot_eager")(*given)
plain = reference.masked_cross_entropy(*given)
torch.testing.assert_close(*(torch.autograd.grad(each, given[0]) for each in (loss, plain)))
"""
    subprocess.run([sys.executable, "-c", code], cwd=cases.ROOT, check=True)
