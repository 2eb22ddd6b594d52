"""The defaults for users' data, on the shapes of data that break other trainers."""

import json
import tarfile

import numpy as np
import pytest
import torch

from aatmatch_fast import Config, InputError, Trainer, data, evaluate, load_model, predict, train
from tests.training import cases


def fit(images, labels, test, **flags):
    return Trainer(Config("photos", **flags), data.from_arrays(images, labels, *test), quiet=True).fit()


@pytest.mark.parametrize(
    ("classes", "count", "labeled"),
    [(2, 60, 8), (3, 60, 3), (3, 14, 12), (3, 12, 12)],
    ids=["two classes", "one label a class", "fewer unlabeled than a batch", "none unlabeled"],
)
def test_small_data_trains(classes, count, labeled):
    images, labels = cases.stripes(count, classes=classes, channels=1)
    labels[labeled:] = -1
    test = cases.stripes(60, classes=classes, channels=1, seed=1)
    assert fit(images, labels, test, steps=120).test_error < 50 * (1 - 1 / classes), "half of chance"


def test_150_classes_train():
    rng = np.random.default_rng(0)
    patterns = rng.integers(0, 256, (150, 2, 2, 3)).repeat(4, 1).repeat(4, 2)

    def noisy(labels):
        return (patterns[labels] + rng.normal(0, 8, patterns[labels].shape)).clip(0, 255).astype(np.uint8)

    labels = np.arange(450) % 150
    summary = fit(noisy(labels), np.where(np.arange(450) < 150, labels, -1), (noisy(labels), labels), steps=300)
    assert len(summary.classes) == 150 and summary.test_error < 50


def test_a_rare_class_keeps_a_high_threshold_and_its_recall():
    images, labels = cases.stripes(840, classes=2)
    kept = (labels == 0) | (np.arange(840) < 42)
    images, labels = images[kept], labels[kept]
    labels[(np.arange(len(labels)) >= 60) | ((labels == 1) & (np.arange(len(labels)) >= 4))] = -1
    summary = fit(images, labels, cases.stripes(100, classes=2, seed=1), steps=150)
    common, rare = summary.per_class["pseudo_labels"]
    assert rare < common / 5 and summary.per_class["threshold"] == pytest.approx([0.95, 0.7])
    assert min(summary.recall) > 85 and summary.balanced_error == pytest.approx(100 - np.mean(summary.recall))


@pytest.mark.parametrize(
    ("side", "device", "model", "batch_size"),
    [(32, cases.CPU, "swift", 32), (16, cases.GPU, "swift", 128), (32, cases.GPU, "swift-2", 128)],
)
def test_the_defaults_follow_from_the_data_and_the_device(side, device, model, batch_size):
    config = Config("photos", precision="fp32", recipe="own-images")
    few, many = (cases.resolved(config, (side, side), device, count=count)[0] for count in (24, 8000))
    assert (few.model.name, few.train.batch_size) == (model, batch_size)
    assert few.train.steps < many.train.steps


def test_a_config_that_names_no_data_brings_none_of_the_demos_settings(tmp_path):
    (tmp_path / "run.toml").write_text("method.tau = 0.9")
    images = cases.dataset(120, labeled=90)
    for options in [{"steps": 2}, {"file": tmp_path / "run.toml", "mu": 2}, {"method": "supervised"}]:
        unnamed, named = (Trainer(Config(source, **options), images, quiet=True) for source in (None, "photos"))
        assert unnamed.config == named.config and len(unnamed.setup.labeled) == 90


@pytest.mark.parametrize(
    ("name", "value"), [("image_size", 8), ("largest_side", 8), ("channels", 1), ("pixel_range", (0.0, 300.0))]
)
def test_a_format_that_the_data_set_does_not_have_is_refused(name, value):
    images, labels = cases.stripes()
    images, config = images.astype(np.uint16) + 20, Config(settings={f"data.{name}": value})
    with pytest.raises(InputError, match=f"data.{name} is"):
        Trainer(config, data.from_arrays(images, labels)).fit()
    assert getattr(Trainer(config, data.from_arrays(images, labels, **{name: value})).config.data, name) == value


def test_validation_images_give_the_curve_and_stand_in_for_a_test_set(tmp_path):
    source = cases.dataset()
    summary = cases.trainer(images=data.Dataset(source.classes, source.train, val=source.test), steps=20).fit(tmp_path)
    records = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert summary.evaluated_on == "val" and sum("val_error" in record for record in records) == 10
    assert records[-1]["val_error"] == summary.test_error


def test_evaluate_never_passes_training_images_off_as_a_test_set(tmp_path):
    images, labels = cases.stripes()
    np.savez(tmp_path / "data.npz", images=images, labels=labels)
    train(Config(tmp_path / "data.npz", steps=2), tmp_path / "run", quiet=True)
    with pytest.raises(InputError, match="no test or validation images"):
        evaluate(tmp_path / "run")


def test_a_pretrained_network_fine_tunes_and_then_predicts_offline(real_data, tmp_path, monkeypatch):
    with tarfile.open(real_data / "eurosat" / "eurosat.tar.xz") as archive:
        archive.extractall(tmp_path, [m for m in archive if m.name.endswith(("0.jpg", "5.jpg"))], filter="data")
    config = Config(tmp_path / "eurosat", recipe="fine-tune", model="timm/resnet18.a1_in1k", labels=20, steps=60, mu=1)
    assert train(config, tmp_path / "run", quiet=True).test_error < 35, "chance is 80%"

    monkeypatch.setattr("timm.models._builder.load_pretrained", lambda *_, **__: pytest.fail("it went to the hub"))
    assert load_model(tmp_path / "run").classifier.mean.flatten().tolist() == pytest.approx([0.485, 0.456, 0.406])
    guesses = predict(load_model(tmp_path / "run"), sorted(tmp_path.glob("eurosat/test/Forest/*")))
    assert np.mean([guess.prediction == "Forest" for guess in guesses]) > 0.5


@pytest.mark.parametrize("name", ["test_vit", "test_convnext"])
def test_other_timm_networks_take_grey_images(name, tmp_path):
    settings = {"model.pretrained": False}
    trainer = cases.trainer(settings, cases.dataset(side=32, channels=1), model=f"timm/{name}", steps=2)
    trainer.fit(tmp_path)
    images = torch.rand(2, 1, 32, 32)
    torch.testing.assert_close(load_model(tmp_path).classifier(images), trainer.model.classifier.cpu()(images))
