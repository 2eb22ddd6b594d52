"""The optimiser and the momentum model (Eq. 1), in stock PyTorch."""

from collections.abc import Collection, Sequence
from typing import Protocol

import torch
from torch import Tensor, nn

from aatmatch_fast.config.optimizer import OptimizerSettings
from aatmatch_fast.ranks import Ranks
from aatmatch_fast.reference.muon import muon_direction


class Update(Protocol):
    """Made from `(student, momentum_model, heads, settings, ranks, new)`, once the modules are on their device.

    The parameters in `new` learn at `settings.head_lr_factor` times the rate, and never by Muon.
    """

    def __call__(self, gradients: Sequence[Tensor | None], lr: Tensor, momentum: Tensor) -> None:
        """Apply this rank's gradients, one for each of `trainable(student, heads)`, then move the average.

        Gradients and the student's float buffers are first averaged over the ranks. A parameter whose gradient
        is None is left alone, as `torch.optim` leaves it. `lr` and `momentum` are float64 scalars on the device.
        """

    def state(self) -> dict[str, Tensor]:
        """The optimiser's own live tensors, as `SLOT.PARAMETER`. Copying into them restores it."""


def trainable(student: nn.Module, heads: nn.Module) -> dict[str, nn.Parameter]:
    """The parameters that get gradients. A tied one appears once."""
    both = nn.ModuleDict({"student": student, "method": heads})
    return {name: parameter for name, parameter in both.named_parameters() if parameter.requires_grad}


def decays(parameter: Tensor) -> bool:
    return parameter.ndim > 1


def optimiser_of(parameter: Tensor, settings: OptimizerSettings, new: Collection[Tensor]) -> str:
    return "adamw" if settings.name == "muon" and (parameter.ndim < 2 or parameter in new) else settings.name


def initial_state(parameter: Tensor, optimiser: str, counting_on: torch.device) -> dict[str, Tensor]:
    """A parameter's optimiser state, under `torch.optim`'s names."""
    if optimiser in ("sgd", "muon"):
        return {"momentum_buffer": torch.zeros_like(parameter)}
    moments = {slot: torch.zeros_like(parameter) for slot in ("exp_avg", "exp_avg_sq")}
    return moments | {"step": torch.zeros((), device=counting_on, dtype=torch.float64)}


def averaged_pairs(student: nn.Module, momentum_model: nn.Module) -> list[tuple[Tensor, Tensor]]:
    """Each tensor of the student's state, once, with its twin in the momentum model, unless the two share it."""
    twins = momentum_model.state_dict(keep_vars=True)
    state = student.state_dict(keep_vars=True).items()
    pairs = {id(own): (own, twins[name]) for name, own in state if isinstance(own, Tensor)}
    return [(own, twin) for own, twin in pairs.values() if own is not twin]


class PlainUpdate:
    """The reference backend's update. It reads the learning rate on the host, so it cannot be captured."""

    def __init__(
        self,
        student: nn.Module,
        momentum_model: nn.Module,
        heads: nn.Module,
        settings: OptimizerSettings,
        ranks: Ranks,
        new: Collection[Tensor] = frozenset(),
    ) -> None:
        self._parameters = trainable(student, heads)
        self._pairs = averaged_pairs(student, momentum_model)
        self._ranks, self._settings = ranks, settings
        optimisers = {p: optimiser_of(p, settings, new) for p in self._parameters.values()}
        self._state: dict[Tensor, dict[str, Tensor]] = {
            p: initial_state(p, name, torch.device("cpu")) for p, name in optimisers.items()
        }
        self._by_muon = {p for p, name in optimisers.items() if name == "muon"}
        stock = [p for p in optimisers if p not in self._by_muon]
        groups = [
            {
                "params": [p for p in stock if (decays(p), p in new) == (decayed, is_new)],
                "weight_decay": decay,
                "factor": factor,
            }
            for is_new, factor in ((False, 1.0), (True, settings.head_lr_factor))
            for decayed, decay in ((True, settings.weight_decay), (False, 0.0))
        ]
        self._optimizer: torch.optim.Optimizer
        if settings.name == "sgd":
            nesterov = settings.nesterov and settings.momentum > 0
            self._optimizer = torch.optim.SGD(groups, settings.lr, settings.momentum, nesterov=nesterov)
        else:
            adam = torch.optim.Adam if settings.name == "adam" else torch.optim.AdamW
            self._optimizer = adam(groups, settings.lr, (settings.momentum, settings.beta2), settings.eps)
        # torch.optim would make these at the first step, too late for a checkpoint to be copied into them.
        self._optimizer.state.update({parameter: self._state[parameter] for parameter in stock})

    @torch.no_grad()
    def __call__(self, gradients: Sequence[Tensor | None], lr: Tensor, momentum: Tensor) -> None:
        for parameter, gradient in zip(self._parameters.values(), gradients, strict=True):
            parameter.grad = None if gradient is None else torch.empty_like(parameter).copy_(gradient)
            if parameter.grad is not None:
                self._ranks.average_(parameter.grad)
                if parameter in self._by_muon:
                    self._muon(parameter, parameter.grad, float(lr))
                    parameter.grad = None
        for group in self._optimizer.param_groups:
            group["lr"] = float(lr) * group["factor"]
        self._optimizer.step()
        self._optimizer.zero_grad()

        share = 1 - float(momentum)
        for own, average in self._pairs:
            if not own.is_floating_point():
                average.copy_(own)
                continue
            if not isinstance(own, nn.Parameter):
                self._ranks.average_(own)
            average.lerp_(own, share)

    def state(self) -> dict[str, Tensor]:
        return {
            f"{slot}.{name}": tensor
            for name, parameter in self._parameters.items()
            for slot, tensor in self._state[parameter].items()
        }

    def _muon(self, parameter: Tensor, gradient: Tensor, lr: float) -> None:
        """`torch.optim.Muon` takes no convolution, and iterates in bfloat16."""
        settings, buffer = self._settings, self._state[parameter]["momentum_buffer"]
        buffer.mul_(settings.momentum).add_(gradient)
        direction = muon_direction(gradient + settings.momentum * buffer if settings.nesterov else buffer)
        parameter.mul_(1 - lr * settings.weight_decay).sub_(lr * direction)
