"""The `[model]` section."""

from typing import Annotated, Literal

from pydantic import Field

from aatmatch_fast.config.data import LARGEST_SIDE
from aatmatch_fast.config.section import Section

Fusion = Literal["auto", "none", "norm", "conv"]


class ModelSettings(Section):
    name: str | None = None
    """A built-in network, `timm/NAME`, `hf-hub:OWNER/NAME` or a folder. Unset, it follows from the data."""
    weights: str | None = None
    """A file to take a timm network's pretrained weights from: safetensors, or a state dict."""
    pretrained: bool = True
    """Start a timm network from its published weights."""
    head: Literal["random", "class-means", "ridge", "spread"] = "random"
    """How the last layer starts: as it was made, from the mean features of each class's labeled images, or fitted to
    the features, with the labels alone or with the labels spread. A fitted head is fitted again after the steps."""
    side: int | None = Field(None, ge=8, le=LARGEST_SIDE)
    """The square that a network with a fitted head sees. Unset, it is its own, or 224 if that is above 384."""
    int8: bool | None = None
    """On an x86 CPU without bfloat16, embed and predict with linear layers on 8-bit integers. Unset, it is on for
    DINOv2-S with a fitted head, unless float32, float64 or the reference backend is asked for."""
    tuned_blocks: Annotated[int, Field(ge=1)] | Literal["all"] = "all"
    """How many of a pretrained network's last blocks are trained. What comes before them is frozen."""
    freeze_statistics: bool = False
    """Make batch norm use the running statistics that it starts with, in training too."""
    fusion: Fusion = "norm"
    """What the fast backend fuses in a built-in network: its norm layers, or a Wide ResNet's convolutions too. `auto`
    fuses those on a Hopper GPU in bfloat16."""
    channels_last: bool | None = None
    """Unset, it is on for the fast backend, except with a module of your own, which may call `view`."""
    momentum: float = Field(0.999, ge=0, lt=1)
    """The momentum model's decay, m."""
    momentum_warmup: bool = True
    """Cap the decay at (1 + t) / (10 + t), so that a short run's momentum model forgets its random start."""

    @property
    def fits_head(self) -> bool:
        return self.head in ("ridge", "spread")
