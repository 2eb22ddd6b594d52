"""What the build asks of nvcc, and what it says of itself."""

import runpy
from pathlib import Path

import pytest

from aatmatch_fast import _C
from aatmatch_fast.ops import library


@pytest.mark.parametrize(
    ("known", "expected"),
    [
        ("70 75 80 86 89 90", "75-real;80-real;90"),
        ("75 80 86 89 90 100 101 120", "75-real;80-real;90;100-real;120-real"),
    ],
    ids=["nvcc 12.1", "nvcc 12.8"],
)
def test_blackwell_is_built_where_nvcc_can(known, expected, tmp_path):
    nvcc = tmp_path / "nvcc"
    nvcc.write_text(f"#!/bin/sh\nprintf 'sm_%s\\n' {known}\n")
    nvcc.chmod(0o755)
    assert runpy.run_path(Path(__file__).parents[1] / "setup.py")["architectures"](nvcc) == expected


def test_the_library_carries_its_description():
    """A build around a library from another machine reads it there."""
    assert bool(_C.nvcc) == library.has_cuda()
    for fact in ("compiler", "stable_abi", "nvcc", "cuda_architectures"):
        assert f'\nAATMATCH_{fact.upper()}="{getattr(_C, fact)}"\n'.encode() in library.PATH.read_bytes()
