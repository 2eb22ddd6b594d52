import gc
import io
import tarfile
import weakref

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from torch import nn

from aatmatch_fast import Config, Trainer, data, hardware, load_model
from aatmatch_fast.features import integers
from aatmatch_fast.features.embedding import embed
from aatmatch_fast.models.probe import Probe, Readout, find_readout
from tests.training import cases

pytestmark = pytest.mark.skipif(not integers.available(torch.device("cpu")), reason="needs an x86 CPU")


@pytest.fixture(autouse=True)
def no_bfloat16(monkeypatch):
    monkeypatch.setattr(hardware, "has_bfloat16", lambda device: False)


def probe_of(layer):
    return Probe(nn.Sequential(nn.Flatten(), layer, Last()), Readout((layer.out_features,), "2"), 2)


class Last(nn.Linear):
    """A subclass stays as it is."""

    def __init__(self):
        super().__init__(1, 1)

    def forward(self, x):
        return x


@pytest.mark.parametrize("seed", range(6))
@torch.no_grad()
def test_a_layer_is_as_close_as_its_bits_allow(seed):
    torch.manual_seed(seed)
    layer = nn.Linear(3 * 8 * 8, 5 + 13 * seed, bias=bool(seed % 2))
    images = torch.randn(9, 3, 8, 8) * torch.logspace(0, 3, 9).view(-1, 1, 1, 1)
    found, exact = integers.integer_twin(probe_of(layer), (3, 8, 8)).features(images), layer(images.flatten(1))
    errors = (found - exact).norm(dim=1) / (layer.weight.norm() * images.std((1, 2, 3)))
    assert errors.min() > 1e-4 and errors.max() < 0.03


def test_a_twin_is_kept_until_the_weights_change_or_the_probe_goes():
    probe = probe_of(layer := nn.Linear(64, 4))
    first = integers.integer_twin(probe, (1, 8, 8))
    assert integers.integer_twin(probe, (1, 8, 8)) is first
    layer.weight.data[0, 0] += 1
    second = weakref.ref(integers.integer_twin(probe, (1, 8, 8)))
    assert second() not in (first, None)
    del probe
    gc.collect()
    assert second() is None


@torch.no_grad()
def test_the_largest_products_do_not_saturate():
    layer, images = nn.Linear(64, 4), torch.full((2, 1, 8, 8), 1e4)
    layer.weight.fill_(1)
    images[0, 0, 0, 0] = 0
    found = integers.integer_twin(probe_of(layer), (1, 8, 8)).features(images)
    torch.testing.assert_close(found, layer(images.flatten(1)), rtol=0.01, atol=0)


def test_the_default_networks_features_keep_their_direction(real_data, tmp_path):
    with tarfile.open(real_data / "clothing/clothing.tar.xz") as archive:
        files = (archive.extractfile(member).read() for member in archive if member.name.endswith(".jpg"))
        pixels = np.stack([Image.open(io.BytesIO(next(files))).convert("RGB").resize((112, 112)) for _ in range(6)])
    dataset, found = data.from_arrays(pixels, np.arange(6) % 2), {}
    for precision in ("auto", "fp32"):
        config = Config(precision=precision, device="cpu", settings={"model.side": 112})
        Trainer(config, dataset, quiet=True).fit(tmp_path / precision)
        classifier = load_model(tmp_path / precision).classifier
        found[precision] = torch.from_numpy(embed(classifier, dataset.train.images, cached=False))
        alone = embed(classifier, dataset.train.take(np.array([5, 2])).images, cached=False)
        assert np.array_equal(alone, found[precision][[5, 2]])
    cosines = torch.cosine_similarity(*(features[:, :384] for features in found.values()))
    assert cosines.min() > 0.985 and cosines.max() < 0.9999


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, True),
        ({"precision": "fp32"}, False),
        ({"backend": "reference"}, False),
        ({"settings": {"model.int8": False}}, False),
        ({"model": "timm/resnet18"}, False),
        ({"model": "small"}, None),
    ],
)
def test_only_the_network_that_was_measured_gets_integers_unasked(options, expected):
    assert cases.resolved(Config("photos", **options))[0].model.int8 is expected


@torch.no_grad()
def test_a_network_may_read_a_layers_weight_itself():
    body = timm.create_model("beit_base_patch16_224", img_size=32, depth=1, embed_dim=48, num_classes=0)
    images = torch.randn(2, 3, 32, 32)
    probe = Probe(body, find_readout(body, images), 2)
    found = integers.integer_twin(probe, (3, 32, 32)).features(images)
    assert torch.cosine_similarity(found, probe.features(images)).min() > 0.99
