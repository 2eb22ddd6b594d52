"""The weights that a step's passes run on, and the sums of their gradients.

Autocast casts each weight in each pass, and autograd casts each gradient back and adds it to the other passes'.
That is a launch for every tensor. Here the same arithmetic takes one launch for a whole list of them.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor, nn

from aatmatch_fast import torch_private
from aatmatch_fast.models.fused import autocast_weights


class _Loan(NamedTuple):
    """What one pass has for itself, by parameter."""

    leaves: dict[Tensor, Tensor]
    """They share the memory of the weights or their copies, and keep this pass's gradients apart."""
    widened: dict[Tensor, Tensor]
    """Room for the copies' gradients in float32."""


class Lender:
    """Puts stand-ins in the place of the parameters of `models`, for one pass at a time.

    The models must be built-in networks, since other code may change a weight or read it in float32 as it runs.
    `parameters` are all that the step trains, whether they are lent or not.
    """

    def __init__(self, models: Sequence[nn.Module], parameters: Sequence[Tensor], bfloat16: bool) -> None:
        self._parameters = parameters
        self._places = {
            model: [
                (layer, name, weight)
                for layer in model.modules()
                for name, weight in layer.named_parameters(recurse=False, remove_duplicate=False)
            ]
            for model in models
        }
        rounded = [weight for model in models for weight in autocast_weights(model)] if bfloat16 else []
        self._copies = {weight: torch.empty_like(weight, dtype=torch.bfloat16) for weight in rounded}
        self._loans: list[_Loan] = []
        self._lent = 0

    @torch.no_grad()
    def begin(self) -> None:
        """Start a step. The copies are made anew, so they cannot be stale, whatever has written to the weights."""
        self._lent = 0
        _copy(self._copies, {weight: weight for weight in self._copies})

    @contextmanager
    def lend(self, model: nn.Module) -> Iterator[None]:
        places = self._places.get(model, [])
        learning = [weight for _, _, weight in places if weight.requires_grad and torch.is_grad_enabled()]
        stand_ins = self._copies | (self._leaves(learning) if learning else {})
        try:
            for layer, name, weight in places:
                torch_private.parameter_slots(layer)[name] = stand_ins.get(weight, weight)
            yield
        finally:
            for layer, name, weight in places:
                torch_private.parameter_slots(layer)[name] = weight

    def gradients(self, loss: Tensor) -> list[Tensor | None]:
        """As `torch.autograd.grad` gives them for `parameters`, which also adds the passes from last to first."""
        loans = [*reversed(self._loans[: self._lent]), _Loan({weight: weight for weight in self._parameters}, {})]
        found = iter(torch.autograd.grad(loss, [t for loan in loans for t in loan.leaves.values()], allow_unused=True))
        totals: dict[Tensor, Tensor] = {}
        for leaves, widened in loans:
            parts = {w: part for w, part in zip(leaves, islice(found, len(leaves)), strict=True) if part is not None}
            wide = {weight: widened[weight] for weight in parts if weight in widened}
            _copy(wide, parts)
            parts |= wide
            if both := [weight for weight in parts if weight in totals]:
                torch_private.add_to_all([totals[weight] for weight in both], [parts[weight] for weight in both])
            totals = parts | totals
        return [totals.get(weight) for weight in self._parameters]

    def _leaves(self, weights: Sequence[Tensor]) -> dict[Tensor, Tensor]:
        """Those of the step's next pass. They are made in the first step, and kept."""
        if self._lent == len(self._loans):
            leaves = {weight: self._copies.get(weight, weight).detach().requires_grad_() for weight in weights}
            self._loans.append(_Loan(leaves, {w: torch.empty_like(w) for w in weights if w in self._copies}))
        leaves = self._loans[self._lent].leaves
        self._lent += 1
        for weight, leaf in leaves.items():
            leaf.data = self._copies.get(weight, weight)  # The weight may have been given other memory since.
        return leaves


def _copy(targets: Mapping[Tensor, Tensor], sources: Mapping[Tensor, Tensor]) -> None:
    if targets:
        torch_private.copy_all(list(targets.values()), [sources[weight] for weight in targets])
