"""The time and memory of `aatmatch suggest` on cached features, as the whole command in a process of its own.

    python -m bench.suggest_speed 2000

The images are synthetic and 32 × 32, in ten classes with two labels each. A temporary cache is filled with random
projections of their pixels in the default network's name, so that nobody waits for the embedding.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import numpy as np
from huggingface_hub.constants import HF_HOME

from aatmatch_fast import suggest
from aatmatch_fast.features.embedding import Embedder
from bench.pictures import pictures

CLASSES, LABELS, COUNT = 10, 20, 20


def write_images(folder, count):
    for number, picture in enumerate(pictures(count, 32, CLASSES)):
        path = folder / (f"labeled/{number % CLASSES}" if number < LABELS else "unlabeled") / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        picture.save(path)


def fill_cache(folder):
    projection = np.random.default_rng(0).standard_normal((192, 4096), np.float32)

    def project(self, pixels):
        return list(pixels[:, ::4, ::4].reshape(-1, 192) @ projection[:, : sum(self.probe.readout.widths)])

    with patch.object(Embedder, "_compute", project), patch("aatmatch_fast.runs.suggestion.choose", return_value=[0]):
        suggest(folder, device="cpu")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("images", type=int)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(HF_HOME=HF_HOME, XDG_CACHE_HOME=scratch)
        write_images(folder := Path(scratch, "photos"), options.images)
        fill_cache(folder)
        command = ["suggest", folder, "--count", str(COUNT), "--out", folder / "labels.csv", "--device", "cpu"]
        began = time.perf_counter()
        _, status, used = os.wait4(subprocess.Popen([sys.executable, "-m", "aatmatch_fast", *command]).pid, 0)
        seconds = time.perf_counter() - began
    if status:
        sys.exit("The command failed.")
    print(f"{seconds:.1f} s, {used.ru_utime + used.ru_stime:.1f} s of CPU, at most {used.ru_maxrss / 2**20:.2f} GiB")


if __name__ == "__main__":
    main()
