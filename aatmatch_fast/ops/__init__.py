"""Fused ops for the CPU and CUDA. `aatmatch_fast.reference` has the same functions in plain PyTorch."""

from aatmatch_fast.ops.adversarial_step import adversarial_step
from aatmatch_fast.ops.masked_cross_entropy import masked_cross_entropy
from aatmatch_fast.ops.update_class_counts import update_class_counts

__all__ = [
    "adversarial_step",
    "masked_cross_entropy",
    "update_class_counts",
]
