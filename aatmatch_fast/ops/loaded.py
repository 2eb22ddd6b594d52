"""Importing this loads the native library."""

from typing import NoReturn

import torch

from aatmatch_fast import torch_private
from aatmatch_fast.errors import InputError
from aatmatch_fast.ops import library

_REMEDY = (
    "Training steps and the fused ops need it. On Linux with GCC, install again with `pip install .` in the checkout. "
    "predict, evaluate, export and a run with --steps 0 work without it."
)

if not library.PATH.exists():
    raise InputError(f"The native library {library.PATH} is not built. {_REMEDY}")
_before = torch_private.op_names()
try:
    torch.ops.load_library(str(library.PATH))
except OSError as error:
    raise InputError(f"Cannot load {library.PATH}: {error.__cause__ or error}. {_REMEDY}") from None

NAMES = sorted(name for name in torch_private.op_names() - _before if name.startswith("aatmatch::"))
HAS_CUDA = any(map(torch_private.has_cuda_kernel, NAMES))


def _refuse_gpu(*args: object, **kwargs: object) -> NoReturn:
    raise RuntimeError(
        "This build of aatmatch-fast has no CUDA kernels. Install it again with nvcc on PATH, or use the CPU."
    )


for _name in [] if HAS_CUDA else NAMES:
    library.registrations.impl(_name, _refuse_gpu, "CUDA")
for _register in library.waiting or ():
    _register()
library.waiting = None
