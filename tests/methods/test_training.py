"""Every method on the real trainer."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from aatmatch_fast import Config, InputError, Trainer, check_replay, data, methods
from aatmatch_fast.config.layers import recipe_names
from aatmatch_fast.methods.plugins import load_plugin

each_method = pytest.mark.parametrize("name", list(methods.METHODS))


def two_classes():
    images = np.random.default_rng(0).integers(0, 256, (6, 16, 16, 3), dtype=np.uint8)
    return data.from_arrays(images, np.array([0, 1, -1, -1, -1, -1]))


def small_step(name, device="cpu", settings=None, network=None, **flags):
    flags = {"batch_size": 4, "mu": 2, "steps": 8, "device": str(device), **flags}
    config = Config("digits", method=name, settings={"data.labels": None, **(settings or {})}, **flags)
    return Trainer(config, two_classes(), network, quiet=True).step


def state_after(step, steps):
    torch.manual_seed(0)
    for _ in range(steps):
        step.advance()
    return step.state()


@each_method
def test_a_step_can_be_replayed(name):
    check_replay(name)


@pytest.mark.parametrize(("name", "model"), [("pi", "pi-tutorial"), ("temporal-ensembling", "pi-laine")])
def test_a_mixed_batch_with_noise_and_dropout_can_be_replayed(name, model):
    mixed = {"method.mixed_batch": True, "method.noise": 0.1, "train.batch_size": 1}
    check_replay(name, {**mixed, "model.name": model, "optimizer.name": "adam"})


@each_method
@pytest.mark.parametrize(("backend", "precision"), [("fast", "bf16"), ("reference", "fp32")])
def test_one_row_of_each_stream_is_finite_even_if_masked(name, backend, precision, device):
    masked = {"method.tau": 1.0} if "tau" in methods.find(name).Settings.model_fields else {}
    step = small_step(name, device, masked, batch_size=1, mu=1, backend=backend, precision=precision)
    assert [key for key, tensor in state_after(step, 3).items() if not tensor.isfinite().all()] == []


def test_freematch_with_every_row_masked_has_no_unlabeled_loss():
    step = small_step("freematch", batch_size=1, mu=1)
    step.method.confidence.fill_(1)
    step.feed.prepare(0)
    losses = step.method(step.feed.batch(step.number), step.context())
    assert losses.metrics["mask_rate"] == losses.terms["unlabeled"] == losses.terms["fairness"] == 0
    gradients = torch.autograd.grad(sum(losses.terms.values()), list(step.student.parameters()))
    assert all(gradient.isfinite().all() for gradient in gradients)


@each_method
def test_the_backends_agree(name):
    """Eight pool rows from six images, so every batch has repeats."""
    fast, plain = (state_after(small_step(name, backend=b, precision="fp64"), 3) for b in ("fast", "reference"))
    compared = [key for key in plain if key.startswith(("student.", "momentum_model.", "method."))]
    torch.testing.assert_close({key: fast[key] for key in compared}, {key: plain[key] for key in compared})


@each_method
def test_the_stored_state_is_all_that_the_next_steps_need(name):
    first, second = small_step(name), small_step(name)
    second.load_state(state_after(first, 5))
    torch.testing.assert_close(state_after(second, 2), state_after(first, 2), rtol=0, atol=0)


def test_vat_finds_its_direction_in_bfloat16():
    """The direction raises the divergence far more than a random one does, and nearly as much as float32's."""
    exact, rounded = (small_step("vat", precision=precision, mu=4) for precision in ("fp32", "bf16"))
    exact.feed.prepare(0)
    images, context = exact.feed.batch(exact.number).images, exact.context()
    clean = context.student(images).detach().log_softmax(1)

    def divergence(direction):
        moved = context.student(images + 0.027 * direction).log_softmax(1)
        return (clean.exp() * (clean - moved)).sum().item()

    def found_by(step):
        torch.manual_seed(0)
        predicted = step.context().student(images).detach().log_softmax(1)
        return divergence(step.method.worst_direction(images, predicted, step.context()))

    assert found_by(rounded) > 0.7 * found_by(exact) > 5 * divergence(torch.randn_like(images))


@pytest.mark.parametrize("name", ["remixmatch", "comatch"])
def test_a_method_with_a_head_refuses_a_network_without_features(name):
    with pytest.raises(InputError, match="needs a network whose last layer"):
        small_step(name, network=nn.Sequential(nn.Conv2d(3, 2, 16), nn.Flatten()))


@pytest.mark.parametrize("recipe", recipe_names())
def test_a_recipe_gives_every_method_the_same_network_optimiser_and_views(recipe):
    configs = [Config(recipe=recipe, method=name) for name in methods.METHODS]
    assert [config.method.name for config in configs] == list(methods.METHODS)
    if recipe == "pretrained":  # The labels alone are not spread.
        assert [config.method.name for config in configs if config.model.head != "spread"] == ["supervised"]
        configs = [Config(recipe=recipe, method=name, settings={"model.head": "spread"}) for name in methods.METHODS]
    assert len({(c.data, c.augment, c.model, c.optimizer, c.train.steps, c.train.batch_size) for c in configs}) == 1


def test_the_example_can_be_replayed(monkeypatch):
    monkeypatch.setattr(methods, "METHODS", dict(methods.METHODS))
    load_plugin(Path(__file__).parents[2] / "examples" / "own_method.py")
    check_replay("teacher-match", {"method.tau": 0.3})


@pytest.mark.parametrize("frozen", [False, True])
def test_the_teacher_can_normalise_as_the_student_does_and_keeps_its_statistics(frozen):
    step = small_step("mean-teacher", settings={"model.freeze_statistics": frozen})
    images, context = torch.rand(4, 3, 16, 16), step.context()
    averaged = context.momentum_model(images)
    found = context.momentum_model(images, batch_statistics=True)
    torch.testing.assert_close(found, context.student(images, update_statistics=False))
    assert torch.equal(found, averaged) == frozen and torch.equal(context.momentum_model(images), averaged)


@pytest.mark.parametrize("name", ["pi", "temporal-ensembling"])
@pytest.mark.parametrize("weak_pass", ["joint", "own"])
def test_with_their_own_pass_the_pools_views_cannot_reach_the_labeled_loss(name, weak_pass):
    step = small_step(name, settings={"train.weak_pass": weak_pass})
    step.feed.prepare(0)
    batch = step.feed.batch(step.number)
    before = step.method(batch, step.context()).terms["supervised"].item()
    batch.unlabeled[0].zero_()
    assert (step.method(batch, step.context()).terms["supervised"].item() == before) == (weak_pass == "own")


@pytest.mark.parametrize("name", ["fixmatch", "freematch", "softmatch", "uda", "aatmatch"])
def test_the_momentum_model_can_give_the_pseudo_labels(name):
    step = small_step(name, settings={"train.weak_pass": "momentum"})
    step.momentum_model.heads()[0].bias.copy_(torch.tensor([-50, 50]))
    step.student.heads()[0].bias.data.copy_(torch.tensor([50, -50]))
    step.feed.prepare(0)
    assert step.method(step.feed.batch(step.number), step.context()).pseudo_labels[0].tolist() == [1] * 8
