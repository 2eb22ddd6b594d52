"""The ops in plain PyTorch: the definition that the fused ones are tested against.

Nothing here waits for the host or calls compiled code of this project. `aatmatch_fast.ops` documents the
arguments.
"""

from aatmatch_fast.reference.adversarial_step import adversarial_step
from aatmatch_fast.reference.masked_cross_entropy import masked_cross_entropy
from aatmatch_fast.reference.update_class_counts import update_class_counts

__all__ = [
    "adversarial_step",
    "masked_cross_entropy",
    "update_class_counts",
]
