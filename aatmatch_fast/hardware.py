"""The device, and what it does well."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self

import torch

from aatmatch_fast import torch_private
from aatmatch_fast.errors import InputError, TrainingError


@dataclass(frozen=True)
class Machine:
    """The facts that a run's automatic settings follow from."""

    gpu: bool
    bfloat16: bool
    memory: int | None = None
    """A GPU's, in bytes."""
    ranks: int = 1
    kernels: bool = True
    """Whether this build has kernels for the device."""

    @classmethod
    def of(cls, device: torch.device, ranks: int = 1, cuda_kernels: bool = True) -> Self:
        gpu = device.type == "cuda"
        memory = torch.cuda.get_device_properties(device).total_memory if gpu else None
        return cls(gpu, has_bfloat16(device), memory, ranks, cuda_kernels or not gpu)


def find_device(name: str = "auto") -> torch.device:
    """Under `torchrun`, `cuda` and `auto` mean the GPU of the local rank."""
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    kind, _, number = name.partition(":")
    if kind not in ("auto", "cuda") or not (number or "0").isdecimal():
        raise InputError(f"Unknown device: {name!r}. Choose from auto, cpu, cuda and cuda:N.")
    index = int(number or os.environ.get("LOCAL_RANK", "0"))
    if index >= torch.cuda.device_count():
        raise InputError(f"There is no device cuda:{index}: PyTorch sees {torch.cuda.device_count()} GPUs.")
    return torch.device("cuda", index)


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"


def has_bfloat16(device: torch.device) -> bool:
    """Whether the device has bfloat16 instructions. Emulated, the type is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return torch_private.cpu_has_bfloat16()


def fast_dtype(device: torch.device) -> torch.dtype:
    """The lowest precision that the device runs faster than float32, or else float32."""
    if has_bfloat16(device):
        return torch.bfloat16
    return torch.float16 if device.type == "cuda" else torch.float32


def fast_precision(device: torch.device) -> torch.autocast:
    """The context in which a pretrained network embeds and predicts."""
    dtype = fast_dtype(device)
    return torch.autocast(device.type, dtype, enabled=dtype != torch.float32)


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


@contextmanager
def cudnn_tuned(deterministic: bool) -> Iterator[None]:
    """Let cuDNN time its algorithms, or else hold it to repeatable ones."""
    cudnn = torch.backends.cudnn
    before = cudnn.benchmark, cudnn.deterministic
    cudnn.benchmark, cudnn.deterministic = not deterministic, deterministic
    try:
        yield
    finally:
        cudnn.benchmark, cudnn.deterministic = before


@contextmanager
def explained_memory_errors() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        # torch's CPU allocator and oneDNN raise plain RuntimeErrors.
        signs = ("can't allocate memory", "std::bad_alloc")
        if not isinstance(error, MemoryError | torch.OutOfMemoryError) and not any(s in str(error) for s in signs):
            raise
        raise TrainingError(
            "Out of memory. Free the device and run this again, split the batch over more GPUs with torchrun, "
            "or start a new run with a lower --batch-size, --mu or --image-size."
        ) from error
