"""The whole WRN-28-2 step, on each backend, against `AatMatchReference`."""

import copy

import pytest
import torch
from torch import nn

from aatmatch_fast import ops
from aatmatch_fast.hardware import cudnn_tuned, has_bfloat16
from aatmatch_fast.methods.aatmatch import AatMatch
from aatmatch_fast.reference import aatmatch as reference_step
from aatmatch_fast.reference.aatmatch import AatMatchReference
from tests.training import cases

CLASSES, POOL, STEPS = 10, 200, 100
STRONG_ATTACK = {"epsilon": 4 / 255, "attack_steps": 3, "tau": 0.7}
TERMS = ("supervised", "unlabeled", "supervised_adversarial", "unlabeled_adversarial")

states = pytest.mark.parametrize("uneven", [False, True], ids=["fresh", "uneven"])


class Autocast(nn.Module):
    """Stock mixed precision around a model."""

    def __init__(self, model):
        super().__init__()
        self.network = model

    def forward(self, images):
        with torch.autocast(images.device.type, torch.bfloat16, cache_enabled=False):
            return self.network(images).float()


class Twins:
    """A trainer's step, and the means to start references from its state and feed them its views."""

    def __init__(
        self, device, precision, uneven, extra=None, *, lr=0.03, side=16, batch_size=4, seed=0, options=None, **flags
    ):
        self.options = (STRONG_ATTACK if uneven else {}) | {"lr": lr, "window": 4} | (options or {})
        sections = {"lr": "optimizer", "weak_pass": "train"}
        settings = {f"{sections.get(key, 'method')}.{key}": value for key, value in self.options.items()} | (
            extra or {}
        )
        images = cases.dataset(POOL, 40, side=side, classes=CLASSES)
        shared = {"model": "wrn-28-2", "steps": STEPS, "batch_size": batch_size, "mu": 3, "seed": seed}
        self.step = cases.trainer(settings, images, device=str(device), precision=precision, **shared, **flags).step
        self.plain = cases.trainer(settings, images, device=str(device), backend="reference", **shared).step.student
        for name, weights in self.step.student.state_dict().items():
            assert torch.equal(weights.float(), self.plain.state_dict()[name].float()), "the first weights differ"
        if uneven:
            self.make_uneven()
        self.start = {name: tensor.double() for name, tensor in copy.deepcopy(self.plain.state_dict()).items()}

    @torch.no_grad()
    def make_uneven(self):
        """Spread the predictions over the classes and their confidences over the thresholds."""
        head = self.plain.heads()[0]
        head.weight *= 8
        head.bias -= self.plain(self.batch().images).mean(0)
        if self.options.get("weak_pass") == "momentum":  # Its predictions come from the running statistics.
            for _ in range(60):
                self.plain(self.batch().images)
        for model in (self.step.student, self.step.momentum_model):
            model.load_state_dict(self.plain.state_dict())
        curriculum = self.step.method.curriculum
        entries = torch.arange(CLASSES).repeat_interleave(torch.arange(CLASSES) * 2 + 8)
        curriculum.table[: len(entries)] = entries
        curriculum.counts.copy_(entries.bincount())

    def batch(self):
        self.step.feed.prepare(int(self.step.number))
        return self.step.feed.batch(self.step.number)

    def reference(self, dtype, wrap=lambda model: model):
        reference = AatMatchReference(wrap(copy.deepcopy(self.plain).to(dtype)), CLASSES, POOL, STEPS, **self.options)
        reference.table.copy_(self.step.method.curriculum.table)
        reference.counts.copy_(self.step.method.curriculum.counts)
        return reference

    def advance(self, *references):
        """One step of each on the same views. Gives the trainer's metrics, then each reference's terms."""
        batch = self.batch()
        views = (batch.labeled[0].contiguous(), batch.labels, *(view.contiguous() for view in batch.unlabeled))
        self.step()
        terms = [{name: float(term) for name, term in each.step(*views, batch.index).items()} for each in references]
        return self.step.meter.take(), *terms

    def changes(self, reference=None):
        """What has moved since the start, in four groups, for the trainer or for a reference."""
        owner = reference or self.step
        student, average = list(owner.student.state_dict().values()), list(owner.momentum_model.state_dict().values())
        if reference is None:
            velocity = list(self.step.update.state().values())
        else:
            velocity = [reference.optimizer.state[p]["momentum_buffer"] for p in reference.student.parameters()]

        def moved(tensors, keep):
            pairs = zip(self.start.items(), tensors, strict=True)
            return torch.cat([(now.double() - start).flatten() for (name, start), now in pairs if keep(name)])

        return {
            "weights": moved(student, lambda name: name.endswith(("weight", "bias"))),
            "running statistics": moved(student, lambda name: "running" in name),
            "momentum model": moved(average, lambda name: "tracked" not in name),
            "optimiser": torch.cat([tensor.double().flatten() for tensor in velocity]),
        }

    def assert_same_counts(self, reference):
        assert torch.equal(self.step.method.curriculum.table, reference.table)
        assert torch.equal(self.step.method.curriculum.counts, reference.counts)
        for own, other in (
            (self.step.student, reference.student),
            (self.step.momentum_model, reference.momentum_model),
        ):
            assert own.network.norm.num_batches_tracked == other.network.norm.num_batches_tracked


@pytest.fixture
def attacks(monkeypatch):
    """How far each attack of the test moved each pixel."""
    moves, attack = [], AatMatch.attack

    def watched(self, clean, *arguments, **options):
        attacked, gain = attack(self, clean, *arguments, **options)
        moves.append((attacked - clean).abs())
        return attacked, gain

    monkeypatch.setattr(AatMatch, "attack", watched)
    return moves


def assert_exercised(metrics, moves):
    assert 0 < metrics["mask_rate"] < 1
    assert (moves > 0).float().mean() > 0.5
    assert moves.max().item() == pytest.approx(8 / 255, abs=1e-7), "three steps of 4/255 were clipped to the radius"


@pytest.fixture
def share_attack_gradients(monkeypatch):
    """Makes the reference check each gradient of its attack against the trainer's, and then go on with that.

    An iterated sign step magnifies the last bit: stock PyTorch's two memory formats end such an attack about
    0.1 apart in loss. The float64 test, and those here whose network rounds as the reference's, share nothing.
    """
    gradients, fused, plain = [], ops.adversarial_step, reference_step.adversarial_step

    def trainers(attacked, clean, gradient, *rest):
        gradients.append(gradient)
        return fused(attacked, clean, gradient, *rest)

    def references(attacked, clean, gradient, *rest):
        shared = gradients.pop(0)
        assert (shared - gradient).norm() <= 2e-2 * gradient.norm()
        return plain(attacked, clean, shared.contiguous(), *rest)

    def share():
        monkeypatch.setattr(ops, "adversarial_step", trainers)
        monkeypatch.setattr(reference_step, "adversarial_step", references)

    return share


@states
@pytest.mark.parametrize("path", ["fast", "fast ops around the stock network", "reference"])
def test_one_float32_step(device, path, uneven, attacks, share_attack_gradients):
    stock = {"model.fusion": "none", "model.channels_last": False} if "stock" in path else {}
    twins = Twins(device, "fp32", uneven, stock, side=32, backend=path.split()[0])
    if path == "fast" and uneven:
        share_attack_gradients()
    reference = twins.reference(torch.float32)
    with cudnn_tuned(deterministic=True):
        metrics, expected = twins.advance(reference)

    assert {name: metrics[name] for name in TERMS} == pytest.approx(expected, abs=1e-4)
    actual = twins.changes()
    for group, change in twins.changes(reference).items():
        assert change.norm() > 0 and (actual[group] - change).norm() <= 2e-2 * change.norm(), group
    twins.assert_same_counts(reference)
    if uneven:
        assert_exercised(metrics, attacks[0])


@states
def test_one_bfloat16_step_is_no_worse_than_twice_autocast(device, uneven):
    """Errors add up over seeds, since that of a single scalar can vanish by chance."""
    ours, stock = {}, {}
    size = {} if has_bfloat16(device) else {"side": 8}  # Emulated, the type is very slow.
    for seed in range(4):
        twins = Twins(device, "bf16", uneven, seed=seed, **size)
        exact, autocast = twins.reference(torch.float64), twins.reference(torch.float32, Autocast)
        *terms, exact_terms = twins.advance(autocast, exact)
        truth = twins.changes(exact)
        for errors, losses, changes in zip(
            (ours, stock), terms, (twins.changes(), twins.changes(autocast)), strict=True
        ):
            squares = {group: float((changes[group] - truth[group]).square().sum()) for group in truth}
            squares["losses"] = sum((losses[name] - exact_terms[name]) ** 2 for name in TERMS)
            errors.update({group: errors.get(group, 0) + square for group, square in squares.items()})
    for group in stock:
        assert ours[group] ** 0.5 <= 2 * stock[group] ** 0.5, group


def test_ten_float32_steps(device):
    twins = Twins(device, "fp32", False, lr=1e-4, side=32)
    reference = twins.reference(torch.float32)
    for _ in range(10):
        metrics, expected = twins.advance(reference)
        assert metrics["loss"] == pytest.approx(sum(expected.values()), abs=1e-3)


@pytest.mark.parametrize(
    ("uneven", "options"),
    [
        (False, {}),
        *((True, {"least_share": share}) for share in (0, 0.07, 0.2)),
        (True, {"weak_pass": "own"}),
        (True, {"weak_pass": "momentum", "least_share": 0.2}),
        *((True, {"weak_pass": weak_pass, "attack_every": 2}) for weak_pass in ("joint", "own")),
    ],
    ids=str,
)
def test_ten_float64_steps(uneven, options, attacks):
    twins = Twins("cpu", "fp64", uneven, batch_size=3, side=8, options=options)
    reference = twins.reference(torch.float64)
    for step in range(10):
        metrics, expected = twins.advance(reference)
        assert metrics["loss"] == pytest.approx(sum(expected.values()), abs=1e-7)
        if uneven and step == 0:
            assert_exercised(metrics, attacks[0])
    actual = twins.changes()
    for group, change in twins.changes(reference).items():
        assert (actual[group] - change).abs().max() <= 1e-7, group
    twins.assert_same_counts(reference)


def test_both_backends_get_the_same_views(device):
    steps = [cases.trainer(backend=backend, device=str(device)).step for backend in ("fast", "reference")]
    for step in steps:
        step.feed.prepare(0)
    fast, reference = (step.feed.batch(step.number) for step in steps)
    assert torch.equal(fast.images, reference.images) and torch.equal(fast.index, reference.index)
