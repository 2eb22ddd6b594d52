"""Which weights a tuning trains, and that sharing the frozen part changes no result."""

import pytest
import timm
import torch
import torchvision
from torch import nn

from aatmatch_fast import Backbone, Config, Trainer, check_replay
from aatmatch_fast.data import ImageFormat
from aatmatch_fast.methods import METHODS
from aatmatch_fast.models.classifier import Classifier
from tests.training import cases


class Bypassed(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 4, 3)
        self.blocks = nn.Sequential(*(nn.Sequential(nn.Conv2d(4, 4, 1), nn.Tanh()) for _ in range(4)))
        self.fc = nn.Linear(4, 3)

    def forward(self, images):
        x = self.stem(images)
        return self.fc((x + self.blocks(x)).mean((2, 3)))


def plain():
    layers = [nn.Conv2d(3, 4, 3), nn.ReLU(True), nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4), nn.AdaptiveAvgPool2d(1)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(4, 3))


def vit():
    sizes = {"img_size": 16, "patch_size": 8, "depth": 3, "embed_dim": 16, "num_heads": 2}
    return timm.create_model("test_vit", num_classes=3, **sizes)


@pytest.mark.parametrize(
    ("make", "blocks", "tuned", "clean"),
    [
        (vit, 2, ("blocks.1", "blocks.2", "norm", "head"), True),
        (vit, 9, ("blocks", "norm", "head"), True),
        (lambda: timm.create_model("test_resnet", num_classes=3), 2, ("layer3", "layer4", "fc"), True),
        (lambda: torchvision.models.resnet18(num_classes=3), 3, ("layer3.1", "layer4", "fc"), True),
        (Bypassed, 1, ("blocks.3", "fc"), False),
        (plain, 2, ("2", "3", "6"), True),
    ],
)
def test_the_last_blocks_and_all_after_them_are_tuned(make, blocks, tuned, clean):
    classifier = Classifier(network := make(), [0.5], [0.2])
    classifier.tune_last(blocks, ImageFormat(16, 16, 3))
    for name, parameter in network.named_parameters():
        assert parameter.requires_grad == name.startswith(tuned), name
    assert classifier.cut.clean == clean


def step_of(make, method, backend, more=None):
    torch.manual_seed(0)
    own = Backbone.from_module(make(), mean=[0.5] * 3, std=[0.2] * 3, side=16, any_size=False)
    settings = {"model.tuned_blocks": 1, "optimizer.name": "sgd", "for.aatmatch.method.threshold_floor": 0.0}
    settings["for.aatmatch.method.attack"] = True
    flags = {"steps": 9, "lr": 0.01, "batch_size": 2, "precision": "fp64", "device": "cpu"}
    config = Config(method=method, backend=backend, settings=settings | (more or {}), **flags)
    return Trainer(config, cases.dataset(), own, quiet=True).step


@pytest.mark.parametrize(("make", "method"), [*((vit, name) for name in METHODS), (Bypassed, "aatmatch")])
def test_sharing_the_frozen_part_gives_the_references_step(make, method):
    ends = []
    for backend in ("fast", "reference"):
        step = step_of(make, method, backend)
        before = cases.snapshot(step)
        torch.manual_seed(1)
        for _ in range(2):
            step.advance()
        step.feed.close()
        ends.append(step.student.state_dict())
        assert any("blocks." in name for name in cases.differing(before, step.state()))
    torch.testing.assert_close(*ends, atol=1e-9, rtol=0)


@pytest.mark.parametrize(("method", "rows", "passes"), [("fixmatch", 2 + 2 * 4, 2), ("aatmatch", 2 * 2 + 3 * 4, 3)])
def test_the_frozen_part_sees_each_view_once(method, rows, passes):
    step, seen = step_of(vit, method, "fast"), []
    for model in (step.student, step.momentum_model):
        model.network.body.blocks[0].register_forward_pre_hook(lambda _, inputs: seen.append(len(inputs[0])))
    step.advance()
    step.feed.close()
    assert sum(seen) == rows + passes  # One image leads each pass to the cut.
    assert not [name for name in step.changed_state() if "blocks.0" in name or "patch_embed" in name]


@pytest.mark.parametrize("every", [1, 2])
@pytest.mark.parametrize("method", ["aatmatch", "fixmatch", "freematch", "softmatch", "uda"])
def test_with_no_batch_statistics_the_weak_views_own_pass_changes_nothing(method, every):
    ends = []
    for frozen in (False, True):
        unmasked = {f"for.{name}.method.tau": 0.0 for name in ("fixmatch", "uda")}
        more = {"model.freeze_statistics": frozen, "for.aatmatch.method.attack_every": every}
        step = step_of(vit, method, "fast", more | unmasked)
        assert (step.context().weak_pass == "own") == frozen
        for _ in range(2):
            step.advance()
        assert step.meter.take()["unlabeled"] > 0
        ends.append(step.student.state_dict())
    torch.testing.assert_close(*ends, atol=1e-9, rtol=0)


def test_such_a_step_replays():
    own = Backbone.from_module(vit(), mean=[0.5] * 3, std=[0.2] * 3, side=16, any_size=False)
    check_replay(settings={"model.tuned_blocks": 1, "method.attack": True}, network=own)


@pytest.mark.parametrize("weak_pass", ["joint", "own"])
def test_a_network_that_checkpoints_its_activations_is_attacked_alike(weak_pass):
    ends = []
    for checkpointing in (False, True):
        torch.manual_seed(0)
        (network := vit()).set_grad_checkpointing(checkpointing)
        step = cases.trainer({"train.weak_pass": weak_pass}, network=network).step
        step.advance()
        ends.append(step.student.state_dict())
    torch.testing.assert_close(*ends)
