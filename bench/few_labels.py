"""The default run on your own images against the stock probe, on the same labels. It prints Markdown tables.

    python -m bench.few_labels DATA [accuracy] [time] [tuning] [--sets NAME ...] [--image-size SIDE]

DATA holds `NAME/NAME.tar.xz` for each set, and CIFAR-10 as Parquet files. The unpacked sets and the probe's tokens
are kept in `--work`, and our features in the usual cache, so a second call is quick. `time` needs a quiet machine.
"""

import argparse
import json
import os
import subprocess
import sys
import tarfile
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import geometric_mean

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure
from pyarrow import parquet
from torch.utils.data import Subset
from torchvision.datasets import ImageFolder

from aatmatch_fast.hardware import find_device
from aatmatch_fast.runs.config import Config
from aatmatch_fast.runs.sources import Reader
from aatmatch_fast.runs.trainer import Trainer
from bench import stock_probe

FEW = {"eurosat": 20, "clothing": 40, "cifar100": 400, "cifar10": 40, "tiles": 96}
TITLES = {
    "eurosat": "EuroSAT",
    "clothing": "clothing",
    "cifar100": "CIFAR-100",
    "cifar10": "CIFAR-10",
    "tiles": "tiles",
}
MORE = [("clothing", 200), ("clothing", None), ("tiles", 120), ("tiles", None)]
CIFAR10_IMAGES = {"train": 2000, "test": 1000}


def unpacked(name, options):
    folder = options.work / name
    if not folder.exists():
        options.work.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=options.work) as scratch:
            if name == "cifar10":
                write_cifar10(options.data / name, Path(scratch, name))
            else:
                with tarfile.open(options.data / name / f"{name}.tar.xz") as archive:
                    archive.extractall(scratch, filter="data")
            Path(scratch, name).rename(folder)
    return folder


def write_cifar10(source, folder):
    for split, count in CIFAR10_IMAGES.items():
        for index, row in enumerate(parquet.read_table(next(source.glob(f"{split}-*"))).slice(0, count).to_pylist()):
            path = folder / split / str(row["label"]) / f"{index:04}.jpg"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(row["img"]["bytes"])


def probe_error(folder, names, options):
    """The stock probe's error when these images are labeled. Only they and the test images are embedded, once."""
    train, test = (ImageFolder(folder / split, stock_probe.PREPARE) for split in ("train", "test"))
    samples = train.samples + test.samples
    rows = {Path(path).relative_to(folder).as_posix(): row for row, (path, _) in enumerate(samples)}
    labeled, unseen = [rows[name] for name in names], list(range(len(train), len(samples)))
    file = folder.with_suffix(".npy")
    tokens = np.load(file) if file.exists() else np.full((len(samples), 384), np.nan, np.float32)
    if missing := [row for row in labeled + unseen if np.isnan(tokens[row, 0])]:
        tokens[missing] = stock_probe.class_tokens(Subset(train + test, missing), find_device(options.device))
        np.save(file, tokens)
    return stock_probe.balanced_error(tokens[labeled], np.array(train.targets)[labeled], tokens[unseen], test.targets)


def accuracy(options):
    table("set", "labels", "stock probe", "labels alone", "ours", "ratio", "trust")
    if errors := {name: compare(name, labels, options) for name, labels in FEW.items() if name in options.sets}:
        mean = geometric_mean(ours / probe for probe, ours in errors.values())
        row(f"geometric mean of these {len(errors)}", "", "", "", "", f"{mean:.2f}", "")
    if options.chart:
        draw(errors, options.chart)
    for name, labels in MORE:
        if name in options.sets:
            compare(name, labels, options)


def compare(name, labels, options):
    """Stages 1 and 2 as `aatmatch train` runs them, with one decoding for all the draws."""
    folder, reader, figures = unpacked(name, options), Reader(), []
    for seed in range(options.draws if labels else 1):
        config = Config(folder, labels=labels, seed=seed, steps=0, device=options.device, image_size=options.image_size)
        trainer = Trainer(config, reader, quiet=True)
        summary = trainer.fit()
        names = [trainer.setup.pool.images.name(index) for index in trainer.setup.labeled.tolist()]
        alone = summary.labels_only or summary
        probe = probe_error(folder, names, options)
        figures.append((probe, alone.balanced_error, summary.balanced_error, summary.trust or 0))
    probe, alone, ours, trust = np.mean(figures, 0)
    row(name, labels or "all", f"{probe:.1f}", f"{alone:.1f}", f"{ours:.1f}", f"{ours / probe:.2f}", f"{trust:.2f}")
    return probe, ours


def draw(errors, path):
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "aatmatch"}):
        figure = Figure((7.5, 3), layout="constrained")
        axes, places = figure.subplots(), np.arange(len(errors))
        rivals = {"DINOv2 with logistic regression": "#9aa0a6", "aatmatch train": "#1a73e8"}
        for shift, (label, colour), values in zip(
            (-0.2, 0.2), rivals.items(), np.transpose([*errors.values()]), strict=True
        ):
            axes.bar_label(axes.bar(places + shift, values, 0.4, label=label, color=colour), fmt="%.1f")
        axes.set_xticks(places, [f"{TITLES[name]}\n{FEW[name]} labels" for name in errors])
        axes.set_ylabel("balanced test error, %")
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False, loc="upper left")
        figure.savefig(path, metadata={"Date": None})


def timing(options):
    folder = unpacked("clothing", options)
    with tempfile.TemporaryDirectory() as scratch:
        # The features' cache starts empty. The weights stay where they were downloaded.
        weights = os.environ.get("HF_HOME", Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "huggingface"))
        empty = {"XDG_CACHE_HOME": scratch, "HF_HOME": str(Path(weights).expanduser())}
        runs = [Path(scratch, str(seed)) for seed in range(2)]
        first, second = (run(train("clothing", int(out.name), out, options), empty) for out in runs)
        rival = [stock_probe.__file__, folder, "--split", runs[0] / "split.json"]
        probe = run([*rival, "--device", find_device(options.device)])
    table("clothing, from the command to the result", "seconds", "ratio")
    for what, seconds in [("stock probe", probe), ("ours, with an empty cache", first), ("with other labels", second)]:
        row(what, f"{seconds:.0f}", f"{seconds / probe:.2f}")


def tuning(options):
    def one(name, method, seed):
        out = options.work / "runs" / f"{name}-{method}-{options.minutes:g}-{seed}"
        threads = {"OMP_NUM_THREADS": str(max(os.cpu_count() // options.jobs, 1))}
        run([*train(name, seed, out, options), "--method", method, "--minutes", options.minutes], threads)
        summary = json.loads((out / "summary.json").read_text())
        return summary["steps"], (summary["untuned"] or summary)["balanced_error"], summary["balanced_error"]

    cases = [(name, method) for method in options.methods for name in ("clothing", "tiles") if name in options.sets]
    table("set", "method", "steps", "before tuning", f"after {options.minutes:g} minutes", "ratio", "each draw")
    with ThreadPoolExecutor(options.jobs) as jobs:
        begun = {case: [jobs.submit(one, *case, seed) for seed in range(min(options.draws, 3))] for case in cases}
        for case, draws in begun.items():
            figures = [draw.result() for draw in draws]
            steps, before, after = np.mean(figures, 0)
            each = ", ".join(f"{was:.1f} to {now:.1f}" for _, was, now in figures)
            row(*case, f"{steps:.0f}", f"{before:.1f}", f"{after:.1f}", f"{after / before:.2f}", each)


def train(name, seed, out, options):
    flags = ["--labels", FEW[name], "--seed", seed, "--out", out, "--device", options.device]
    size = ["--image-size", options.image_size] if options.image_size else []
    return ["-m", "aatmatch_fast", "train", unpacked(name, options), *flags, *size]


def run(arguments, environment=None):
    """Python's wall-clock seconds."""
    command, began = [sys.executable, *map(str, arguments)], time.perf_counter()
    subprocess.run(command, check=True, stdout=sys.stderr, env=os.environ | (environment or {}))
    return time.perf_counter() - began


def table(*heads):
    print()
    row(*heads)
    print("|---" * len(heads) + "|")


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def main():
    parts = {"accuracy": accuracy, "time": timing, "tuning": tuning}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", nargs="*", choices=list(parts), default="accuracy")
    parser.add_argument("--sets", nargs="+", choices=list(FEW), default=list(FEW))
    parser.add_argument("--draws", type=int, default=5)
    parser.add_argument("--methods", nargs="+", default=["aatmatch", "fixmatch", "supervised"])
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--jobs", type=int, default=1, help="how many tunings run side by side, sharing the cores")
    parser.add_argument("--image-size", type=int)
    parser.add_argument("--chart", type=Path, help="an SVG file for a picture of the errors")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--work", type=Path, default=Path("build/few-labels"))
    options = parser.parse_args()
    for part in np.atleast_1d(options.parts):
        parts[part](options)


if __name__ == "__main__":
    main()
