"""Muon's direction (Jordan et al., 2024) in plain PyTorch."""

import math

import torch
from torch import Tensor

QUINTIC = (3.4445, -4.7750, 2.0315)
"""An iteration turns each singular value s into as + bs³ + cs⁵."""
ITERATIONS = 3
SIZE = 0.2
"""The root mean square of a direction whose singular values are all equal. It is about that of Adam's."""
LEAST_NORM = 1e-12


def muon_direction(gradient: Tensor) -> Tensor:
    """The gradient as a matrix with a row for each output, with its singular values moved towards one size."""
    a, b, c = QUINTIC
    x = gradient.flatten(1) / torch.linalg.vector_norm(gradient).clamp(min=LEAST_NORM)
    for _ in range(ITERATIONS):
        gram = x @ x.T
        x = a * x + b * gram @ x + c * gram @ gram @ x
    return SIZE * math.sqrt(max(x.shape)) * x.reshape(gradient.shape)
