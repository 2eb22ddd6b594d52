"""Loads the native library, which defines the ops in `torch.ops.aatmatch`."""

from pathlib import Path
from typing import NoReturn

import torch

PATH = Path(__file__).with_name("libaatmatch.so")

if not PATH.exists():
    raise ImportError(f"{PATH} is not built. Run `pip install .` or `python setup.py build_ext --inplace`.")
torch.ops.load_library(str(PATH))

native = torch.ops.aatmatch
NAMES = sorted(name for name in torch._C._dispatch_get_all_op_names() if name.startswith("aatmatch::"))
HAS_CUDA = any(torch._C._dispatch_has_kernel_for_dispatch_key(name, "CUDA") for name in NAMES)

_registrations = torch.library.Library("aatmatch", "IMPL")


def not_differentiable(name: str) -> None:
    """Declare that the op's results never require a gradient, whatever its inputs do."""
    _registrations.impl(name, torch.library.fallthrough_kernel, "Autograd")


def _refuse_gpu(*args: object, **kwargs: object) -> NoReturn:
    raise RuntimeError(
        "This build of aatmatch-fast has no CUDA kernels. Install it again with nvcc on PATH, or use the CPU."
    )


if not HAS_CUDA:
    for _name in NAMES:
        _registrations.impl(_name, _refuse_gpu, "CUDA")
