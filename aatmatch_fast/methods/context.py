"""What the trainer lends to a method for one step."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from aatmatch_fast import torch_private
from aatmatch_fast.models.classifier import Classifier
from aatmatch_fast.models.probe import head_input
from aatmatch_fast.ranks import Ranks
from aatmatch_fast.streams import Branches, Results, at_once

Loss = Callable[[Tensor], Tensor]
"""From logits to a scalar."""


def joined(model: nn.Module, *images: Tensor) -> Tensor:
    return model(images[0] if len(images) == 1 else torch.cat(images))


@dataclass(frozen=True)
class Context:
    """The networks' passes. They run in the run's precision, and their results are never below float32."""

    ops: Any
    """`aatmatch_fast.ops`, or `aatmatch_fast.reference` on that backend."""
    ranks: Ranks
    """Reductions over the global batch. State must be updated from these, so that every rank agrees."""
    step: Tensor
    """t, counted from 0."""
    progress: Tensor
    """t / T, as the ramps in `aatmatch_fast.ramps` take it."""
    _student: Classifier
    _momentum_model: Classifier
    _bfloat16: bool
    weak_pass: str = "joint"
    """The pass that the pool's weak views get, as `train.weak_pass` names it. `rows.student_views` sees to it."""
    _lend: Callable[[nn.Module], AbstractContextManager[object]] = nullcontext
    _run: Callable[..., Tensor] = joined
    _branches: Branches | None = None

    def beside[T: Results](self, passes: Callable[[], T]) -> Callable[[], T]:
        """Start passes that a GPU may run beside what follows, and give a function that waits for their result.

        That must be called. Until then, no other pass of the same model may update its statistics.
        """
        return self._branches.start(passes) if self._branches else at_once(passes)

    def student(self, images: Tensor, *more: Tensor, update_statistics: bool = True) -> Tensor:
        """Logits in training mode, of all these rows in one pass. One pass a step should update batch norm."""
        norms = [] if update_statistics else list(self._student.modules())
        with _switched(norms, "track_running_stats", False):
            return self._logits(self._student, images, *more)

    def student_features(self, images: Tensor, *, update_statistics: bool = True) -> tuple[Tensor, Tensor]:
        """Logits, and the input of the network's head."""
        head = self._student.heads()[-1]
        seen: list[Tensor] = []
        with head.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
            logits = self.student(images, update_statistics=update_statistics)
        return logits, head_input(head, seen[-1]).to(logits.dtype)

    @torch.no_grad()
    def momentum_model(self, images: Tensor, *, batch_statistics: bool = False) -> Tensor:
        """The momentum model's logits, in eval mode. With `batch_statistics`, its norms act as the student's do."""
        twins = zip(self._student.modules(), self._momentum_model.modules(), strict=True) if batch_statistics else ()
        norms = [twin for own, twin in twins if isinstance(own, torch_private.BatchNorm) and own.training]
        with _switched(norms, "training", True), _switched(norms, "track_running_stats", False):
            return self._logits(self._momentum_model, images)

    def input_gradient(self, images: Tensor, loss: Loss) -> Tensor:
        """The gradient of `loss(student(images))` with respect to the images, which changes no state."""
        return self.traced(images, update_statistics=False)[1](loss)

    def traced(self, images: Tensor, *, update_statistics: bool = True) -> tuple[Tensor, Callable[[Loss], Tensor]]:
        """The student's logits, detached, and a function that gives one `input_gradient` from the same pass."""
        images = images.detach().requires_grad_()
        weights = list(self._student.parameters())
        with torch.enable_grad(), _switched(weights, "requires_grad", False):
            logits = self.student(images, update_statistics=update_statistics)

        def gradient(loss: Loss) -> Tensor:
            # Checkpointing repeats the pass here.
            with torch.enable_grad(), _switched(weights, "requires_grad", False):
                return torch.autograd.grad(loss(logits), images)[0]

        return logits.detach(), gradient

    def _logits(self, model: nn.Module, *images: Tensor) -> Tensor:
        kind = images[0].device.type
        with self._lend(model), torch.autocast(kind, torch.bfloat16, self._bfloat16, cache_enabled=False):
            logits = self._run(model, *images)
        return logits.to(torch.promote_types(logits.dtype, torch.float32))


@contextmanager
def _switched(owners: list[Any], flag: str, value: bool) -> Iterator[None]:
    switched = [owner for owner in owners if getattr(owner, flag, value) != value]
    for owner in switched:
        setattr(owner, flag, value)
    try:
        yield
    finally:
        for owner in switched:
            setattr(owner, flag, not value)
