"""The Π model's recipes, and the three faults in its tutorial's code."""

import math
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch

from aatmatch_fast import Config, Trainer, data, models
from aatmatch_fast.data import ImageFormat
from aatmatch_fast.training.schedule import learning_rate


def tutorial_step(**settings):
    """The recipe's step, on black 32 × 32 images with one white pixel in the middle."""
    images = np.zeros((32, 32, 32, 3), np.uint8)
    images[:, 16, 16] = 255
    dataset = data.from_arrays(images, np.where(np.arange(32) < 12, np.arange(32) % 2, -1))
    settings = {"data.labels": None, "train.batch_size": 8, **settings}
    return Trainer(Config(recipe="pi-tutorial", steps=100, device="cpu", settings=settings), dataset, quiet=True).step


def batch_at(step, number):
    step.number.fill_(number)
    step.feed.prepare(number)
    return step.feed.batch(step.number)


def terms(step, batch):
    torch.manual_seed(0)
    return step.method(batch, step.context()).terms


def test_the_consistency_weight_rises_and_reaches_the_gradient():
    step = tutorial_step()
    batch, found = batch_at(step, 0), {}
    for number in (0, 5, 10, 99):
        step.number.fill_(number)
        found[number] = terms(step, batch)["consistency"]
    full = found[10].item()
    assert full > 0
    assert [term.item() / full for term in found.values()] == pytest.approx([0, 0.5, 1, 1])
    assert all(gradient.any() for gradient in torch.autograd.grad(found[10], list(step.student.parameters())))


def test_the_views_shift_by_up_to_two_pixels_and_apart():
    step = tutorial_step(**{"augment.flip": False, "train.batch_size": 256})
    places = [view[:, 0].flatten(1).argmax(1) for view in batch_at(step, 0).unlabeled]
    shifts = {(place // 32 - 16, place % 32 - 16) for place in torch.cat(places).tolist()}
    assert shifts == {(down, right) for down in range(-2, 3) for right in range(-2, 3)}
    assert (places[0] != places[1]).float().mean() > 0.9


def test_an_unlabeled_row_has_no_cross_entropy():
    step = tutorial_step(**{"train.precision": "fp32"})
    batch = batch_at(step, 0)
    assert not len(batch.labels)

    def entropy(*labels):
        return terms(step, replace(batch, pool_labels=torch.tensor([*labels, *[-1] * (8 - len(labels))])))["supervised"]

    assert entropy() == 0
    assert not any(gradient.any() for gradient in torch.autograd.grad(entropy(), list(step.student.parameters())))
    # Each labeled row adds its own share of a mean over all the rows.
    assert entropy(0, 1).item() == pytest.approx((entropy(0) + entropy(-1, 1)).item())


def test_laine_ramps_follow_the_epochs():
    config = Config(recipe="pi-laine")
    assert config.train.steps * config.train.batch_size * config.train.mu == 300 * 50_000
    for epoch in (0, 40, 80, 200, 275):
        progress = torch.tensor(epoch / 300, dtype=torch.float64)
        up, down = math.exp(-5 * (1 - min(epoch / 80, 1)) ** 2), math.exp(-12.5 * (max(epoch - 250, 0) / 50) ** 2)
        assert config.method.ramp_at(progress).item() == pytest.approx(up)
        assert learning_rate(progress, torch.ones(()), config.optimizer).item() == pytest.approx(0.003 * up * down)


def convolutions(*widths, side=3):
    return sum(side**2 * inputs * outputs for inputs, outputs in pairwise(widths))


@pytest.mark.parametrize(
    ("name", "weights"),
    [
        ("pi-tutorial", convolutions(3, 32, 32, 64, 64, 128, 128) + 4 * 4 * 128 * 512 + 512 * 10),
        ("pi-laine", convolutions(3, *[128] * 3, *[256] * 3, 512) + convolutions(512, 256, 128, 10, side=1)),
    ],
)
def test_the_networks_have_their_layers_and_are_noisy_in_training_only(name, weights):
    network, images = models.build(name, 10, ImageFormat(32, 32, 3)), torch.randn(2, 3, 16, 16)
    assert sum(parameter.numel() for parameter in network.parameters() if parameter.ndim > 1) == weights
    assert not torch.equal(network(images), network(images))
    assert torch.equal(network.eval()(images), network(images))
