"""What a method is: views and networks in, loss terms out."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field
from torch import Tensor, nn

from aatmatch_fast import ramps
from aatmatch_fast.augment.batch import Batch, View
from aatmatch_fast.config.method import MethodSettings as MethodSettings
from aatmatch_fast.errors import InputError
from aatmatch_fast.methods.context import Context

Share = Annotated[float, Field(ge=0, le=1)]
Decay = Annotated[float, Field(ge=0, lt=1)]
Weight = Annotated[float, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]

EQUAL_BATCHES: Mapping[str, Any] = {"train.mu": 1}
"""The `usual` of the methods that take as many unlabeled images as labeled ones."""


class RampedSettings(MethodSettings):
    """The settings of a method that brings its unlabeled loss in slowly."""

    ramp_up: Share = 0.4
    """The share of the run over which the unlabeled loss's weight rises to its full value."""
    ramp: Literal["linear", "gaussian"] = "linear"
    """The shape of the rise: x, or exp(−5(1 − x)²)."""
    ramp_steps: int = Field(0, ge=0, le=2**31)
    """The rise takes at least this many steps, so a shorter run ends below the full weight."""

    def ramp_at(self, progress: Tensor, step: Tensor | None = None) -> Tensor:
        """`ramp_steps` counts only if the step is given."""
        shape = ramps.linear if self.ramp == "linear" else ramps.gaussian
        risen = shape(progress, self.ramp_up)
        return risen.minimum(shape(step.double(), self.ramp_steps)) if self.ramp_steps and step is not None else risen


class AveragingSettings(MethodSettings):
    """The settings of a method that keeps running means of its predictions."""

    decay: Decay = 0.999
    """The decay of the running means."""
    decay_warmup: bool = False
    """Cap the decay at (1 + t) / (10 + t), so that the means move in a short run."""

    def share_at(self, step: Tensor) -> Tensor | float:
        """The weight of this step's batch in a mean."""
        return 1 - (ramps.warmed_up(step, self.decay) if self.decay_warmup else self.decay)


@dataclass(frozen=True)
class Task:
    """The sizes that a method's state and heads depend on."""

    classes: int
    pool_size: int
    """The number of training images, labeled or not."""
    label_counts: tuple[int, ...]
    """The number of labeled images in each class."""
    batch_size: int
    """B, over all ranks."""
    mu: int
    features: int | None
    """The width of `Context.student_features`, or None if the network does not end in a linear layer."""


@dataclass(frozen=True)
class Losses:
    """Scalars on the device. Each is a mean over this rank's rows, and the ranks are averaged."""

    terms: dict[str, Tensor]
    """The loss is their sum."""
    metrics: dict[str, Tensor] = field(default_factory=dict)
    """Only logged. The progress bar shows `mask_rate`."""
    pseudo_labels: tuple[Tensor, Tensor] | None = None
    """Not a scalar: the class of each pool row, and its mask or weight. The trainer logs how often they are right."""


class Method(nn.Module):
    """A training method.

    Its parameters are trained with the student's, and its buffers are checkpointed. `forward` is captured
    once and replayed, so it changes state in place and never reads a tensor on the host: see `check_replay`.
    """

    Settings: ClassVar[type[MethodSettings]] = MethodSettings
    usual: ClassVar[Mapping[str, Any]] = {}
    """The method's usual values for other sections' settings, by dotted key. A recipe beats them."""

    labeled_views: tuple[View, ...] = ("weak",)
    """The views of B labeled images."""
    unlabeled_views: tuple[View, ...] = ()
    """The views of μB images from the whole pool. With no labeled views, this is one mixed batch."""
    attacks: bool = False
    """Whether it takes `input_gradient` of the labeled views and the pool's first. Saying so only saves time."""

    def __init__(self, settings: Any, task: Task) -> None:
        super().__init__()
        self.settings = settings
        self.task = task

    def forward(self, batch: Batch, context: Context) -> Losses:
        raise NotImplementedError

    def feature_width(self) -> int:
        """The input width of a head on `Context.student_features`."""
        if self.task.features is None:
            raise InputError(f"{self.settings.name} needs a network whose last layer is an nn.Linear.")
        return self.task.features

    def per_class(self) -> dict[str, Tensor]:
        """State worth showing for each class at the end of a run, such as its threshold."""
        return {}

    def extra_views(self, batch: Batch, context: Context) -> dict[str, Tensor]:
        """Images that the method makes of the pool's first view, by title, for the report."""
        return {}
