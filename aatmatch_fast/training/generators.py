"""torch's random generators, which dropout and a method's own draws use."""

from collections.abc import Mapping
from contextlib import AbstractContextManager

import numpy as np
import torch
from torch import Tensor


def forked(device: torch.device) -> AbstractContextManager[None]:
    """Put the generators back afterwards."""
    return torch.random.fork_rng([device] if device.type == "cuda" else [])


def seed(device: torch.device, *entropy: int) -> None:
    for generator in _generators(device).values():
        generator.manual_seed(int(np.random.SeedSequence(entropy).generate_state(1)[0]))


def state(device: torch.device) -> dict[str, Tensor]:
    return {name: generator.get_state() for name, generator in _generators(device).items()}


def load_state(device: torch.device, saved: Mapping[str, Tensor]) -> None:
    for name, generator in _generators(device).items():
        if name in saved:
            generator.set_state(saved[name])


def _generators(device: torch.device) -> dict[str, torch.Generator]:
    if device.type != "cuda":
        return {"cpu": torch.default_generator}
    torch.cuda.init()
    return {"cpu": torch.default_generator, "cuda": torch.cuda.default_generators[device.index]}
