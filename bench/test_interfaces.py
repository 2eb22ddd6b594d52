"""What users call, on few images and on many, each against the plain code that would do the same."""

import itertools
import time

import numpy as np
import pytest
import torch
from PIL import Image

from aatmatch_fast import (
    AatMatchClassifier,
    Config,
    Trainer,
    data,
    evaluate,
    inspect,
    load_model,
    predict,
    suggest,
    train,
)
from bench import suggest_speed
from bench.pictures import pictures

CLASSES, SMALL, PHOTO = 4, 32, 224
SLOW = {"rounds": 3}


def write_photos(root, count, side):
    for number, picture in enumerate(pictures(count, side, CLASSES)):
        (root / str(number % CLASSES)).mkdir(parents=True, exist_ok=True)
        picture.save(root / str(number % CLASSES) / f"{number}.jpg")
    return sorted(root.glob("*/*.jpg"))


def pillows(paths, side, filter="bilinear"):
    return np.stack([Image.open(path).resize((side, side), Image.Resampling[filter.upper()]) for path in paths])


@torch.inference_mode()
def plain_loop(model, paths):
    """Each file's class, from the model's float32 weights."""
    batches = (
        pillows(paths[at : at + 32], model.format.height, model.format.resize) for at in range(0, len(paths), 32)
    )
    device = model.classifier.mean.device
    logits = [model.classifier(torch.tensor(batch, device=device).permute(0, 3, 1, 2) / 255) for batch in batches]
    return [model.classes[best] for best in torch.cat(logits).argmax(1).tolist()]


@pytest.fixture(scope="module")
def runs(tmp_path_factory, device):
    folder = tmp_path_factory.mktemp("runs")
    write_photos(folder / "photos", 4 * CLASSES, PHOTO + 32)
    for name, options in {
        "small": {"model": "small", "image_size": SMALL, "steps": 40},
        "default": {"steps": 0},
    }.items():
        train(Config(folder / "photos", device=str(device), **options), folder / name, quiet=True)
    return folder


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    """Call it to start another. The weights must have been read by then."""
    numbers = itertools.count()
    return lambda: monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / f"cache-{next(numbers)}"))


@pytest.mark.parametrize(("network", "count"), [("small", 1), ("small", 3000), ("default", 1), ("default", 64)])
def test_predict(network, count, runs, race, empty_cache, device, tmp_path):
    paths, model = write_photos(tmp_path / "new", count, 64 if network == "small" else 256), load_model(runs / network)
    model.classifier.to(device)

    def ours():
        empty_cache()
        return [row.prediction for row in predict(model, paths)]

    def nearly_all(first, second):
        assert np.mean(np.array(first) == second) >= 0.95

    race({"predict": ours, "plain loop": lambda: plain_loop(model, paths)}, check=nearly_all, **SLOW)


@pytest.mark.parametrize("count", [20, 3000])
def test_evaluate(count, runs, race, device, tmp_path):
    paths = write_photos(tmp_path / "new", count, 64)

    def plain():
        (model := load_model(runs / "small")).classifier.to(device)
        return 100 * np.mean(np.array(plain_loop(model, paths)) != [path.parent.name for path in paths])

    def ours():
        return evaluate(runs / "small", tmp_path / "new", device=str(device), quiet=True).error

    race(
        {"evaluate": ours, "plain loop": plain},
        check=lambda *errors: np.testing.assert_allclose(*errors, atol=0.1),
        **SLOW,
    )


@pytest.mark.parametrize(("count", "side"), [(40, 64), (5000, 64), (2000, 224)])
def test_inspect(count, side, race, tmp_path):
    paths = write_photos(tmp_path / "photos", count, side)

    def ours():
        options = {"image_size": SMALL, "model": "small", "device": "cpu", "sheet": tmp_path / "sheet.png"}
        return inspect(tmp_path / "photos", **options).pool.images.read(np.arange(count))

    race({"inspect": ours, "Pillow's loop": lambda: pillows(paths, SMALL)}, check=np.testing.assert_array_equal, **SLOW)


@pytest.mark.parametrize("count", [200, 10_000])
def test_suggest(count, runs, record, empty_cache, tmp_path):
    """On features that are in the cache. Its picks must reach most of the ten classes."""
    empty_cache()
    suggest_speed.write_images(tmp_path / "photos", count)
    suggest_speed.fill_cache(tmp_path / "photos")
    began = time.perf_counter()
    found = suggest(tmp_path / "photos", device="cpu")
    record(seconds=round(time.perf_counter() - began, 2))
    assert len({int(str(path).rpartition("/")[2].removesuffix(".jpg")) % 10 for path in found.paths}) >= 8


@pytest.mark.parametrize("count", [100, 10_000])
def test_estimator(count, race, device):
    """`fit` for 30 steps and `predict`, against a `Trainer` and its model on one batch after another."""
    images = np.stack(list(pictures(count, 16, CLASSES)))
    labels = np.where(np.arange(count) < 20, np.arange(count) % CLASSES, -1)
    options = {"steps": 30, "device": str(device), "settings": {"train.deterministic": True}}

    def plain():
        (trainer := Trainer(Config(**options), data.from_arrays(images, labels), quiet=True)).fit()
        with torch.inference_mode():
            batches = (torch.tensor(images, device=device).permute(0, 3, 1, 2) / 255).split(256)
            return torch.cat([trainer.model.classifier(batch).argmax(1) for batch in batches]).cpu().numpy()

    def ours():
        return AatMatchClassifier(random_state=0, **options).fit(images, labels).predict(images)

    race({"estimator": ours, "Trainer": plain}, check=np.testing.assert_array_equal, **SLOW)
