"""The whole AatMatch step in plain eager PyTorch. The fast path is tested against it."""

import copy
import math
from collections import deque
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn import functional as F

from aatmatch_fast.reference import adversarial_step, masked_cross_entropy, update_class_counts


@dataclass(eq=False)
class AatMatchReference:
    """Trains `student`, which maps pixels in [0, 1] to logits. The defaults are the paper's."""

    student: nn.Module
    classes: int
    pool_size: int
    steps: int = 2**20
    lr: float = 0.03
    weight_decay: float = 5e-4
    momentum: float = 0.999
    tau: float = 0.95
    threshold_floor: float = 0.0
    least_share: float = 0.0
    window: int = 64
    weight_map: str = "convex"
    k: float = 5.0
    epsilon: float = 3.1e-6
    radius: float = 8 / 255
    attack_steps: int = 1
    attack_every: int = 1
    weak_pass: str = "joint"

    def __post_init__(self) -> None:
        parameters = list(self.student.parameters())
        self.t = 0
        self.student.train()
        self.momentum_model = copy.deepcopy(self.student).eval().requires_grad_(False)
        self.table = torch.full((self.pool_size,), -1, device=parameters[0].device)
        self.counts = self.table.new_zeros(self.classes)
        self.recent: deque[Tensor] = deque(maxlen=self.window)
        groups: list[dict[str, Any]] = [
            {"params": [p for p in parameters if p.ndim > 1], "weight_decay": self.weight_decay},
            {"params": [p for p in parameters if p.ndim <= 1]},
        ]
        self.optimizer = torch.optim.SGD(groups, self.lr, momentum=0.9, nesterov=True)

    def step(self, x_weak: Tensor, y: Tensor, u_weak: Tensor, u_strong: Tensor, index: Tensor) -> dict[str, Tensor]:
        """Train on one batch, whose unlabeled rows are the pool's at `index`. Returns the loss terms."""
        terms = self.losses(x_weak, y, u_weak, u_strong, index)
        self.optimizer.zero_grad()
        torch.stack(list(terms.values())).sum().backward()  # Eq. 12
        self.update()
        return {name: term.detach() for name, term in terms.items()}

    def losses(self, x_weak: Tensor, y: Tensor, u_weak: Tensor, u_strong: Tensor, index: Tensor) -> dict[str, Tensor]:
        labeled, unlabeled = len(x_weak), len(u_weak)

        # Eq. 2, 3: count the momentum model's confident predictions, and scale each class by its count.
        with torch.no_grad():
            judged = self.momentum_model(u_weak)
            update_class_counts(judged, index, self.table, self.counts, self.tau)
        beta = self.counts / self.counts.max().clamp(min=1)
        thresholds = (beta * self.tau).clamp(min=self.threshold_floor)
        step_sizes = beta * self.epsilon

        # One pass updates the running statistics: that of the pool's weak views, if the student sees them.
        if self.weak_pass == "joint":
            logits = self.student(torch.cat([x_weak, u_weak, u_strong]))
            x_logits, weak_logits, strong_logits = logits.split([labeled, unlabeled, unlabeled])
        elif self.weak_pass == "momentum":  # Not in the paper.
            weak_logits = judged
            x_logits, strong_logits = self.student(torch.cat([x_weak, u_strong])).split([labeled, unlabeled])
        else:  # When all are attacked, it is the attack's first pass, which has the labeled images too.
            weak_logits = self.student(torch.cat([x_weak, u_weak]) if self.attack_every == 1 else u_weak)[-unlabeled:]
            x_logits, strong_logits = self.untracked(torch.cat([x_weak, u_strong])).split([labeled, unlabeled])
        predicted = weak_logits.detach().softmax(1)
        if self.least_share:  # Not in the paper: each class is due a share, and the rest is split as it has been.
            self.recent.append(predicted.mean(0))
            totals = torch.stack(list(self.recent)).sum(0)
            due = min(self.least_share, 1 / self.classes)
            predicted = predicted * (due + (1 - due * self.classes) * totals / totals.sum()) / totals.clamp(min=1e-12)
            predicted = predicted / predicted.sum(1, keepdim=True)
        confidence, pseudo_labels = predicted.max(1)

        # Eq. 5, 6: climb each image's own loss.
        some = slice(None, None, self.attack_every)
        attacked = clean = torch.cat([x_weak[some], u_weak[some]])
        target = torch.cat([y[some], pseudo_labels[some]])
        for _ in range(self.attack_steps):
            attacked = attacked.detach().requires_grad_()
            loss = F.cross_entropy(self.untracked(attacked), target, reduction="sum")
            (gradient,) = torch.autograd.grad(loss, attacked)
            attacked = adversarial_step(attacked.detach(), clean, gradient, target, step_sizes, self.radius)
        x_attacked_logits, u_attacked_logits = self.untracked(attacked).tensor_split([len(y[some])])

        masked = (thresholds, self.weight_map, self.k, confidence.max())
        return {
            "supervised": F.cross_entropy(x_logits, y),  # Eq. 13
            "unlabeled": masked_cross_entropy(strong_logits, pseudo_labels, confidence, *masked),  # Eq. 9, 10
            "supervised_adversarial": F.cross_entropy(x_attacked_logits, y[some]),  # Eq. 7
            "unlabeled_adversarial": masked_cross_entropy(  # Eq. 11
                u_attacked_logits, pseudo_labels[some], confidence[some], *masked
            ),
        }

    def untracked(self, images: Tensor) -> Tensor:
        """The student in training mode, with its running statistics going to copies that are thrown away."""
        return functional_call(self.student, {name: b.clone() for name, b in self.student.named_buffers()}, images)

    @torch.no_grad()
    def update(self) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = self.lr * math.cos(7 * math.pi * self.t / (16 * self.steps))
        self.optimizer.step()

        # Eq. 1, with the decay warmed up.
        m = min(self.momentum, (1 + self.t) / (10 + self.t))
        for average, own in zip(
            self.momentum_model.state_dict().values(), self.student.state_dict().values(), strict=True
        ):
            average.copy_(m * average + (1 - m) * own if own.is_floating_point() else own)
        self.t += 1
