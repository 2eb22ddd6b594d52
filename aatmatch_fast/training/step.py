"""One training step, and all the state that it changes."""

import copy
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from aatmatch_fast import methods, ops, reference
from aatmatch_fast.augment import open_feed
from aatmatch_fast.augment.batch import BatchLayout
from aatmatch_fast.config.config import Config
from aatmatch_fast.data.image_set import UNLABELED, ImageSet
from aatmatch_fast.errors import InputError
from aatmatch_fast.heap import expect_each_step
from aatmatch_fast.methods import Context, Task
from aatmatch_fast.models.classifier import Classifier
from aatmatch_fast.ranks import Ranks
from aatmatch_fast.training.fused_update import FusedUpdate
from aatmatch_fast.training.meter import Meter
from aatmatch_fast.training.schedule import learning_rate, model_momentum
from aatmatch_fast.training.update import PlainUpdate, Update, trainable


class Step:
    """Calling it does the device's work for one step, after `feed.prepare` has done the host's.

    On the fast backend the call never waits for the host and changes its state in place, so it can be replayed.
    The config must be complete: see `defaults.complete`.
    """

    def __init__(
        self,
        config: Config,
        student: Classifier,
        pool: ImageSet,
        classes: int,
        device: torch.device,
        ranks: Ranks,
    ) -> None:
        train = config.train
        assert train.batch_size is not None
        self.config, self.device, self.ranks = config, device, ranks
        self._fast = train.backend == "fast"
        dtype = torch.float64 if train.precision == "fp64" else torch.float32

        self.student = student.to(device, dtype).train()
        if config.model.freeze_statistics:
            for module in self.student.modules():
                if isinstance(module, _BatchNorm):
                    module.eval()
        if config.model.channels_last:
            self.student.to(memory_format=torch.channels_last)
        self.momentum_model = copy.deepcopy(self.student).eval().requires_grad_(False)

        head = student.head()
        features = None if head is None else head.in_features
        label_counts = tuple(np.bincount(pool.labels[pool.labels != UNLABELED], minlength=classes).tolist())
        task = Task(classes, len(pool), label_counts, train.batch_size, train.mu, features)
        self.method = methods.find(config.method.name)(config.method, task).to(device, dtype)

        self._parameters = list(trainable(self.student, self.method).values())
        if not self._parameters:
            raise InputError("The network has no parameter to train: all of them are frozen.")
        if self._fast:
            expect_each_step(sum(parameter.nbytes for parameter in self._parameters), device)  # Their gradients.
        update = FusedUpdate if self._fast else PlainUpdate
        self.update: Update = update(self.student, self.momentum_model, self.method, config.optimizer, ranks)
        self.meter = Meter(device, ranks)
        self.number = torch.zeros((), device=device, dtype=torch.int64)
        self.total = torch.full((), train.steps or 2**31, device=device, dtype=torch.float64)

        self.layout = self._layout(train.batch_size, train.mu)
        self.feed = open_feed(
            pool,
            self.layout,
            config.augment,
            seed=train.seed,
            device=device,
            channels_last=bool(config.model.channels_last),
            rank=ranks.rank,
            ranks=ranks.count,
        )

    def __call__(self) -> None:
        context = self.context()
        with torch.enable_grad():
            losses = self.method(self.feed.batch(self.number), context)
            loss = torch.stack(list(losses.terms.values())).sum()
        gradients = torch.autograd.grad(loss, self._parameters, allow_unused=True)

        lr = learning_rate(context.progress, self.config.optimizer)
        self.update(gradients, lr, model_momentum(self.number.double(), self.config.model))
        self.meter.add(self.number, {"loss": loss, **losses.terms, **losses.metrics, "lr": lr})
        self.number += 1

    def advance(self) -> None:
        """Prepare and run the next step. This reads the step's number on the host."""
        self.feed.prepare(int(self.number))
        self()

    def context(self) -> Context:
        return Context(
            ops if self._fast else reference,
            self.ranks,
            self.number,
            self.number / self.total,
            self.student,
            self.momentum_model,
            self.config.train.precision == "bf16",
        )

    def state(self) -> dict[str, Tensor]:
        """Every tensor that a step changes, by name."""
        modules = {"student": self.student, "momentum_model": self.momentum_model, "method": self.method}
        state = {
            f"{owner}.{name}": tensor.detach()
            for owner, module in modules.items()
            for name, tensor in (*module.named_parameters(), *module.named_buffers())
        }
        state |= {f"optimizer.{name}": tensor for name, tensor in self.update.state().items()}
        state |= {f"meter.{name}": getattr(self.meter, name) for name in ("sums", "count", "first_failure")}
        return state | {"step": self.number}

    def load_state(self, saved: Mapping[str, Tensor]) -> None:
        """Copy a `state` in. No tensor moves, so a captured graph stays valid."""
        state = self.state()
        for name in sorted(state.keys() | saved.keys()):
            if name not in state or name not in saved or state[name].shape != saved[name].shape:
                raise InputError(f"The checkpoint does not fit this network and method: {name} differs.")
        for name, tensor in state.items():
            tensor.copy_(saved[name])

    def _layout(self, batch_size: int, mu: int) -> BatchLayout:
        labeled_views, unlabeled_views = self.method.labeled_views, self.method.unlabeled_views
        labeled, unlabeled = batch_size * bool(labeled_views), batch_size * mu * bool(unlabeled_views)
        if labeled % self.ranks.count or unlabeled % self.ranks.count:
            raise InputError(f"A batch size of {batch_size} cannot be split over {self.ranks.count} ranks.")
        return BatchLayout(labeled, labeled_views, unlabeled, unlabeled_views)
