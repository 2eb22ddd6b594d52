"""The `[train]` section."""

from typing import Literal

from pydantic import Field

from aatmatch_fast.config.section import Section


class TrainSettings(Section):
    steps: int | None = Field(None, ge=0, le=2**31)
    """The length of the run, T. Unset, it follows from `minutes`, or from the data and the device. 0 leaves
    a fitted head on the frozen network."""
    minutes: float | None = Field(None, gt=0, le=1e6)
    """Fit the run into this time. It is turned into `steps` once, when the run starts."""
    batch_size: int | None = Field(None, ge=1, le=65536)
    """Labeled images per step over all ranks, B. Unset, it follows from the data and the device."""
    mu: int = Field(7, ge=1, le=256)
    """Unlabeled images per labeled one, μ."""
    weak_pass: Literal["joint", "own", "momentum"] = "joint"
    """Whether the views that give the pseudo-labels share the student's pass with the rest, and so its batch
    statistics, get one of their own, which is less work, or go through the momentum model alone, which is least. With
    frozen statistics `joint` and `own` give the same result, so `own` is taken."""
    seed: int = Field(0, ge=0, lt=2**32)
    """Decides the label split, the first weights, the order of the images and their views."""
    backend: Literal["fast", "reference"] = "fast"
    """`reference` is plain eager PyTorch on the same views."""
    device: str = Field("auto", pattern=r"^(auto|cpu|cuda(:\d{1,2})?)$")
    """`cpu`, `cuda` or `cuda:N`. `auto` takes a GPU if there is one."""
    precision: Literal["auto", "fp32", "bf16", "fp64"] = "auto"
    """`auto` is `bf16` for the fast backend on hardware with such instructions. `fp64` needs a CPU."""
    graph: bool = True
    """Replay the fast backend's step as one CUDA graph."""
    deterministic: bool = False
    """Let cuDNN use repeatable algorithms only, so that a GPU run gives the same bits each time."""
    log_every: int = Field(20, ge=1)
    """Steps between lines of `metrics.jsonl`. The host waits for the device only then."""
    eval_every: int | None = Field(None, ge=1)
    """Steps between evaluations, on `val` or else on `test`. Unset, `val` is evaluated ten times."""
    checkpoint_every: int | None = Field(None, ge=1)
    """Steps between checkpoints, on top of the timed ones."""
    checkpoint_minutes: float = Field(3.0, gt=0)
    """The longest time between checkpoints."""
    tensorboard: bool = False
    """Write the metrics for TensorBoard too."""
