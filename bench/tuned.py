"""The rival: AatMatch's step as fast as stock PyTorch makes it.

Compiled passes, channels-last, mixed precision, fused SGD, `cudnn.benchmark`, no weight gradients in the attack,
and on a GPU one CUDA graph around it all. Its views lie ready in device memory and cost it nothing.
"""

import copy
import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from aatmatch_fast.augment.batch import Batch
from aatmatch_fast.reference import adversarial_step, masked_cross_entropy, update_class_counts


def twin_of(student: nn.Module, *, frozen: bool, tracks: bool = False) -> nn.Module:
    """The student's own weights, in a module that leaves the running statistics alone unless it `tracks` them."""
    shared = {id(p): nn.Parameter(p.detach(), requires_grad=False) if frozen else p for p in student.parameters()}
    twin = copy.deepcopy(student, shared | {id(buffer): buffer for buffer in student.buffers() if tracks})
    for module in twin.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.track_running_stats = tracks
    return twin


class TunedStep:
    """The paper's settings, on one fixed batch. After a call, `loss` is that step's."""

    def __init__(
        self,
        student: nn.Module,
        batch: Batch,
        classes: int,
        pool_size: int,
        dtype: torch.dtype,
        compile: bool = True,
        weak_pass: str = "joint",
    ) -> None:
        self.joint = weak_pass == "joint"
        self.device, self.dtype = batch.images.device, dtype
        gpu = self.device.type == "cuda"
        self.student = student.to(self.device, memory_format=torch.channels_last).train()
        self.attacked = twin_of(self.student, frozen=True, tracks=not self.joint)
        self.untracked = twin_of(self.student, frozen=False)
        self.momentum_model = copy.deepcopy(self.student).eval().requires_grad_(False)
        self.images = batch.images.clone(memory_format=torch.channels_last)
        self.labels, self.index = batch.labels.clone(), batch.index.clone()
        self.table = torch.full((pool_size,), -1, device=self.device)
        self.counts = self.table.new_zeros(classes)
        self.t, self.lr = torch.zeros((), device=self.device), torch.full((), 0.03, device=self.device)

        parameters = list(self.student.parameters())
        groups = [
            {"params": [p for p in parameters if p.ndim > 1], "weight_decay": 5e-4},
            {"params": [p for p in parameters if p.ndim <= 1]},
        ]
        self.optimizer = torch.optim.SGD(groups, self.lr, momentum=0.9, nesterov=True, fused=True)
        self.scaler = torch.amp.GradScaler(self.device.type, init_scale=1024, enabled=dtype == torch.float16)
        states = [model.state_dict().values() for model in (self.momentum_model, self.student)]
        self.floats = [[tensor for tensor in state if tensor.is_floating_point()] for state in states]
        self.integers = [[tensor for tensor in state if not tensor.is_floating_point()] for state in states]

        if compile:
            # Inductor's own CUDA graphs would leave gaps between these parts.
            options = {"coordinate_descent_tuning": True} if gpu else None
            parts = ["count", "joint_pass", "attack_loss", "weak_pass", "strong_pass", "adversarial_pass"]
            parts += ["average"] * gpu
            for name in parts:
                setattr(self, name, torch.compile(getattr(self, name), fullgraph=True, dynamic=False, options=options))
        self.launch = self.step

    def __call__(self) -> None:
        self.launch()

    def capture(self) -> None:
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(3):
                self.step()
        torch.cuda.current_stream().wait_stream(stream)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=stream):
            self.step()
        self.launch = graph.replay

    def step(self) -> None:
        self.optimizer.zero_grad()
        with torch.no_grad():
            thresholds, step_sizes = self.count()
        clean = self.images[: len(self.labels) + len(self.index)].detach().requires_grad_()
        if self.joint:
            loss, target, confidence = self.joint_pass(thresholds)
            (gradient,) = torch.autograd.grad(self.attack_loss(clean, target), clean)
        else:
            climbed, target, confidence = self.weak_pass(clean)
            (gradient,) = torch.autograd.grad(climbed, clean)
            loss = self.strong_pass(target, confidence, thresholds)
        loss = loss + self.adversarial_pass(gradient, target, confidence, thresholds, step_sizes)
        self.scaler.scale(loss).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        with torch.no_grad():
            self.average()
        self.loss = loss.detach()

    def logits(self, model: nn.Module, images: Tensor) -> Tensor:
        with torch.autocast(self.device.type, self.dtype, self.dtype != torch.float32, cache_enabled=False):
            return model(images).float()

    def count(self) -> tuple[Tensor, Tensor]:
        weak = self.images[len(self.labels) :][: len(self.index)]
        update_class_counts(self.logits(self.momentum_model, weak), self.index, self.table, self.counts, 0.95)
        beta = self.counts / self.counts.max().clamp(min=1)
        return beta * 0.95, beta * 3.1e-6

    def joint_pass(self, thresholds: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        labeled, weak, strong = self.logits(self.student, self.images).split([len(self.labels), *[len(self.index)] * 2])
        confidence, guesses = weak.detach().softmax(1).max(1)
        loss = F.cross_entropy(labeled, self.labels) + masked_cross_entropy(strong, guesses, confidence, thresholds)
        return loss, torch.cat([self.labels, guesses]), confidence

    def weak_pass(self, clean: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        logits = self.logits(self.attacked, clean)
        confidence, guesses = logits[len(self.labels) :].detach().softmax(1).max(1)
        target = torch.cat([self.labels, guesses])
        return F.cross_entropy(logits, target, reduction="sum"), target, confidence

    def strong_pass(self, target: Tensor, confidence: Tensor, thresholds: Tensor) -> Tensor:
        images = torch.cat([self.images[: len(self.labels)], self.images[len(target) :]])
        return self.both_losses(self.logits(self.untracked, images), target, confidence, thresholds)

    def both_losses(self, logits: Tensor, target: Tensor, confidence: Tensor, thresholds: Tensor) -> Tensor:
        rows = len(self.labels)
        unlabeled = masked_cross_entropy(logits[rows:], target[rows:], confidence, thresholds)
        return F.cross_entropy(logits[:rows], self.labels) + unlabeled

    def attack_loss(self, clean: Tensor, target: Tensor) -> Tensor:
        return F.cross_entropy(self.logits(self.attacked, clean), target, reduction="sum")

    def adversarial_pass(
        self, gradient: Tensor, target: Tensor, confidence: Tensor, thresholds: Tensor, step_sizes: Tensor
    ) -> Tensor:
        clean = self.images[: len(target)]
        logits = self.logits(self.untracked, adversarial_step(clean, clean, gradient, target, step_sizes, 8 / 255))
        return self.both_losses(logits, target, confidence, thresholds)

    def average(self) -> None:
        share = 1 - ((1 + self.t) / (10 + self.t)).clamp(max=0.999)
        torch._foreach_lerp_(*self.floats, share)  # Compiled, it leaves `share` on the device.
        torch._foreach_copy_(*self.integers)
        self.t += 1
        self.lr.copy_(0.03 * torch.cos(7 * math.pi / 16 / 2**20 * self.t))
