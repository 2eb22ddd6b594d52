"""A pretrained network's run: embed, spread, tune."""

import json
import shutil

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from timm.models._hub import save_for_hf

import aatmatch_fast
from aatmatch_fast import AatMatchClassifier, Backbone, Config, InputError, Trainer, load_model, resume, train
from aatmatch_fast.features.embedding import Embedder
from aatmatch_fast.hardware import Machine
from aatmatch_fast.inference.evaluation import probabilities
from aatmatch_fast.runs import head_fit
from aatmatch_fast.runs.resolver import DEFAULT_NETWORK
from tests.models.test_blocks import plain
from tests.training import cases

SIZES = {"depth": 2, "embed_dim": 16, "num_heads": 2}


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def config(tmp_path):
    torch.manual_seed(0)
    network = timm.create_model("test_vit", **SIZES)
    save_for_hf(network, str(tmp_path / "net"), model_args=SIZES, safe_serialization=True)
    source = cases.save_npz(tmp_path / "data.npz")

    def config(source=source, **flags):
        return Config(source, model=tmp_path / "net", device="cpu", settings={"model.side": 32}, **flags)

    return config


@pytest.fixture
def embedded(monkeypatch):
    """The sizes of the batches that have gone through a network."""
    counts, compute = [], Embedder._compute
    monkeypatch.setattr(
        Embedder, "_compute", lambda self, *given: counts.append(len(given[0])) or compute(self, *given)
    )
    yield lambda: sum(counts)


@pytest.mark.parametrize(
    ("options", "shape", "machine", "expected"),
    [
        ({}, (600, 800), cases.CPU, (DEFAULT_NETWORK, 224, (224, 224), False)),
        ({}, (600, 800), cases.GPU, (DEFAULT_NETWORK, 224, (224, 224), True)),
        ({}, (600, 800), Machine(True, True, kernels=False), (DEFAULT_NETWORK, 224, (224, 224), False)),
        ({}, (24, 20), cases.CPU, (DEFAULT_NETWORK, 224, (24, 20), False)),
        ({"image_size": 100}, (600, 800), cases.CPU, (DEFAULT_NETWORK, 112, (100, 100), False)),
        *(
            (given, (32, 32), cases.CPU, (DEFAULT_NETWORK, 224, (32, 32), True))
            for given in ({"method": "aatmatch"}, {"steps": 5}, {"minutes": 5}, {"lr": 1e-4})
        ),
        ({"steps": 0}, (32, 32), cases.GPU, (DEFAULT_NETWORK, 224, (32, 32), False)),
        ({}, (23, 23), cases.CPU, ("swift", None, (23, 23), True)),
        ({"recipe": "own-images"}, (600, 800), cases.CPU, ("swift", None, (24, 32), True)),
        ({"model": "small"}, (600, 800), cases.CPU, ("small", None, (24, 32), True)),
    ],
)
def test_what_a_users_images_get(options, shape, machine, expected):
    settings, size = cases.resolved(Config("photos", **options), shape, machine)
    assert (settings.model.name, settings.model.side, size, settings.train.steps != 0) == expected


@pytest.mark.parametrize(
    "settings", [{"train.steps": 0}, {"model.head": "spread"}, {"model.tuned_blocks": 2}, {"model.side": 32}]
)
def test_a_network_from_scratch_refuses_the_stages_settings(settings):
    with pytest.raises(InputError, match="pretrained network"):
        cases.resolved(Config("photos", model="small", settings=settings))


def test_the_default_tells_real_photos_apart_from_two_labels_a_class(real_data, cli, tmp_path):
    shutil.unpack_archive(real_data / "eurosat/eurosat.tar.xz", tmp_path, filter="data")
    for folder in tmp_path.glob("eurosat/*/*"):
        for path in sorted(folder.iterdir())[6 if folder.parent.name == "train" else 4 :]:
            path.unlink()
    status, printed = cli("train", tmp_path / "eurosat", "--labels", 10, "--image-size", 112, "--out", tmp_path / "run")
    summary = json.loads((tmp_path / "run/summary.json").read_text())
    assert status == 0 and "On the labels alone" in printed and summary["model"] == DEFAULT_NETWORK
    assert summary["test_error"] < 45  # Chance is 80.
    assert "Stages: embed, spread." in (tmp_path / "run/report.html").read_text()


@pytest.mark.parametrize(
    ("flags", "stages"),
    [
        ({}, ["embed", "spread"]),
        ({"steps": 2}, ["embed", "spread", "tune"]),
        ({"steps": 2, "method": "supervised"}, ["embed", "tune"]),
    ],
)
def test_the_result_is_an_ordinary_run(flags, stages, config, tmp_path):
    trainer, run = Trainer(config(**flags), quiet=True), tmp_path / "run"
    summary = trainer.fit(run)
    assert summary.stages == stages and (summary.untuned is not None) == ("tune" in stages)
    assert any("alone, with no tuning" in line for line in summary.lines()) == (len(stages) == 3)
    assert aatmatch_fast.evaluate(run).error == summary.test_error and (run / "report.html").exists()
    assert train(config(**flags), run, quiet=True) == resume(run, quiet=True) == summary

    images, model = cases.stripes(4, seed=1)[0], load_model(run)
    expected = probabilities(model.classifier, images)
    torch.testing.assert_close(probabilities(trainer.model.classifier, images), expected)
    aatmatch_fast.export(model, tmp_path / "model.pt2")
    exported = torch.export.load(tmp_path / "model.pt2").module()(torch.tensor(images).permute(0, 3, 1, 2) / 255)
    torch.testing.assert_close(exported, expected, atol=1e-4, rtol=0)
    Image.fromarray(images[0]).save(tmp_path / "one.png")
    (found,) = aatmatch_fast.predict(model, [tmp_path / "one.png"])
    assert found.confidence == pytest.approx(float(expected[0].max()), abs=0.05)  # It may be in bfloat16.


def test_a_second_run_and_a_prediction_embed_nothing_again(config, embedded, tmp_path):
    train(config(), tmp_path / "first", quiet=True)
    assert embedded() == 48 + 30
    train(config(labels=6, seed=1), tmp_path / "second", quiet=True)
    aatmatch_fast.evaluate(tmp_path / "second")
    assert embedded() == 48 + 30


def test_the_labels_alone_owe_nothing_to_the_unlabeled_images(config, tmp_path):
    summary = train(config(), tmp_path / "run", quiet=True)
    baseline = aatmatch_fast.train_baseline(tmp_path / "run", quiet=True)
    assert baseline.stages == ["embed"] and baseline.test_error == summary.labels_only_error
    assert json.loads((tmp_path / "run/summary.json").read_text())["labels_only_error"] == baseline.test_error

    arrays = dict(np.load(tmp_path / "data.npz"))
    np.savez(tmp_path / "few.npz", **arrays | {name: arrays[name][:12] for name in ("images", "labels")})
    train(config(tmp_path / "few.npz"), tmp_path / "few", quiet=True)
    heads = [load_model(tmp_path / name).classifier.state_dict() for name in ("few", "run/baseline")]
    torch.testing.assert_close(*heads)


def test_a_tuning_resumes_exactly_without_the_weights_or_the_cache(config, kept_checkpoints, tmp_path):
    run = tmp_path / "run"
    summary = train(config(steps=4, checkpoint_every=2), run, quiet=True)
    whole = (run / "model.safetensors").read_bytes()
    for path in [run / "summary.json", run / "model.safetensors", *run.glob("checkpoints/*4.safetensors")]:
        path.unlink()
    for folder in ("net", "cache"):
        shutil.rmtree(tmp_path / folder)
    again = resume(run, quiet=True)
    assert (run / "model.safetensors").read_bytes() == whole
    assert (again.untuned, again.labels_only) == (summary.untuned, summary.labels_only)


def test_asking_for_the_tuning_is_asking_for_another_run(config, tmp_path):
    train(config(), tmp_path / "run", quiet=True)
    with pytest.raises(InputError, match=r"train\.steps was 0"):
        train(config(method="aatmatch"), tmp_path / "run", quiet=True)


@pytest.mark.parametrize(("first", "second"), [(None, "supervised"), (None, "aatmatch"), ("supervised", "fixmatch")])
def test_a_runs_file_with_a_method_gets_that_methods_stages(first, second, tmp_path):
    stored, _ = cases.resolved(Config("photos", method=first))
    (file := tmp_path / "config.toml").write_text(stored.to_toml())
    again, changed = (cases.resolved(Config(file=file, method=method))[0] for method in (None, second))
    assert again == stored
    assert changed.model.head == ("ridge" if second == "supervised" else "spread") and changed.train.steps > 0


def test_only_a_model_folders_own_files_identify_it(config, tmp_path):
    summary = train(config(), tmp_path / "run", quiet=True)
    (tmp_path / "net/predictions.csv").write_text("path")
    assert train(config(), tmp_path / "run", quiet=True) == summary
    save_for_hf(
        timm.create_model("test_vit", **SIZES), str(tmp_path / "net"), model_args=SIZES, safe_serialization=True
    )
    with pytest.raises(InputError, match="weights changed"):
        train(config(), tmp_path / "run", quiet=True)


def test_weights_of_another_network_are_refused_with_the_one_that_was_tried(config, tmp_path):
    torch.save({"other.weight": torch.zeros(1)}, tmp_path / "other.pth")
    with pytest.raises(InputError, match=r"other\.pth into \S+net: [^\t\n]+$"):
        train(config(weights=tmp_path / "other.pth"), tmp_path / "run", quiet=True)


def test_a_time_too_short_for_a_step_gives_the_head_and_says_so(config, tmp_path):
    summary = train(config(minutes=1e-6), tmp_path / "run", quiet=True)
    assert summary.stages == ["embed", "spread"] and "was not tuned" in summary.warnings[0]
    assert resume(tmp_path / "run", quiet=True) == summary


@pytest.mark.parametrize(("seconds", "rounds"), [(1, 100), (10, 5)])
def test_an_embedding_that_would_overrun_the_time_is_stopped_early(seconds, rounds, monkeypatch):
    clock = iter([0, *range(60, 10**6, seconds)])  # The first round is slow.
    monkeypatch.setattr(head_fit.time, "monotonic", lambda: next(clock))
    watch, done = head_fit._pace(1000, 600), 0
    try:
        while done < 100:
            done += 1
            watch(10)
    except InputError as error:
        assert "about 15.8 minutes more" in str(error)
    assert done == rounds


def test_with_no_network_the_error_names_both_ways_out(cli, tmp_path, monkeypatch):
    def offline(*arguments, **options):
        raise OSError("no route")

    monkeypatch.setattr("timm.models._builder.load_state_dict_from_hf", offline)
    np.savez(tmp_path / "data.npz", **dict(zip(("images", "labels"), cases.stripes(side=24), strict=True)))
    status, printed = cli("train", tmp_path / "data.npz", "--out", tmp_path / "run")
    assert status == 2 and "--weights" in printed and "--model swift" in printed and not (tmp_path / "run").exists()


@pytest.mark.parametrize("steps", [None, 2])
def test_a_pretrained_module_gets_the_stages_in_a_run_and_in_the_estimator(steps, tmp_path):
    own = Backbone.from_module(plain(), mean=[0.5] * 3, std=[0.2] * 3, side=24)
    images, labels = cases.stripes()
    labels[12:] = -1
    estimator = AatMatchClassifier(model=own, steps=steps, random_state=0).fit(images, labels)
    assert estimator.summary_.stages[:2] == ["embed", "spread"]
    for _ in range(2):
        trainer = Trainer(Config(steps=steps), cases.dataset(), own, quiet=True)
        trainer.fit(tmp_path / "run")
        for model in (trainer.model, load_model(tmp_path / "run", plain())):
            found = probabilities(model.classifier, images)
            assert found.numpy() == pytest.approx(estimator.predict_proba(images), abs=0.05)


def colours(count, seed=0):
    """Three classes that even a random network tells apart."""
    labels = np.arange(count) % 3
    images = np.random.default_rng(seed).integers(0, 60, (count, 16, 16, 3), np.uint8)
    images[np.arange(count), ..., labels] += 180
    return images, labels


def test_with_no_test_set_the_run_judges_itself_and_its_labels(config, cli, tmp_path):
    images, labels = colours(45)
    images[-1] = np.indices((16, 16)).sum(0)[..., None] % 2 * 255
    labels[0] = 1
    for row, image in enumerate(images):
        folder = tmp_path / "photos" / (f"labeled/{'rgb'[labels[row]]}" if row < 24 else "unlabeled")
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / f"{row}.png")
    summary = train(config(tmp_path / "photos"), run := tmp_path / "run", quiet=True)

    stored = json.loads((run / "summary.json").read_text())
    assert stored["doubtful_labels"] == [{"path": "labeled/g/0.png", "label": "g", "looks_like": "r"}]
    assert stored["estimated_error"]["low"] < 100 / 24 < stored["estimated_error"]["high"] < 35
    assert "estimated error" in next(summary.lines()) and "looks like r" in (run / "report.html").read_text()
    rows = list(aatmatch_fast.predict(load_model(run), sorted(tmp_path.glob("photos/unlabeled/*"))))
    assert max(rows, key=lambda row: row.strangeness).path.endswith("44.png")

    labels[24:] = -1
    estimator = AatMatchClassifier(model=str(tmp_path / "net"), settings={"model.side": 32}).fit(images, labels * 1)
    assert estimator.doubtful_labels_ == {0: 0} and estimator.strangeness(images).argmax() == 44
    assert estimator.estimated_error_.value == pytest.approx(summary.estimated_error.value, abs=1)


def test_with_every_image_labeled_the_report_does_not_send_for_more_labels(config, tmp_path):
    np.savez(tmp_path / "all.npz", **dict(zip(("images", "labels"), colours(9), strict=True)))
    train(config(tmp_path / "all.npz"), tmp_path / "run", quiet=True)
    page = (tmp_path / "run/report.html").read_text()
    assert "What to do next" in page and "aatmatch suggest" not in page


@pytest.mark.parametrize(
    ("settings", "rated"),
    [({}, 25), ({"optimizer.lr": 1e-4}, None), ({"optimizer.lr": 1e-4, "optimizer.rated_steps": 7}, 7)],
)
def test_a_rate_that_is_given_does_not_follow_the_length(settings, rated):
    assert cases.resolved(Config("photos", steps=400, settings=settings))[0].optimizer.rated_steps == rated
