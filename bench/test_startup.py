"""From the command to the first step."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

AATMATCH = [sys.executable, "-m", "aatmatch_fast"]


def test_help(race):
    def run(*command):
        return lambda: subprocess.run(command, check=True, capture_output=True).returncode

    race(
        {"aatmatch --help": run(*AATMATCH, "--help"), "import torch": run(sys.executable, "-c", "import torch")},
        rounds=3,
    )


@pytest.mark.parametrize("source", ["digits", "cifar10"])
def test_first_step(source, record, device, tmp_path):
    arguments = [source]
    if source == "cifar10":
        if "AATMATCH_TEST_DATA" not in os.environ:
            pytest.skip("AATMATCH_TEST_DATA does not name a folder of real images")
        arguments = [Path(os.environ["AATMATCH_TEST_DATA"]) / source, "--recipe", "cifar10-250"]
        arguments += ["--batch-size", "4"] * (device.type == "cpu")
    log, began = tmp_path / "metrics.jsonl", time.perf_counter()
    options = ["--device", str(device), "--log-every", "1", "--out", tmp_path]
    with subprocess.Popen([*AATMATCH, "train", *arguments, *options]) as process:
        while not (log.exists() and log.stat().st_size):
            assert process.poll() is None
            time.sleep(0.01)
        record(seconds=round(time.perf_counter() - began, 2))
        process.kill()
