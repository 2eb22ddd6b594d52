"""The optimiser and the momentum model (Eq. 1), in one kernel for each rule and rate."""

from collections.abc import Collection, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from aatmatch_fast import torch_private
from aatmatch_fast.config.optimizer import OptimizerSettings
from aatmatch_fast.ops.fused_update import fused_update
from aatmatch_fast.ranks import Ranks
from aatmatch_fast.streams import Branches
from aatmatch_fast.training.flat_buffer import FlatBuffer
from aatmatch_fast.training.muon import muon_direction
from aatmatch_fast.training.update import averaged_pairs, decays, initial_state, optimiser_of, trainable


class FusedUpdate:
    """The fast backend's `Update`. It never waits for the host, so it can be captured."""

    def __init__(
        self,
        student: nn.Module,
        momentum_model: nn.Module,
        heads: nn.Module,
        settings: OptimizerSettings,
        ranks: Ranks,
        new: Collection[Tensor] = frozenset(),
    ) -> None:
        named = trainable(student, heads)
        pairs = averaged_pairs(student, momentum_model)
        self._parameters: list[Tensor] = list(named.values())
        self._twins = dict(pairs)
        for tensor in (*self._parameters, *self._twins, *self._twins.values()):
            _close_gaps(tensor)
        self._names = list(named)
        self._settings = settings
        self._state: dict[Tensor, dict[str, Tensor]] = {}
        self._groups: dict[tuple[str, float], list[Tensor]] = {}
        """The parameters that share a launch, by their optimiser and their multiple of the rate."""
        for parameter in self._parameters:
            optimiser = optimiser_of(parameter, settings, new)
            self._state[parameter] = initial_state(parameter, optimiser, parameter.device)
            factor = settings.head_lr_factor if parameter in new else 1
            self._groups.setdefault((optimiser, factor), []).append(parameter)
        buffers = [own for own, _ in pairs if own.is_floating_point() and not isinstance(own, nn.Parameter)]
        self._exchange = _Exchange(self._parameters, buffers, ranks) if ranks.count > 1 else None

    @torch.no_grad()
    def __call__(self, gradients: Sequence[Tensor | None], lr: Tensor, momentum: Tensor) -> None:
        if self._exchange:
            gradients = self._exchange(gradients)
        given = {p: g for p, g in zip(self._parameters, gradients, strict=True) if g is not None}
        only_averaged = [own for own in self._twins if own not in given]
        for (optimiser, factor), parameters in self._groups.items():
            own = {parameter: given[parameter] for parameter in parameters if parameter in given}
            if optimiser == "muon":
                branches = Branches(lr.device)
                directions = {p: branches.start(partial(self._muon, p, gradient)) for p, gradient in own.items()}
                own = {parameter: direction() for parameter, direction in directions.items()}
            if own or only_averaged:
                self._apply(self._rule(optimiser), own, only_averaged, lr if factor == 1 else lr * factor, momentum)
                only_averaged = []

    def _rule(self, optimiser: str) -> str:
        """The kernel's. Muon's direction has had its momentum, and plain SGD's weight decay is the decoupled kind."""
        if optimiser == "sgd" and self._settings.momentum > 0:
            return "nesterov" if self._settings.nesterov else "momentum"
        return "sgd" if optimiser == "muon" else optimiser

    def _muon(self, parameter: Tensor, gradient: Tensor) -> Tensor:
        buffer, beta = self._state[parameter]["momentum_buffer"], self._settings.momentum
        if self._exchange:
            torch.where(self._exchange.used[parameter] > 0, gradient.add(buffer, alpha=beta), buffer, out=buffer)
        else:
            torch.add(gradient, buffer, alpha=beta, out=buffer)
        return muon_direction(gradient.add(buffer, alpha=beta) if self._settings.nesterov else buffer)

    def _apply(
        self, rule: str, given: dict[Tensor, Tensor], only_averaged: list[Tensor], lr: Tensor, momentum: Tensor
    ) -> None:
        # The op takes the tensors with a gradient first, and those with an average last.
        optimised = sorted(given, key=lambda parameter: parameter in self._twins)
        tensors = optimised + only_averaged
        averages = [self._twins[own] for own in tensors if own in self._twins]
        used = torch.stack([self._exchange.used[p] for p in optimised]) if self._exchange and given else None

        if rule in ("adam", "adamw") and optimised:
            steps = [self._state[parameter]["step"] for parameter in optimised]
            if used is None:
                torch_private.add_to_all(steps, 1)
            else:
                torch_private.add_to_all(steps, (used > 0).double().unbind())
        fused_update(
            tensors,
            [given[parameter] for parameter in optimised],
            [slot for parameter in optimised for slot in self._state[parameter].values()],
            averages,
            lr,
            momentum,
            rule=rule,
            weight_decays=[self._settings.weight_decay * decays(parameter) for parameter in optimised],
            betas=(self._settings.momentum, self._settings.beta2),
            eps=self._settings.eps,
            used=used,
        )
        torch.autograd.graph.increment_version(optimised + averages)

    def state(self) -> dict[str, Tensor]:
        return {
            f"{slot}.{name}": tensor
            for name, slots in zip(self._names, self._state.values(), strict=True)
            for slot, tensor in slots.items()
        }


class _Exchange:
    """Averages the gradients and the float buffers over the ranks, with one all-reduce.

    A rank that has no gradient for a parameter sends zeros. Afterwards `used[parameter]` is above 0 if any rank
    had one, so all of them make the same update.
    """

    def __init__(self, parameters: list[Tensor], buffers: list[Tensor], ranks: Ranks) -> None:
        self._buffers, self._ranks = buffers, ranks
        self._flat = FlatBuffer([*parameters, *buffers, parameters[0].new_empty(len(parameters))])
        *views, self._flags = self._flat.views
        self._gradients, self._statistics = views[: len(parameters)], views[len(parameters) :]
        self.used = dict(zip(parameters, self._flags.unbind(), strict=True))

    def __call__(self, gradients: Sequence[Tensor | None]) -> list[Tensor]:
        self._flags.fill_(1)
        places, values = list(self._statistics), list(self._buffers)
        for place, flag, gradient in zip(self._gradients, self.used.values(), gradients, strict=True):
            if gradient is None:
                torch_private.zero_all([place, flag])
            else:
                places.append(place)
                values.append(gradient)
        if places:
            torch_private.copy_all(places, values)
        self._ranks.average_(self._flat.data)
        if self._buffers:
            torch_private.copy_all(self._buffers, self._statistics)
        return self._gradients


def _close_gaps(tensor: Tensor) -> None:
    """Give a slice or an expanded view memory of its own, since the kernel walks memory and not indices."""
    if torch.empty_like(tensor).stride() != tensor.stride():
        tensor.data = tensor.detach().clone()
