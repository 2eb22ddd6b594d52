"""3×3 convolutions with the batch norm, the activation and the residual sum inside them, in Triton."""

from aatmatch_fast.ops.conv.chain import Layer, check_runnable, conv_chain
from aatmatch_fast.ops.conv.tiles import CHANNELS

__all__ = ["CHANNELS", "Layer", "check_runnable", "conv_chain"]
