"""Checks every op against its reference on a device."""

import copy
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from aatmatch_fast import ops, reference
from aatmatch_fast.augment.operations import IDENTITY_ROW, operation_table
from aatmatch_fast.config.augment import AugmentSettings
from aatmatch_fast.config.optimizer import OptimizerSettings
from aatmatch_fast.models.fused import layers_of
from aatmatch_fast.models.wide_resnet import ResidualBlock
from aatmatch_fast.ops import conv, views
from aatmatch_fast.ops.max_pool import max_pool
from aatmatch_fast.ops.norm_act import norm_act
from aatmatch_fast.ranks import Ranks
from aatmatch_fast.training import generators
from aatmatch_fast.training.fused_update import FusedUpdate
from aatmatch_fast.training.update import PlainUpdate

Pairs = Iterator[tuple[Tensor, Tensor]]
"""Results of an op, each with what it should be."""

EXACT = 0.0
FLOAT32 = 1e-5
FLOAT16 = 2e-3


@dataclass(frozen=True)
class Finding:
    op: str
    verdict: Literal["ok", "FAILED", "not used"]
    detail: str


class NotUsed(Exception):
    """The op is not meant for this device."""


def examine(device: torch.device, names: Iterable[str] | None = None) -> Iterator[Finding]:
    """Check each op in turn. One that raises is a finding too, and the rest are still checked."""
    for op in CHECKS if names is None else names:
        check, bound = CHECKS[op]
        try:
            with generators.forked(device):
                generators.seed(device, 0)
                error = torch.stack([_relative_error(*pair) for pair in check(device)]).max().item()
        except NotUsed as reason:
            yield Finding(op, "not used", str(reason))
        except Exception as failure:
            yield Finding(op, "FAILED", f"{type(failure).__name__}: {failure}")
        else:
            detail = f"relative error {error:.1e}, at most {bound:.0e}" if error else "equal"
            yield Finding(op, "ok" if error <= bound else "FAILED", detail)


def _relative_error(actual: Tensor, expected: Tensor) -> Tensor:
    actual, expected = (tensor.detach().cpu().double() for tensor in (actual, expected))
    return (actual - expected).norm() / expected.norm().clamp(min=1e-30)


def _masked_cross_entropy(device: torch.device) -> Pairs:
    for classes in (10, 1000):
        logits = 3 * torch.randn(448, classes, device=device)
        target = torch.randint(classes, (448,), device=device)
        confidence, thresholds = torch.rand(448, device=device), torch.rand(classes, device=device)
        results = []
        for module, leaf in ((ops, logits), (reference, logits.double())):
            loss = module.masked_cross_entropy(leaf.requires_grad_(), target, confidence, thresholds)
            results.append((loss, *torch.autograd.grad(loss, leaf)))
        yield from zip(*results, strict=True)


def _update_class_counts(device: torch.device) -> Pairs:
    for classes in (10, 1000):
        # A row is either flat or certain, so that rounding cannot move it across the threshold.
        logits = 50.0 * F.one_hot(torch.randint(classes, (2, 448), device=device), classes)
        logits *= torch.rand(2, 448, 1, device=device) < 0.7
        index = torch.randint(500, (2, 448), device=device)
        results = []
        for module in (ops, reference):
            table, counts = index.new_full((500,), -1), index.new_zeros(classes)
            for batch in range(2):
                module.update_class_counts(logits[batch], index[batch], table, counts, 0.95)
            results.append((table, counts))
        yield from zip(*results, strict=True)


def _adversarial_step(device: torch.device) -> Pairs:
    for side, layout in ((32, torch.channels_last), (27, torch.contiguous_format)):
        x = torch.rand(33, 3, side, side, device=device).contiguous(memory_format=layout)
        target, class_eps = torch.randint(10, (33,), device=device), torch.rand(10, device=device) / 20
        arguments = (x + torch.randn_like(x) / 50, x, torch.randn_like(x), target, class_eps, 8 / 255)
        yield ops.adversarial_step(*arguments), reference.adversarial_step(*arguments)


def _fused_update(device: torch.device) -> Pairs:
    network = nn.Sequential(nn.Conv2d(3, 171, 3), nn.BatchNorm2d(171)).to(device)
    gradients = [torch.randn_like(parameter) for parameter in network.parameters()]
    lr, momentum = torch.tensor([0.1, 0.7], dtype=torch.float64, device=device)
    for settings in (OptimizerSettings(), OptimizerSettings(name="adamw")):
        results = []
        for kind, dtype in ((FusedUpdate, torch.float32), (PlainUpdate, torch.float64)):
            student, average = (copy.deepcopy(network).to(dtype=dtype) for _ in range(2))
            update = kind(student, average, nn.Module(), settings, Ranks())
            for _ in range(3):
                update(gradients, lr, momentum)
            results.append([*student.parameters(), *average.parameters(), *update.state().values()])
        yield from zip(*results, strict=True)


def _make_views(device: torch.device) -> Pairs:
    """A flip and a solarisation against their definition, and every operation against the CPU's kernel."""
    images = (255 * torch.rand(8, 32, 32, 3) ** 2).byte()
    table = operation_table(AugmentSettings().operations, 32, 32)
    [halfway, *_] = np.flatnonzero((table["kind"] == views.Kind.SOLARIZE) & (table["amount"] == 128))
    plan = np.zeros(256, views.VIEW_RECORD)
    plan["image"], plan["flip"] = np.arange(len(plan)) % len(images), 1
    plan["operations"] = torch.randint(len(table), plan["operations"].shape).numpy()
    plan["operations"][0] = (IDENTITY_ROW, halfway, IDENTITY_ROW)
    plan["shift_x"][1:], plan["shift_y"][1:], plan["cutout_side"][1:] = 3, -2, 9
    words, operations = views.as_words(plan), views.as_words(table)
    made = views.make_views(images.to(device), words.to(device), operations.to(device), channels_last=True)

    yield made[0], torch.minimum(images[0], 255 - images[0]).flip(1).permute(2, 0, 1) / 255
    yield made, views.make_views(images, words, operations)


def _norm_act(device: torch.device) -> Pairs:
    def plain(x: Tensor, norm: nn.BatchNorm2d, slope: float, residual: Tensor) -> tuple[Tensor, Tensor]:
        return F.leaky_relu(norm(x + residual), slope), x + residual

    inputs = torch.randn(3, 9, 32, 7, 7, device=device)
    results = []
    for function, dtype in ((norm_act, torch.float32), (plain, torch.float64)):
        x, residual, grad = inputs.to(dtype).unbind()
        norm = nn.BatchNorm2d(32, device=device, dtype=dtype)
        activated, total = function(x.requires_grad_(), norm, 0.1, residual)
        gradients = torch.autograd.grad(activated, [x, *norm.parameters()], grad)
        results.append([activated, total, *gradients, *norm.buffers()])
    yield from zip(*results, strict=True)


def _max_pool(device: torch.device) -> Pairs:
    for channels in (3, 32):
        x = torch.randn(5, channels, 7, 6, device=device, requires_grad=True)
        outs = max_pool(x), F.max_pool2d(x, 2, ceil_mode=True)
        yield from zip(*((out, *torch.autograd.grad(out, x, out.detach())) for out in outs), strict=True)


def _conv_chain(device: torch.device) -> Pairs:
    """Against the CPU, so that no time goes on starting cuDNN. The slopes are 1, or rounding would flip some."""
    if reason := conv.obstacle(device, torch.float16):
        raise NotUsed(reason)
    for inputs, outputs, stride in conv.SHAPES:
        block = ResidualBlock(inputs, outputs, stride).half().float()
        block.norm1.slope = block.norm2.slope = 1.0
        images = torch.randn(2, inputs, 9, 5).half()
        results = []
        for twin, x in ((copy.deepcopy(block).to(device), images.to(device)), (block, images.float())):
            leaves = [x.requires_grad_(), *twin.parameters()]
            out = twin(x) if twin is block else conv.conv_chain(x, [layers_of(twin)])[0]
            grad_x, *others = torch.autograd.grad(out, leaves, out.detach())
            results.append([out, grad_x, torch.cat([gradient.flatten() for gradient in others])])
        yield from zip(*results, strict=True)


CHECKS: dict[str, tuple[Callable[[torch.device], Pairs], float]] = {
    "masked_cross_entropy": (_masked_cross_entropy, FLOAT32),
    "update_class_counts": (_update_class_counts, EXACT),
    "adversarial_step": (_adversarial_step, EXACT),
    "fused_update": (_fused_update, FLOAT32),
    "make_views": (_make_views, EXACT),
    "norm_act": (_norm_act, FLOAT32),
    "max_pool": (_max_pool, EXACT),
    "conv_chain": (_conv_chain, FLOAT16),
}
