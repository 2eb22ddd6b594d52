"""The CUDA kernels pass their ops' own tests on the host, and the shim catches what it is meant to."""

import os
import platform
import subprocess

import pytest

from tests.shim import build

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="the shim's fibres are for x86-64")


def test_every_kernel_passes_its_ops_tests(tmp_path):
    files = set()
    for op in {source.parent.name for source in build.SOURCES}:
        found = set(build.ROOT.glob(f"tests/**/test_{op}.py"))
        assert found, f"csrc/{op} has no test_{op}.py"
        files |= found
    launches = tmp_path / "launches"
    assert build.run_tests(["-q", "-x", *sorted(files)], SHIM_LAUNCHES=str(launches)) == 0

    offsets = set(launches.read_text().split())
    symbols = subprocess.check_output(["nm", "--demangle", build.LIBRARY], text=True).splitlines()
    launched = "\n".join(symbol for symbol in symbols if symbol[:16] in offsets)
    names = build.kernel_names()
    assert names
    assert not [name for name in names if f"::{name}<" not in launched and f"::{name}(" not in launched]


@pytest.mark.parametrize("order", build.ORDERS)
@pytest.mark.parametrize(
    ("fault", "report"),
    [
        ("none", ""),
        ("missing_barrier", "wrong result"),
        ("stale_shared", "wrong result"),
        ("split_barrier", "different barriers"),
        ("absent_lane", "deadlock"),
        ("global_overrun", "heap-buffer-overflow"),
        ("shared_overrun", "out of bounds"),
        ("misaligned", "misaligned"),
    ],
)
def test_the_shim_catches(fault, report, order):
    build.build(build.FAULTS)
    environment = os.environ | {"ASAN_OPTIONS": build.ASAN_OPTIONS + ":symbolize=0"}
    result = subprocess.run([build.FAULTS, fault, order], env=environment, capture_output=True, text=True)
    assert (result.returncode != 0) == bool(report)
    assert report in result.stderr
