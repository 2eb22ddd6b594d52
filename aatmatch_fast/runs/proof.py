"""The first time that a build meets a GPU, the kernels that a run needs are checked on it."""

import hashlib
from collections.abc import Callable
from contextlib import suppress

import platformdirs
import torch

from aatmatch_fast import hardware
from aatmatch_fast.config.settings import Settings
from aatmatch_fast.errors import InputError, TrainingError
from aatmatch_fast.ops import library
from aatmatch_fast.training.kernel_checks import examine

_LOSSES_AND_UPDATE = ("masked_cross_entropy", "update_class_counts", "adversarial_step", "fused_update")


def kernels_used(settings: Settings) -> dict[str, str]:
    """Each kernel that the run may launch, with the flags that do without it."""
    used = {"make_views": "--pipeline dali"} if settings.augment.pipeline == "native" else {}
    if settings.train.backend == "fast":
        fusion, wide = settings.model.fusion, str(settings.model.name).startswith("wrn")
        used |= dict.fromkeys(_LOSSES_AND_UPDATE, "--backend reference")
        used |= dict.fromkeys(("norm_act", "max_pool"), "--set model.fusion=none") if fusion != "none" else {}
        used |= {"conv_chain": "--set model.fusion=norm"} if fusion == "conv" or (fusion == "auto" and wide) else {}
    return used


def prove_kernels(settings: Settings, device: torch.device, say: Callable[[str], None]) -> None:
    """Stop unless each kernel matches its reference. A pass is remembered, and a failure never is."""
    used = kernels_used(settings)
    if used and device.type == "cuda" and not library.has_cuda():
        raise InputError("This build has no CUDA kernels. Install again with nvcc on PATH, or add --device cpu.")
    passes = platformdirs.user_cache_path("aatmatch") / "kernels" / _meeting(device)
    if not (new := [name for name in used if not (passes / name).exists()]):
        return
    say(f"Checking the kernels on {hardware.device_name(device)}, once for this build and this version of torch.")
    findings = list(examine(device, new))
    with suppress(OSError):  # Then they are checked again next time.
        passes.mkdir(parents=True, exist_ok=True)
        for finding in findings:
            if finding.verdict == "ok":
                (passes / finding.op).touch()
    if failed := [finding for finding in findings if finding.verdict == "FAILED"]:
        flags = " ".join(dict.fromkeys(used[finding.op] for finding in failed))
        lines = [f"The kernel {finding.op} is wrong on this device: {finding.detail:.200}." for finding in failed]
        extra = ' The dali pipeline needs pip install ".[dali]".' * ("dali" in flags)
        advice = f"Start a new run with {flags}, or use --device cpu.{extra} `aatmatch doctor` has the facts to report."
        raise TrainingError("\n".join([*lines, advice]))


def _meeting(device: torch.device) -> str:
    """Names this build on this kind of card under this torch."""
    state = hashlib.sha256(f"{hardware.device_name(device)} {torch.__version__}".encode())
    state.update(library.PATH.read_bytes())
    return state.hexdigest()[:16]
