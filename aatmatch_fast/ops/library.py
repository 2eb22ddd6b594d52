"""The native library, which defines the ops in `torch.ops.aatmatch`. It is loaded when the first one is used."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from aatmatch_fast.errors import InputError

PATH = Path(__file__).with_name("libaatmatch.so")


registrations = torch.library.Library("aatmatch", "IMPL")
waiting: list[Callable[[], object]] | None = []
"""What is to be registered once the ops exist. None from then on."""


def load() -> None:
    """An import does it once and under a lock, and `torch.compile` carries it out in place of tracing it."""
    import aatmatch_fast.ops.loaded  # noqa: F401


def has_cuda() -> bool:
    """Whether this build has CUDA kernels."""
    try:
        from aatmatch_fast.ops.loaded import HAS_CUDA
    except InputError:  # Whatever needs the library says why it cannot be had.
        return False
    return HAS_CUDA


class _Native:
    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_"):  # Tools that inspect a module ask for such names.
            load()
        return getattr(torch.ops.aatmatch, name)


native = _Native()


def when_loaded(register: Callable[[], object]) -> None:
    if waiting is None:
        register()
    else:
        waiting.append(register)


def fake[F: Callable[..., Any]](name: str) -> Callable[[F], F]:
    """Decorates the function that gives the shapes of an op's results."""

    def note(function: F) -> F:
        when_loaded(lambda: torch.library.register_fake(f"aatmatch::{name}", function))
        return function

    return note


def not_differentiable(name: str) -> None:
    """Declare that the op's results never require a gradient, whatever its inputs do."""
    when_loaded(lambda: registrations.impl(name, torch.library.fallthrough_kernel, "Autograd"))
