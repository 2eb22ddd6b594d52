"""The swift networks."""

import numpy as np
import pytest
import torch
from torch import nn

from aatmatch_fast import Config, Trainer, data, export, load_model, models
from aatmatch_fast.data import ImageFormat
from aatmatch_fast.models.swift import Whitening
from tests.training import cases


def test_the_stem_whitens_the_training_images_and_stays():
    images, labels = cases.stripes(90)
    trainer = cases.trainer(images=data.from_arrays(images, labels), model="swift")
    student = trainer.step.student
    first = student.network.stem.weight.clone()
    pixels = (images / 255 - images.mean((0, 1, 2)) / 255) / (images.std((0, 1, 2)) / 255)
    patches = np.lib.stride_tricks.sliding_window_view(pixels, (2, 2), axis=(1, 2)).reshape(-1, 12)
    variances = np.linalg.svd(patches, compute_uv=False)[::-1] ** 2 / len(patches)

    found = student.network.stem(student.normalised(torch.tensor(images).permute(0, 3, 1, 2) / 255))
    found = found.transpose(0, 1).flatten(1).double().numpy()
    np.testing.assert_allclose(found @ found.T / len(patches), np.diag(variances / (variances + 0.01)), atol=1e-4)
    trainer.fit()
    assert torch.equal(trainer.model.classifier.network.stem.weight, first)


def test_blank_images_give_a_finite_stem():
    stem = Whitening(3)
    stem.fit([torch.zeros(2, 3, 5, 5)])
    assert stem.weight.flatten(1).norm(dim=1).tolist() == pytest.approx([10] * 12)


@pytest.mark.parametrize("name", ["swift", "swift-2", "swift-4"])
def test_each_convolution_starts_by_passing_its_input_on(name):
    for layer in models.build(name, 4, ImageFormat(8, 8, 3)).modules():
        if isinstance(layer, nn.Conv2d):
            x = torch.randn(2, layer.in_channels, 3, 3)
            torch.testing.assert_close(layer(x)[:, : layer.in_channels], x)


@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 9, 3), (2, 2, 1), (7, 33, 3), (28, 28, 1), (5, 6, 13)])
def test_any_size_and_channel_count(shape):
    height, width, channels = shape
    network = models.NETWORKS["swift"](4, channels)
    images = torch.randn(3, channels, height, width)
    network.stem.fit([images])
    logits = network(images)
    assert logits.shape == (3, 4) and logits.isfinite().all()


def test_the_backends_agree():
    """From weights near the first ones. The exact identity gives max pooling ties, which the last bit then decides."""

    def state(backend):
        busy = {"method.tau": 0.34, "method.attack": True}
        step = cases.trainer(busy, model="swift", backend=backend, precision="fp64", steps=10).step
        torch.manual_seed(0)
        for weight in step.student.parameters():
            weight.data += 0.01 * torch.randn(weight.shape)
        for _ in range(10):
            step.advance()
        assert 0 < step.meter.take()["mask_rate"] < 1
        return {name: tensor for name, tensor in step.state().items() if not name.startswith("meter.")}

    torch.testing.assert_close(state("fast"), state("reference"), rtol=0, atol=1e-7)


def test_it_learns_and_what_is_stored_and_exported_is_what_it_learnt(tmp_path):
    trainer = Trainer(Config(model="swift", steps=40, batch_size=6, device="cpu"), cases.dataset(), quiet=True)
    assert trainer.fit(tmp_path / "run").test_error < 10
    images = torch.tensor(cases.stripes(5, seed=2)[0]).permute(0, 3, 1, 2) / 255
    expected, stored = trainer.model.classifier(images).softmax(1), load_model(tmp_path / "run")
    torch.testing.assert_close(stored.classifier(images).softmax(1), expected)
    export(stored, tmp_path / "model.pt2")
    torch.testing.assert_close(torch.export.load(tmp_path / "model.pt2").module()(images), expected)
    runtime = pytest.importorskip("onnxruntime")
    export(stored, tmp_path / "model.onnx")
    session = runtime.InferenceSession(tmp_path / "model.onnx", providers=["CPUExecutionProvider"])
    (found,) = session.run(None, {session.get_inputs()[0].name: images.contiguous().numpy()})
    np.testing.assert_allclose(found, expected.detach(), atol=1e-5)
