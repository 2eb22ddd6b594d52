"""The `[optimizer]` section."""

from typing import Literal

from pydantic import Field

from aatmatch_fast.config.section import Section


class OptimizerSettings(Section):
    name: Literal["sgd", "adam", "adamw", "muon"] = "sgd"
    """The update rule, as `torch.optim` defines it. `muon` is for the weights of the hidden layers, and leaves the
    heads, biases and norm layers to `adamw`, at the same rate."""
    lr: float = Field(0.03, gt=0)
    """The learning rate before the schedule and the ramps."""
    rated_steps: int | None = Field(None, ge=1)
    """The longest run that `lr` is for. A run of T steps above it learns at `lr` × √(this / T). A recipe's value does
    not count for a rate that you give."""
    head_lr_factor: float = Field(1.0, gt=0)
    """The network's head, and any that the method adds, learn at this multiple of the rate."""
    momentum: float = Field(0.9, ge=0, lt=1)
    """SGD's or Muon's momentum, and Adam's first decay."""
    nesterov: bool = True
    """Use Nesterov's form of SGD's or Muon's momentum."""
    beta2: float = Field(0.999, ge=0, lt=1)
    """Adam's second decay."""
    eps: float = Field(1e-8, gt=0)
    """The term that keeps Adam's denominator above 0."""
    weight_decay: float = Field(5e-4, ge=0)
    """Applies to parameters of two or more dimensions, and so not to biases or norm layers."""
    schedule: Literal["cosine", "linear", "constant"] = "cosine"
    """`cosine` is cos(7πt / 16T), and `linear` falls to 0."""
    ramp_up: float = Field(0.0, ge=0, le=1)
    """The share of the run over which the rate rises as exp(−5(1 − x)²)."""
    ramp_down: float = Field(0.0, ge=0, le=1)
    """The share of the run, at its end, over which the rate falls as exp(−12.5x²)."""
