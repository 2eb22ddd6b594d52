"""One training step, and all the state that it changes."""

import copy
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from aatmatch_fast import methods, ops, reference, torch_private
from aatmatch_fast.augment import open_feed
from aatmatch_fast.augment.batch import BatchLayout, View
from aatmatch_fast.augment.own import Augmentation, AugmentedFeed
from aatmatch_fast.config.settings import Settings
from aatmatch_fast.data.image_set import UNLABELED, ImageSet
from aatmatch_fast.errors import InputError
from aatmatch_fast.methods import Context, Task
from aatmatch_fast.models.classifier import Classifier
from aatmatch_fast.models.fused import is_fused
from aatmatch_fast.ranks import Ranks
from aatmatch_fast.streams import Branches
from aatmatch_fast.training.frozen_part import FrozenPart
from aatmatch_fast.training.fused_update import FusedUpdate
from aatmatch_fast.training.hidden_labels import HiddenLabels
from aatmatch_fast.training.lender import Lender
from aatmatch_fast.training.meter import Meter
from aatmatch_fast.training.schedule import learning_rate, model_momentum
from aatmatch_fast.training.update import PlainUpdate, Update, trainable


class Step:
    """Calling it does the device's work for one step, after `feed.prepare` has done the host's.

    On the fast backend the call never waits for the host and changes its state in place, so it can be replayed.
    The settings must be resolved. `hidden` has the pool's labels that were hidden, and is unlabeled elsewhere.
    """

    def __init__(
        self,
        settings: Settings,
        student: Classifier,
        pool: ImageSet,
        classes: int,
        device: torch.device,
        ranks: Ranks,
        hidden: NDArray[np.int64] | None = None,
        augment: Mapping[View, Augmentation] = {},
    ) -> None:
        train = settings.train
        assert train.batch_size is not None
        self.settings, self.device, self.ranks = settings, device, ranks
        self._fast = train.backend == "fast"
        dtype = torch.float64 if train.precision == "fp64" else torch.float32

        self.student = student.to(device, dtype).train()
        if settings.model.channels_last:
            self.student.to(memory_format=torch.channels_last)
        for name in student.cut.frozen if student.cut else ():
            student.get_submodule(name).eval()
        frozen: list[Tensor] = [parameter for parameter in student.parameters() if not parameter.requires_grad]
        for module in student.modules():
            if settings.model.freeze_statistics and isinstance(module, torch_private.BatchNorm):
                frozen += module.eval().buffers()
        shared = {id(tensor): tensor for tensor in frozen}
        self.momentum_model = copy.deepcopy(self.student, dict(shared)).eval().requires_grad_(False)

        heads = student.heads()
        features = heads[-1].weight.shape[1] if heads else None
        label_counts = tuple(np.bincount(pool.labels[pool.labels != UNLABELED], minlength=classes).tolist())
        task = Task(classes, len(pool), label_counts, train.batch_size, train.mu, features)
        self.method = methods.find(settings.method.name)(settings.method, task).to(device, dtype)

        parameters = list(trainable(self.student, self.method).values())
        if not parameters:
            raise InputError("The network has no parameter to train: all of them are frozen.")
        self.frozen = {name: _checksum(tensor) for name, tensor in self._tensors().items() if id(tensor) in shared}
        """What is not trained, by name, with its first checksum. The momentum model has no copy of its own."""
        new = {parameter for module in (*heads, self.method) for parameter in module.parameters()}
        update = FusedUpdate if self._fast else PlainUpdate
        self.update: Update = update(self.student, self.momentum_model, self.method, settings.optimizer, ranks, new)
        self._built_in = self._fast and is_fused(settings.model)
        lent = [self.student, self.momentum_model] if self._built_in else []
        self._lender = Lender(lent, parameters, train.precision == "bf16")
        self.meter = Meter(device, ranks)
        self._hidden = None if hidden is None else HiddenLabels(hidden, device)
        self.number = torch.zeros((), device=device, dtype=torch.int64)
        self.total = torch.full((), train.steps or 2**31, device=device, dtype=torch.float64)

        self.layout = self._layout(train.batch_size, train.mu)
        self.feed = open_feed(
            pool,
            self.layout,
            settings.augment,
            seed=train.seed,
            device=device,
            channels_last=bool(settings.model.channels_last),
            rank=ranks.rank,
            ranks=ranks.count,
        )
        if augment:
            self.feed = AugmentedFeed(self.feed, self.layout, augment, device)

    def __call__(self) -> None:
        self._lender.begin()
        context, batch = replace(self.context(), _lend=self._lender.lend), self.feed.batch(self.number)
        if self._fast and (cut := self.student.cut) and cut.clean:
            context = replace(context, _run=FrozenPart(cut, self.momentum_model, batch, self.method.attacks))
        if self._built_in:  # Other networks may write to their own state in any pass.
            context = replace(context, _branches=Branches(self.device))
        with torch.enable_grad():
            losses = self.method(batch, context)
            loss = torch.stack(list(losses.terms.values())).sum()
        gradients = self._lender.gradients(loss)

        lr = learning_rate(context.progress, self.total, self.settings.optimizer)
        self.update(gradients, lr, model_momentum(self.number.double(), self.settings.model))
        scores = self._hidden.score(batch.index, *losses.pseudo_labels) if self._hidden and losses.pseudo_labels else {}
        self.meter.add(self.number, {"loss": loss, **losses.terms, **losses.metrics, "lr": lr}, scores)
        self.number += 1

    def advance(self) -> None:
        """Prepare and run the next step. This reads the step's number on the host."""
        self.feed.prepare(int(self.number))
        self()

    def context(self) -> Context:
        """One whose passes run on the parameters themselves, so it serves outside a step too."""
        weak_pass = self.settings.train.weak_pass
        return Context(
            ops if self._fast else reference,
            self.ranks,
            self.number,
            self.number / self.total,
            self.student,
            self.momentum_model,
            self.settings.train.precision == "bf16",
            "own" if weak_pass == "joint" and self.settings.model.freeze_statistics else weak_pass,
        )

    def state(self) -> dict[str, Tensor]:
        """Every tensor that a step reads or changes, by name."""
        state = {name: tensor.detach() for name, tensor in self._tensors().items()}
        state |= {f"optimizer.{name}": tensor for name, tensor in self.update.state().items()}
        state |= {f"meter.{name}": getattr(self.meter, name) for name in ("sums", "count", "first_failure")}
        return state | {"step": self.number}

    def changed_state(self) -> dict[str, Tensor]:
        """`state` without what is frozen, unless the network has changed that by itself."""
        state, frozen = self.state().items(), self.frozen
        return {name: t for name, t in state if name not in frozen or not torch.equal(frozen[name], _checksum(t))}

    def load_state(self, saved: Mapping[str, Tensor]) -> None:
        """Copy a `state` or a `changed_state` in. No tensor moves, so a captured graph stays valid."""
        state = self.state()
        for name in sorted((state.keys() - self.frozen.keys()) | saved.keys()):
            if name not in state or name not in saved or state[name].shape != saved[name].shape:
                raise InputError(f"The checkpoint does not fit this network and method: {name} differs.")
        for name, tensor in saved.items():
            state[name].copy_(tensor)

    def _tensors(self) -> dict[str, Tensor]:
        modules = {"student": self.student, "momentum_model": self.momentum_model, "method": self.method}
        return {
            f"{owner}.{name}": tensor
            for owner, module in modules.items()
            for name, tensor in (*module.named_parameters(), *module.named_buffers())
        }

    def _layout(self, batch_size: int, mu: int) -> BatchLayout:
        labeled_views, unlabeled_views = self.method.labeled_views, self.method.unlabeled_views
        labeled, unlabeled = batch_size * bool(labeled_views), batch_size * mu * bool(unlabeled_views)
        if labeled % self.ranks.count or unlabeled % self.ranks.count:
            raise InputError(f"A batch size of {batch_size} cannot be split over {self.ranks.count} ranks.")
        return BatchLayout(labeled, labeled_views, unlabeled, unlabeled_views)


def _checksum(tensor: Tensor) -> Tensor:
    return torch.linalg.vector_norm(tensor.detach().double())
