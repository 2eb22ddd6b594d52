"""Two Gloo ranks."""

import json
import os
import subprocess
import sys
import time

import psutil
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch import nn

from aatmatch_fast import InputError, StopTraining, Trainer, methods
from tests.reliability.processes import exit_code, spawn
from tests.training import cases

BUSY = {"method.tau": 0.4, "method.epsilon": 4 / 255, "method.attack_steps": 3, "method.least_share": 0.2}


def as_rank(rank, folder, work, *arguments):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    results = work(folder, *arguments)
    save_file({name: tensor.contiguous().clone() for name, tensor in results.items()}, folder / f"{rank}.safetensors")
    dist.destroy_process_group()


def on_two_ranks(folder, work, *arguments):
    processes = [spawn(as_rank, rank, folder, work, *arguments) for rank in range(2)]
    assert [exit_code(process) for process in processes] == [0, 0]
    return [load_file(folder / f"{rank}.safetensors") for rank in range(2)]


def without_batch_norm(folder, precision, steps, backend):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Conv2d(3, 8, 3, 2), nn.LeakyReLU(0.1), nn.Flatten(), nn.Linear(392, 3))
    trainer = cases.trainer(BUSY, network=network, precision=precision, steps=steps, backend=backend, log_every=steps)
    start = cases.snapshot(trainer.step)
    trainer.fit(folder / "run")
    return {name: tensor - start[name] for name, tensor in trainer.step.state().items()}


@pytest.mark.parametrize(
    ("precision", "steps", "backend"), [("fp32", 1, "fast"), ("fp64", 10, "fast"), ("fp64", 10, "reference")]
)
def test_two_ranks_match_one_process(precision, steps, backend, tmp_path):
    expected = without_batch_norm(tmp_path / "alone", precision, steps, backend)
    actual, _ = on_two_ranks(tmp_path, without_batch_norm, precision, steps, backend)
    assert expected["method.curriculum.counts"].sum() > 0
    for name, change in expected.items():
        bound = 1e-7 if precision == "fp64" else 2e-2 * change.double().norm()
        assert (actual[name] - change).double().norm() <= bound, name
    alone, shared = (json.loads((path / "run/metrics.jsonl").read_text()) for path in (tmp_path / "alone", tmp_path))
    assert shared == pytest.approx(alone, abs=1e-7 if precision == "fp64" else 1e-4)


def with_batch_norm(folder):
    states = {}
    for method in methods.METHODS:
        trainer = cases.trainer(BUSY, steps=50) if method == "aatmatch" else cases.trainer(method=method, steps=4)
        assert trainer.fit(folder / method).ranks == 2
        states |= {f"{method}.{name}": tensor for name, tensor in trainer.step.state().items()}
    (trainer := cases.trainer(model="swift")).fit()
    states |= {f"swift.{name}": tensor for name, tensor in trainer.step.state().items()}
    with pytest.raises(InputError, match="cannot be split over 2 ranks"):
        cases.trainer(batch_size=3).fit()
    with pytest.raises(InputError, match="holds a different run"):
        cases.trainer(steps=7).fit(folder / "aatmatch")
    return states


def stopped_by_a_callback(folder):
    calls = []

    def stop(step, metrics):
        calls.append(step)
        raise StopTraining

    summary = Trainer(cases.config(), cases.dataset(), callbacks=[stop], quiet=True).fit(folder / "run")
    return {"steps": torch.tensor(summary.steps), "calls": torch.tensor(len(calls))}


def test_the_first_ranks_callback_stops_them_all(tmp_path):
    assert on_two_ranks(tmp_path, stopped_by_a_callback) == [{"steps": 2, "calls": 1}, {"steps": 2, "calls": 0}]


def test_ranks_hold_equal_state_with_batch_norm(tmp_path):
    first, second = on_two_ranks(tmp_path, with_batch_norm)
    assert first["aatmatch.step"] == 50 and first["aatmatch.method.curriculum.counts"].sum() > 0
    assert not cases.differing(first, second)


def test_when_a_rank_dies_the_other_exits_and_the_run_resumes_on_one(cli, tmp_path):
    out, source = tmp_path / "run", cases.save_npz(tmp_path / "data.npz")
    run = ["train", source, "--steps", 400, "--batch-size", 4, "--checkpoint-every", 5, "--device", "cpu", "--out", out]
    torchrun = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
    ]
    launcher = subprocess.Popen(
        [sys.executable, *torchrun, "--local-addr=127.0.0.1", *cases.command(*run)[1:]],
        cwd=cases.ROOT,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        stderr=subprocess.DEVNULL,
    )
    while launcher.poll() is None and not any(out.glob("checkpoints/*.safetensors")):
        time.sleep(0.01)
    ranks = {child.environ()["RANK"]: child for child in psutil.Process(launcher.pid).children()}
    ranks["1"].kill()
    assert launcher.wait(120) != 0 and not ranks["0"].is_running()

    status, printed = cli("train", "--resume", out)
    assert status == 0 and "Going on from step" in printed
    steps = [json.loads(line)["step"] for line in (out / "metrics.jsonl").read_text().splitlines()]
    assert steps == list(range(20, 401, 20))
