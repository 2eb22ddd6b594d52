"""An interrupted run ends as an unbroken one does."""

import json
import os
import random
import shlex
import shutil
import signal
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch

from aatmatch_fast import Config, InputError, load_model, methods, resume, train, train_baseline
from aatmatch_fast.errors import Interrupted
from aatmatch_fast.training.progress import ProgressDisplay
from tests.reliability.processes import exit_code, spawn
from tests.training import cases

FIRST_FORMAT = Path(__file__).parent / "format-1"


def assert_same_run(first, second):
    for name in ("model.safetensors", "metrics.jsonl"):
        assert (first / name).read_bytes() == (second / name).read_bytes(), name


def live(out, device, fate):
    """Train, and die by SIGKILL at a moment that `fate` seeds: odd ones in the middle of writing a file."""
    chance = random.Random(fate)
    countdown = [chance.randint(1, 8)]
    victims = "checkpoints/*.partial" if fate and fate % 4 == 1 else "**/*.partial"

    def due():
        countdown[0] -= 1
        return fate is not None and countdown[0] == 0

    def die():
        os.kill(os.getpid(), signal.SIGKILL)

    def torn_sync(descriptor, sync=os.fsync):
        if any(out.glob(victims)) and due():
            for partial in out.glob(victims):
                os.truncate(partial, chance.randrange(partial.stat().st_size + 1))
            die()
        sync(descriptor)

    if fate and fate % 2:
        os.fsync = torn_sync
    else:
        ProgressDisplay.advance = lambda _: due() and threading.Timer(chance.uniform(0, 0.01), die).start()
    settings = {"train.deterministic": True, "method.epsilon": 0.01, "method.tau": 0.6}
    cases.trainer(settings, steps=400, checkpoint_every=3, device=device).fit(out)


def test_twenty_kills_change_no_bit(device, tmp_path):
    unbroken, torn = spawn(live, tmp_path / "unbroken", str(device), None), 0
    for fate in range(1, 21):
        assert exit_code(spawn(live, tmp_path / "killed", str(device), fate)) == -signal.SIGKILL
        torn += any((tmp_path / "killed" / "checkpoints").glob("*.partial"))
    assert torn, "some kills tore a checkpoint"
    assert exit_code(spawn(live, tmp_path / "killed", str(device), None)) == exit_code(unbroken) == 0
    assert_same_run(tmp_path / "unbroken", tmp_path / "killed")
    assert not (tmp_path / "killed" / "checkpoints").exists()


@pytest.fixture
def interrupt(monkeypatch):
    """Trains until SIGTERM arrives in the third step."""

    def run(trainer, out):
        with monkeypatch.context() as patch, pytest.raises(Interrupted, match="after step 3"):
            patch.setattr(
                ProgressDisplay, "advance", lambda _: trainer.step.number == 3 and signal.raise_signal(signal.SIGTERM)
            )
            trainer.fit(out)

    return run


@pytest.mark.parametrize(
    "settings",
    [
        *({"method.name": name} for name in methods.METHODS),
        {"augment.pipeline": "dali"},
        {"augment.storage": "disk"},
        {"train.backend": "reference"},
        {"train.backend": "reference", "optimizer.name": "adam"},
        {"optimizer.name": "adamw"},
        *({"model.name": "swift", "train.backend": backend} for backend in ("fast", "reference")),
    ],
    ids=lambda settings: "-".join(settings.values()),
)
def test_one_interruption_changes_no_bit(settings, device, interrupt, tmp_path):
    def trainer():
        model = settings.get("model.name", "tiny")
        return cases.trainer(settings | {"train.deterministic": True}, device=str(device), model=model)

    unbroken = trainer()
    unbroken.fit(tmp_path / "unbroken")
    interrupt(trainer(), tmp_path / "resumed")
    resumed = trainer()
    resumed.fit(tmp_path / "resumed")
    assert_same_run(tmp_path / "unbroken", tmp_path / "resumed")
    assert not cases.differing(unbroken.step.state(), resumed.step.state())


def test_dropout_resumes_exactly(interrupt, tmp_path):
    def trainer():
        torch.manual_seed(0)
        return cases.trainer(
            network=torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Dropout(), torch.nn.Linear(768, 3))
        )

    trainer().fit(tmp_path / "unbroken")
    interrupt(trainer(), tmp_path / "resumed")
    trainer().fit(tmp_path / "resumed")
    assert_same_run(tmp_path / "unbroken", tmp_path / "resumed")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT], ids=lambda number: number.name)
def test_a_signal_saves_and_prints_the_command_to_go_on(number, tmp_path):
    out = tmp_path / "my run; echo"
    source = cases.save_npz(tmp_path / "data.npz")
    process = cases.start("train", source, "--steps", 10**6, "--log-every", 1, "--out", out)
    while process.poll() is None and not (out / "metrics.jsonl").exists():
        time.sleep(0.05)
    while process.poll() is None and not (out / "metrics.jsonl").read_text():
        time.sleep(0.05)
    process.send_signal(number)
    printed = process.communicate(timeout=120)[1]
    assert process.returncode == 128 + number and "Traceback" not in printed
    assert shlex.split(printed.rpartition("To go on: ")[2]) == ["aatmatch", "train", "--resume", str(out)]
    last = json.loads((out / "metrics.jsonl").read_text().splitlines()[-1])["step"]
    assert [path.name for path in (out / "checkpoints").iterdir()] == [f"step-{last:010}.safetensors"]


@pytest.mark.parametrize("damage", ["truncated", "flipped"])
def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(damage, cli, kept_checkpoints, tmp_path):
    run = ["train", cases.save_npz(tmp_path / "data.npz"), "--steps", 6, "--checkpoint-every", 2, "--log-every", 1]
    assert cli(*run, "--out", tmp_path / "whole")[0] == 0
    out = Path(shutil.copytree(tmp_path / "whole", tmp_path / "damaged"))
    (out / "summary.json").unlink()
    newest = out / "checkpoints" / "step-0000000006.safetensors"
    content = newest.read_bytes()
    newest.write_bytes(content[:-9] + (b"" if damage == "truncated" else bytes([content[-9] ^ 1]) + content[-8:]))

    status, printed = cli("train", "--resume", out)
    assert status == 0 and f"{newest} is damaged" in printed and "Going on from step 4" in printed
    assert_same_run(tmp_path / "whole", out)

    (out / "summary.json").unlink()
    for path in (out / "checkpoints").iterdir():
        path.write_bytes(b"")
    with pytest.raises(InputError, match="Every checkpoint"):
        resume(out, quiet=True)


def test_a_run_of_the_first_format_opens_and_resumes(tmp_path):
    """The folder was stored by version 0.1.0 and is never regenerated. It has a checkpoint at step 56 of 60."""
    stored = Path(shutil.copytree(FIRST_FORMAT, tmp_path / "stored"))
    run = stored / "run"
    finished = load_model(run)
    assert finished.classes == ("0", "1", "2")
    assert resume(run, quiet=True).test_error == json.loads((run / "summary.json").read_text())["test_error"]

    for name in ("summary.json", "model.safetensors"):
        (run / name).unlink()
    assert resume(run, quiet=True).steps == 60
    # Another processor rounds differently, so the end is close and need not be equal.
    torch.testing.assert_close(
        load_model(run).classifier.state_dict(), finished.classifier.state_dict(), atol=5e-5, rtol=0
    )


def test_a_run_goes_on_with_other_hardware_and_moved_data(tmp_path, monkeypatch):
    images, labels = cases.stripes(side=96)
    np.savez(tmp_path / "data.npz", images=images[:36, :48], labels=labels[:36])
    config = Config(tmp_path / "data.npz", model="small", steps=2, device="cpu")
    for has_bfloat16 in (False, True):
        monkeypatch.setattr("aatmatch_fast.hardware.has_bfloat16", lambda _, has=has_bfloat16: has)
        assert train(config, tmp_path / "run", quiet=True).precision == "fp32"
    assert "largest_side = 32" in (tmp_path / "run" / "config.toml").read_text()

    moved = (tmp_path / "data.npz").rename(tmp_path / "moved.npz")
    assert train_baseline(tmp_path / "run", {"data.source": moved}, quiet=True).method == "supervised"
