import json
from dataclasses import asdict

import numpy as np
import onnxruntime
import pytest
import timm
import torch
from PIL import Image
from pydantic import TypeAdapter
from torch import nn

from aatmatch_fast import InputError
from aatmatch_fast.data import ImageFormat
from aatmatch_fast.inference.export import export
from aatmatch_fast.inference.model_file import TrainedModel
from aatmatch_fast.models.classifier import Classifier
from aatmatch_fast.models.probe import Probe, Readout, find_readout

IMAGES = torch.rand(3, 3, 32, 32, generator=torch.Generator().manual_seed(0))


def vit():
    return timm.create_model("test_vit", img_size=32, patch_size=8, depth=1, reg_tokens=2, num_classes=0)


def swin():
    sizes = {"embed_dim": 8, "depths": (1, 1), "num_heads": (1, 1), "window_size": 4}
    return timm.create_model("swin_tiny_patch4_window7_224", img_size=32, num_classes=0, **sizes)


def cnn():
    return timm.create_model("test_resnet", output_stride=8, num_classes=0)


def own():
    layers = [nn.Conv2d(3, 6, 5, 4), nn.ReLU(), nn.Flatten(), nn.Linear(294, 9), nn.Tanh()]
    return nn.Sequential(*layers, nn.Linear(9, 4), nn.LogSoftmax(1))


def probe_on(body):
    probe = Probe(body, find_readout(body, IMAGES), 4).eval()
    probe.set_head(torch.randn_like(probe.centre) / 10, torch.randn_like(probe.head.weight), torch.randn(4))
    return probe


@pytest.mark.parametrize(("make", "positions"), [(vit, (1,)), (swin, (1, 2)), (cnn, (2, 3))])
@torch.no_grad()
def test_timms_features_are_its_summary_and_the_statistics_of_its_patches(make, positions):
    body = make()
    probe = probe_on(body)
    maps = body.forward_features(IMAGES)
    patches = maps[:, 3:] if make is vit else maps
    parts = [body(IMAGES), patches.mean(positions), patches.amax(positions)]
    if make is not vit:
        torch.testing.assert_close(parts.pop(1), parts[0])
    assert probe.readout == Readout((body.num_features,) * len(parts))
    torch.testing.assert_close(probe.features(IMAGES), torch.cat(parts, 1))


@torch.no_grad()
def test_another_modules_features_are_the_input_of_its_last_layer():
    body = own()
    torch.testing.assert_close(probe_on(body).features(IMAGES), body[:5](IMAGES))
    body = nn.Sequential(nn.Conv2d(3, 6, 3), nn.Conv2d(6, 4, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    torch.testing.assert_close(probe_on(body).features(IMAGES), body[0](IMAGES).mean((2, 3)))
    assert not any(layer._forward_pre_hooks for layer in body)


@pytest.mark.parametrize("body", [nn.Flatten(), nn.Sequential(nn.Conv2d(3, 3, 1), nn.Conv2d(3, 4, 32), nn.Flatten())])
def test_a_module_without_a_last_layer_is_refused(body):
    with pytest.raises(InputError, match="must end in a linear layer"):
        find_readout(body, IMAGES)


@torch.no_grad()
def test_the_head_reads_each_part_centred_and_at_length_one():
    torch.manual_seed(0)
    probe = probe_on(vit())
    parts = (probe.features(IMAGES) - probe.centre).view(3, 3, -1).numpy()
    units = (parts / np.linalg.norm(parts, axis=2, keepdims=True)).reshape(3, -1)
    assert probe(IMAGES).numpy() == pytest.approx(units @ probe.head.weight.numpy().T + probe.head.bias.numpy(), 1e-4)


@pytest.mark.parametrize("make", [vit, own])
def test_json_and_the_state_dict_rebuild_it(make):
    probe = probe_on(make())
    again = Probe(make(), TypeAdapter(Readout).validate_json(json.dumps(asdict(probe.readout))), 4).eval()
    again.load_state_dict(probe.state_dict())
    assert torch.equal(again(IMAGES), probe(IMAGES))


def test_the_logits_stay_in_float32_under_autocast():
    probe = probe_on(vit())
    with torch.autocast("cpu", torch.bfloat16):
        features, logits = probe.features(IMAGES), probe(IMAGES)
    assert torch.equal(logits, probe.logits(features))


def test_gradients_are_finite_where_a_map_is_flat():
    body = timm.create_model("test_resnet", num_classes=0)  # Its last map is one position.
    probe_on(body)(IMAGES).sum().backward()
    assert all(weight.grad.isfinite().all() for weight in body.parameters())


@pytest.mark.parametrize(("make", "name"), [(vit, "model.onnx"), (own, "model.pt2")])
def test_it_exports_for_any_batch(make, name, tmp_path):
    classifier = Classifier(probe_on(make()), [0.5] * 3, [0.2] * 3).eval()
    export(TrainedModel(classifier, "probe", tuple("abcd"), ImageFormat(32, 32, 3)), tmp_path / name)
    if name.endswith("onnx"):
        session = onnxruntime.InferenceSession(tmp_path / name)
        exported = lambda images: torch.tensor(session.run(None, {"images": images.numpy()})[0])  # noqa: E731
    else:
        exported = torch.export.load(tmp_path / name).module()
    for images in (IMAGES[:1], IMAGES):
        torch.testing.assert_close(exported(images), classifier(images).softmax(1))


@pytest.mark.parametrize(("height", "width", "side"), [(8, 8, 56), (9, 31, 20), (64, 50, 14), (12, 12, 12)])
def test_the_body_sees_what_pillow_would_resize(height, width, side):
    image = np.random.default_rng(0).random((height, width), np.float32)
    images, body = torch.from_numpy(image)[None, None], nn.Sequential(nn.Flatten(), nn.Linear(side * side, 2))
    seen = Probe(body, find_readout(body, images, side), 2).features(images)
    expected = np.asarray(Image.fromarray(image).resize((side, side), Image.Resampling.BICUBIC))
    assert seen.view(side, side).numpy() == pytest.approx(expected, abs=1e-5)
