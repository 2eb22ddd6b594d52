"""Describes the build and the device."""

import platform

import torch

from aatmatch_fast import __version__, hardware
from aatmatch_fast.ops import library


def describe(device: torch.device) -> dict[str, str]:
    """The facts that a bug report needs."""
    library.load()
    from aatmatch_fast import _C

    facts = {
        "aatmatch-fast": __version__,
        "Python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "torch": f"{torch.__version__} (the ops use the stable ABI of {_C.stable_abi})",
        "CPU kernels": f"{_C.compiler}, {_C.instruction_set()}, threads: {torch.get_num_threads()}",
        "CUDA kernels": f"nvcc {_C.nvcc}, for {_C.cuda_architectures}" if _C.nvcc else "not built",
        "device": hardware.device_name(device),
        "bfloat16": "yes" if hardware.has_bfloat16(device) else "no",
    }
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        facts["device"] += f" ({device}, sm_{gpu.major}{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB)"
    return facts
