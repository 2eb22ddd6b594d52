"""Every use of a private part of torch, so that a new release is checked in one place."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils._python_dispatch import TorchDispatchMode

BatchNorm = _BatchNorm
"""The base of every batch norm layer."""
DispatchMode = TorchDispatchMode


def cpu_has_bfloat16() -> bool:
    return torch.cpu._is_avx512_bf16_supported()


def writes(tensor: Tensor) -> int:
    """How often it was changed in place."""
    return tensor._version


def parameter_slots(module: nn.Module) -> dict[str, Any]:
    """The live table of the module's own parameters, which takes any tensor."""
    return module._parameters


def attributes(module: nn.Module) -> dict[str, Any]:
    """The module's own, with its parameters and buffers among them."""
    plain = {key: value for key, value in vars(module).items() if key not in ("_buffers", "_parameters")}
    return plain | module._buffers | module._parameters


def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    torch._foreach_copy_(list(targets), list(sources))


def add_to_all(targets: Sequence[Tensor], amounts: Any) -> None:
    torch._foreach_add_(list(targets), amounts)


def zero_all(targets: Sequence[Tensor]) -> None:
    torch._foreach_zero_(list(targets))


def trace(function: Callable[[], None]) -> Callable[[], None]:
    """The ops of one call, to be run again on the same tensors."""
    from torch.fx.experimental.proxy_tensor import make_fx

    return make_fx(lambda: function())()


def op_names() -> set[str]:
    return set(torch._C._dispatch_get_all_op_names())


def has_cuda_kernel(op: str) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(op, "CUDA")


def stop_allocating_to_pool(device: torch.device, pool: tuple[int, int]) -> None:
    torch._C._cuda_endAllocateToPool(device.index, pool)


def release_pool(device: torch.device, pool: tuple[int, int]) -> None:
    torch._C._cuda_releasePool(device.index, pool)


def integer_linear(weight: Tensor, steps: Tensor) -> Callable[[Tensor], Tensor]:
    """oneDNN's product of uint8 rows with an int8 weight, in float32, with each output times its step."""
    packed, zeros = torch.ops.onednn.qlinear_prepack(weight, None), torch.zeros(len(weight), dtype=torch.int64)
    return lambda rows: torch.ops.onednn.qlinear_pointwise(
        rows, 1.0, 0, packed, steps, zeros, None, 1.0, 0, torch.float32, "none", [], ""
    )
