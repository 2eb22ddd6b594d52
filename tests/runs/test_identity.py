"""A run is what the user said and brought, and not what the defaults were."""

import pickle
import shutil

import numpy as np
import psutil
import pytest
import torch
from torch import nn

from aatmatch_fast import Config, InputError, Trainer, compare, methods, resume, train
from aatmatch_fast.config import layers
from aatmatch_fast.config.settings import Settings
from aatmatch_fast.methods.plugins import load_plugin
from aatmatch_fast.runs.commands import default_folder
from tests.comparison.test_compare import PLUGIN
from tests.reliability.processes import exit_code, spawn
from tests.reliability.test_resume import FIRST_FORMAT
from tests.training import cases


@pytest.fixture
def source(tmp_path):
    return cases.save_npz(tmp_path / "data.npz")


def change_the_defaults(monkeypatch):
    read = layers.read_recipe
    monkeypatch.setattr(
        layers, "read_recipe", lambda name: [*read(name), {"optimizer.eps": 0.5, "augment.cutout": 0.1}]
    )


def test_a_command_finds_its_run_and_goes_on_when_the_defaults_change(source, kept_checkpoints, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    said = {"data": source, "steps": 4, "checkpoint_every": 2}
    run = default_folder(Config(**said))
    train(Config(**said), run, quiet=True)
    (first,) = compare(out="all", methods=["pi"], seeds=1, quiet=True, **said).results
    before = cases.contents(run)
    for path in [run / "summary.json", *run.glob("checkpoints/*4.safetensors")]:
        path.unlink()

    change_the_defaults(monkeypatch)
    assert Config(**said).augment.cutout == 0.1 and default_folder(Config(**said, log_every=1)) == run
    train(Config(**said), run, quiet=True)
    assert all((run / name).read_bytes() == before[run / name] for name in ("model.safetensors", "config.toml"))
    assert compare(out="all", methods=["pi"], seeds=1, quiet=True, **said).results == [first]
    assert default_folder(Config(**said, lr=0.5)) != run


def test_so_does_the_command_of_a_run_of_the_first_format(tmp_path, monkeypatch):
    stored = shutil.copytree(FIRST_FORMAT, tmp_path / "stored")
    change_the_defaults(monkeypatch)
    assert train(Config(stored / "data.npz", steps=60), stored / "run", quiet=True).steps == 60
    for other in ({"steps": 61}, {"seed": 1}, {"method": "pi"}, {"recipe": "cifar10"}):
        with pytest.raises(InputError, match="holds a different run"):
            train(Config(stored / "data.npz", **other), stored / "run", quiet=True)


def test_the_same_command_on_more_labels_trains_beside_the_finished_run(source, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    arrays, first = dict(np.load(source)), default_folder(Config(source, steps=1))

    def run_with(labeled):
        np.savez(source, **arrays | {"labels": np.where(np.arange(48) < labeled, arrays["labels"], -1)})
        status, printed = cli("train", source, "--steps", 1)
        assert status == 0
        return printed.split()[-1], "already finished" in printed

    assert run_with(6) == (f"{first}", False)
    before = cases.contents(first)
    assert [run_with(9), run_with(9), run_with(6)] == [(f"{first}-2", False), (f"{first}-2", True), (f"{first}", True)]
    assert cases.contents(first) == before


def test_what_is_no_longer_said_counts_too(source, tmp_path):
    train(Config(source, steps=2, lr=0.1, seed=0), tmp_path / "run", quiet=True)
    assert train(Config(source, steps=2, lr=0.1, mu=3), tmp_path / "run", quiet=True).steps == 2
    for options, cause in [
        ({"steps": 2}, r"optimizer\.lr was 0\.1 and is now 0\.02"),
        ({"lr": 0.1}, r"train\.steps was 2 and is now 500"),
        ({"steps": 2, "lr": 0.1, "recipe": "cifar10"}, "balance_classes was True"),
    ]:
        with pytest.raises(InputError, match=cause):
            train(Config(source, **options), tmp_path / "run", quiet=True)


def test_a_finished_run_is_small_and_is_known_before_anything_is_decoded_or_built(source, tmp_path, monkeypatch):
    config, run = Config(source, steps=2), tmp_path / "run"
    summary = train(config, run, quiet=True)
    assert [path.name for path in run.rglob("*.safetensors")] == ["model.safetensors"]
    with monkeypatch.context() as patch:
        for costly in ("aatmatch_fast.data.Source.decode", "aatmatch_fast.models.build"):
            patch.setattr(costly, lambda *_: pytest.fail("it did the work again"))
        trainer = Trainer(config, quiet=True)
        assert trainer.fit(run) == summary
    assert trainer.model.classes == ("0", "1", "2")

    cases.save_npz(source, seed=3)
    with pytest.raises(InputError, match="the training images changed"):
        train(config, run, quiet=True)
    source.unlink()
    assert resume(run, quiet=True) == summary


def module(activation="relu()", dropout=0.1, width=8, gain=1):
    code = f"""
GAIN = {gain}
def squash(x):
    return GAIN * x.{activation}
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.drop, self.head = nn.LazyLinear({width}), nn.Dropout({dropout}), nn.LazyLinear(3)
    def forward(self, images):
        return self.head(self.drop(squash(self.first(images.flatten(1)))))
"""
    exec(code, names := {"nn": nn})
    return names["Net"]()


@pytest.mark.parametrize("change", [{"activation": "tanh()"}, {"dropout": 0.5}, {"width": 9}, {"gain": 2}], ids=str)
def test_a_changed_module_does_not_get_the_old_result(change, tmp_path):
    summary = cases.trainer(network=(network := module()), steps=1).fit(tmp_path)
    for same in (network, module()):
        assert cases.trainer(network=same, steps=1).fit(tmp_path) == summary
    for other in (module(**change), None):
        with pytest.raises(InputError, match="holds a different run"):
            cases.trainer(network=other, steps=1).fit(tmp_path)


def test_nor_does_a_changed_method(tmp_path, monkeypatch):
    monkeypatch.setattr(methods, "METHODS", dict(methods.METHODS))

    def fit(factor):
        (plugin := tmp_path / f"scaled{factor}.py").write_text(PLUGIN.format(factor=factor))
        load_plugin(plugin)
        return cases.trainer(method="scaled", steps=1).fit(tmp_path / "run")

    assert fit(1) == fit(1)
    with pytest.raises(InputError, match=r"the code .* changed"):
        fit(2)


def test_a_comparison_trains_copies_of_a_module_and_notices_a_change(tmp_path):
    def run(network):
        options = {"methods": ["supervised"], "seeds": 1, "steps": 1, "quiet": True}
        return compare(cases.dataset(), out=tmp_path, model=network, **options).results[0]

    first = run(network := module())
    assert first.summary.model == "custom" and network.first.has_uninitialized_params()
    assert run(module()) == first and run(module("tanh()")).folder != first.folder


def test_a_baseline_with_nothing_to_compare_on_is_refused_before_training(cli, tmp_path):
    images, labels = cases.stripes()
    np.savez(tmp_path / "data.npz", images=images, labels=labels)
    status, printed = cli("train", tmp_path / "data.npz", "--baseline", "--out", tmp_path / "run")
    assert status == 2 and "--baseline needs test or validation" in printed and not (tmp_path / "run").exists()


def test_a_comparisons_run_resumes_by_itself_in_either_format(kept_checkpoints, tmp_path):
    images, labels = cases.stripes(side=40)
    np.savez(
        tmp_path / "data.npz", images=images[:30], labels=labels[:30], test_images=images[30:], test_labels=labels[30:]
    )
    options = {"methods": ["pi"], "seeds": 1, "steps": 2, "model": "small", "device": "cpu", "quiet": True}
    (result,) = compare(tmp_path / "data.npz", out=tmp_path / "all", **options).results
    config = result.folder / "config.toml"
    first_format = config.read_text().replace("format = 2", "format = 1").replace("largest_side = 32\n", "")
    for text in (config.read_text(), first_format):
        config.write_text(text)
        (result.folder / "summary.json").unlink()
        assert resume(result.folder, quiet=True).test_error == result.test_error


def test_a_pickle_of_the_first_release_finds_its_settings():
    assert pickle.loads(b"caatmatch_fast.config.config\nConfig\n.") is Settings


class Wasteful(nn.Sequential):
    def forward(self, images):
        return super().forward(images) * torch.ones(2**26)[0]  # 256 MiB


def memory_kept_after_a_run():
    cases.trainer(steps=1).fit()
    before = psutil.Process().memory_info().rss
    cases.trainer(network=Wasteful(nn.Flatten(), nn.Linear(768, 3)), method="supervised", steps=1).fit()
    assert torch.ones(2**28)[0] == 1
    assert psutil.Process().memory_info().rss - before < 100 << 20


def test_a_run_gives_its_memory_back_and_leaves_malloc_doing_so():
    assert exit_code(spawn(memory_kept_after_a_run)) == 0
