import json
import re
import shlex
import subprocess
import sys

import pytest

import aatmatch_fast
from aatmatch_fast import evaluate
from tests.inference.photos import aatmatch, write_photos
from tests.training import cases


def test_help_does_not_import_torch():
    code = "import sys, aatmatch_fast.cli; assert not {'torch', 'numpy', 'pydantic'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=cases.ROOT)


def test_train_evaluate_and_train_again(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, printed = cli("train", "digits", "--steps", 150)
    (run,) = (tmp_path / "runs").iterdir()
    summary = json.loads((run / "summary.json").read_text())
    assert status == 0 and "mask rate" in printed and summary["test_error"] < 35, "chance is 90%"
    assert (summary["labeled"], summary["backend"], summary["method"]) == (40, "fast", "aatmatch")
    assert f"error {summary['test_error']:.2f}%" in cli("evaluate", run)[1]

    before = cases.contents(run)
    for again in (["digits", "--steps", 150], ["--resume", run], ["--config", run / "config.toml", "--out", run]):
        status, printed = cli("train", *again)
        assert status == 0 and "already finished" in printed
    assert cases.contents(run) == before

    assert cli("train", "--steps", 1, "--seed", 5, "--split", run / "split.json", "--out", "other")[0] == 0
    assert (tmp_path / "other" / "split.json").read_text() == (run / "split.json").read_text()


def test_the_baseline_trains_on_the_same_labels(cli, tmp_path):
    source, run = cases.save_npz(tmp_path / "data.npz"), tmp_path / "run"
    status, printed = cli("train", source, "--labels", 6, "--steps", 5, "--baseline", "--out", run)
    alone = json.loads((run / "baseline" / "summary.json").read_text())
    assert status == 0 and f"With the labels alone: {alone['test_error']:.2f}%" in printed
    assert f"{alone['test_error_interval'][0]:.2f} to {alone['test_error_interval'][1]:.2f}%" in printed
    right, was_right = (scores.predictions == scores.labels for scores in map(evaluate, (run, run / "baseline")))
    assert f"{sum(right > was_right)} turned right and {sum(right < was_right)} turned wrong" in printed
    assert (alone["method"], alone["steps"]) == ("supervised", 5)
    assert (run / "baseline" / "split.json").read_text() == (run / "split.json").read_text()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--set", "train.colour=3"], "train.colour"),
        (["--set", "tau"], "section.key=value"),
        (["--batch-size", 0], "train.batch_size = 0"),
        (["--backend", "quick"], "train.backend"),
        (["--model", "wrn-28"], "Unknown model"),
        (["--method", "fixmach"], "Unknown method"),
        (["--device", "cuda:63"], "no device cuda:63"),
        (["no/such/folder"], "no/such/folder"),
        (["--labels", 5000], "5,?000"),
        (["--split", "missing.json"], "missing.json"),
        (["--plugin", "missing.py"], "missing.py"),
    ],
)
def test_a_mistake_exits_with_its_cause_and_writes_nothing(arguments, cause, cli, tmp_path):
    status, printed = cli("train", *arguments, "--out", tmp_path / "run")
    assert status == 2 and re.search(cause, printed) and len(printed) < 400
    assert not (tmp_path / "run").exists()


def test_an_out_that_holds_something_else_is_left_alone(cli, tmp_path):
    assert cli("train", "--steps", 2, "--out", tmp_path / "run")[0] == 0
    (tmp_path / "thesis").mkdir()
    (tmp_path / "thesis" / "config.toml").write_text("title = 'mine'")
    before = cases.contents(tmp_path)
    for out, cause in (
        ("run", "train.steps was 2 and is now 3"),
        ("thesis", "not a run"),
        (".", "not a run"),
        ("thesis/config.toml", "is a file"),
        ("thesis/config.toml/run", "Cannot write"),
    ):
        status, printed = cli("train", "--steps", 3, "--out", tmp_path / out)
        assert status == 2 and cause in printed
    assert cases.contents(tmp_path) == before
    assert cli("train", "--resume", tmp_path / "absent")[0] == cli("evaluate", tmp_path / "thesis")[0] == 2


def test_the_version_and_the_short_help(cli):
    assert cli("--version") == (0, f"aatmatch {aatmatch_fast.__version__}\n")
    for words in ([], ["train"], ["predict"]):
        assert cli(*words, "-h") == cli(*words, "--help") and cli(*words, "-h")[0] == 0


def test_each_command_ends_in_what_to_do_next(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_photos(tmp_path / "my photos")

    def advice(*words):
        assert aatmatch(*words) == 0
        out, err = capsys.readouterr()
        assert err.splitlines()[-1].startswith("Next: ") and "Next: " not in out
        return shlex.split(err.splitlines()[-1].partition("aatmatch ")[2].replace("IMAGES", "'my photos'"))

    training = advice("inspect", "my photos", "--steps", 2, "--set", "augment.flip=false", "--json")
    assert training == ["train", "my photos", "--steps", "2", "--set", "augment.flip=false"]
    predicting = advice(*training)
    assert advice("evaluate", predicting[1]) == predicting
    advice(*predicting)
    assert len(list(tmp_path.glob("sorted/*/*.png"))) == 69
    advice("export", predicting[1], "--out", "model.pt2")
    advice("compare", "my photos", "--steps", 1, "--seeds", 1)
