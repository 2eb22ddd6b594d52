"""Muon's direction, with the iteration on the small side of the matrix."""

import math

import torch
from torch import Tensor

from aatmatch_fast.reference.muon import ITERATIONS, LEAST_NORM, QUINTIC, SIZE


def muon_direction(gradient: Tensor) -> Tensor:
    """As `reference.muon.muon_direction`, with two products of the whole matrix in all.

    An iteration multiplies X by a polynomial P of its Gram matrix G, and so turns G into PGP. Only the product of
    the polynomials has to meet X. Rounding errors in G grow twelvefold in each iteration, which three can afford.
    """
    moved = gradient.movedim(1, -1)  # The order of the columns does not matter, and this one copies nothing.
    matrix = moved.flatten(1)
    tall = matrix.shape[0] > matrix.shape[1]
    x = matrix / torch.linalg.vector_norm(matrix).clamp(min=LEAST_NORM)
    gram = x.T @ x if tall else x @ x.T
    product = polynomial = _polynomial(gram)
    for _ in range(ITERATIONS - 1):
        gram = polynomial @ gram @ polynomial
        polynomial = _polynomial(gram)
        product = polynomial @ product
    product *= SIZE * math.sqrt(max(matrix.shape))
    return (x @ product if tall else product @ x).view(moved.shape).movedim(-1, 1)


def _polynomial(gram: Tensor) -> Tensor:
    a, b, c = QUINTIC
    polynomial = torch.addmm(gram, gram, gram, beta=b, alpha=c)
    polynomial.diagonal().add_(a)
    return polynomial
