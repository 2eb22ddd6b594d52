"""Fused ops for the CPU and CUDA. `aatmatch_fast.reference` has the same functions in plain PyTorch."""

from aatmatch_fast.ops.adversarial_step import adversarial_step

__all__ = [
    "adversarial_step",
]
