"""The one command for a GPU: build, test, time, and print a table.

    python bench/gpu_check.py [PART ...] [--library libaatmatch.so] [--out bench/results/gpu.json]

Each part runs in a process of its own and is saved as it ends, so one failure hides nothing else. The results of
parts that are not run stay in the file, each marked with its commit.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parents[1]
KERNEL_TESTS = ["tests/ops", "tests/augment", "tests/network"]
ON_THE_GPU = ["-k", "(cuda or gpu or graph) and not shim and not dali"]
BENCHMARKS = {
    "step": ["bench/test_step.py::test_step[wrn-28-2-reference]", "bench/test_step.py::test_profile"],
    "tuned": ["bench/test_step.py::test_step[wrn-28-2-tuned]"],
    "tuned-float16": ["bench/test_step.py::test_step[wrn-28-2-float16]"],
    "conv-step": ["bench/test_step.py::test_fused_convolutions"],
    "ops": [f"bench/test_{op}.py" for op in ("masked_cross_entropy", "update_class_counts", "adversarial_step")],
    "views": ["bench/test_views.py"],
    "startup": ["bench/test_startup.py"],
    "wide-step": ["bench/test_step.py", "-k", "wrn-28-8"],
    "conv": ["bench/test_conv.py"],
    "layers": ["bench/test_norm_act.py", "bench/test_fused_update.py"],
    "methods": ["bench/test_methods.py", "bench/test_step.py::test_other_sizes"],
}
USUAL = ["build", "tests", "step", "conv-step", "ops", "views", "startup", "tuned"]
PARTS = ["build", "tests", "sanitizer", *BENCHMARKS, "accuracy"]


class Check:
    def __init__(self, options: argparse.Namespace, scratch: Path) -> None:
        self.options, self.scratch = options, scratch
        self.results = json.loads(options.out.read_text()) if options.out.exists() else {}

    def run(self, *command: object, **environment: str) -> bool:
        """Whether the command succeeded within the time limit."""
        words = [str(word) for word in command]
        try:
            done = subprocess.run(words, cwd=ROOT, env=os.environ | environment, timeout=self.options.timeout)
        except (subprocess.TimeoutExpired, FileNotFoundError) as error:
            print(error, file=sys.stderr)
            return False
        return done.returncode == 0

    def build(self) -> bool:
        """With a library built elsewhere, only the small module that describes the build is compiled."""
        library, gpu = self.options.library, self.options.device != "cpu"
        prebuilt = shutil.copy(library, self.scratch) if library else None
        cuda = {"AATMATCH_CUDA": str(int(gpu and not library)), "CUDAARCHS": os.environ.get("CUDAARCHS", "native")}
        built = self.run(sys.executable, "setup.py", "--quiet", "build_ext", "--inplace", **cuda)
        if prebuilt:
            shutil.copy(prebuilt, ROOT / "aatmatch_fast/ops/libaatmatch.so")
        return built

    def tests(self) -> bool:
        report = self.scratch / "tests.xml"
        chosen = ON_THE_GPU if self.options.device != "cpu" else ["tests/ops/test_adversarial_step.py"]
        passed = self.run(sys.executable, "-m", "pytest", "-q", "--tb=short", f"--junitxml={report}", *chosen)
        if report.exists():
            counts = ElementTree.parse(report).find("testsuite").attrib
            failed, skipped = int(counts["failures"]) + int(counts["errors"]), int(counts["skipped"])
            self.results["tests"] = {
                "passed": int(counts["tests"]) - failed - skipped,
                "failed": failed,
                "skipped": skipped,
            }
        return passed

    def sanitizer(self) -> bool:
        """Without torch's cache of memory, which hides overruns but which a capture needs.

        Child processes are left out, since tests start them in order to trip a device-side assertion.
        """
        chosen = "cuda and not (graph or captur or replay or compil or shim or dali)"
        tests = [sys.executable, "-m", "pytest", "-q", *KERNEL_TESTS, "-k", chosen]
        options = ["--error-exitcode=1", "--target-processes=application-only", "--kernel-name=kns=aatmatch"]
        self.results["sanitizer"] = {
            tool: self.run("compute-sanitizer", f"--tool={tool}", *options, *tests, PYTORCH_NO_CUDA_MEMORY_CACHING="1")
            for tool in ("memcheck", "racecheck")
        }
        return all(self.results["sanitizer"].values())

    def benchmark(self, part: str) -> bool:
        saved = self.scratch / f"{part}.json"
        options = [f"--device={self.options.device}", f"--results={saved}", "--benchmark-quiet"]
        passed = self.run(sys.executable, "-m", "pytest", "-q", "--tb=short", *BENCHMARKS[part], *options)
        if saved.exists():
            measured = json.loads(saved.read_text())
            self.results.setdefault("benchmarks", {}).update(measured.pop("benchmarks"))
            self.results |= measured
        for model in ("wrn-28-2", "wrn-28-8"):
            races = [facts for name, facts in self.results.get("benchmarks", {}).items() if f"step[{model}" in name]
            for rival in ("fast", "tuned", "reference"):
                if times := [race["rivals"][rival]["ms"] for race in races if rival in race.get("rivals", ())]:
                    # The rival gets its best precision, and the fast path its worst race.
                    best = max(times) if rival == "fast" else min(times)
                    self.results.setdefault("step_ms", {}).setdefault(model, {})[rival] = best
        return passed

    def accuracy(self) -> bool:
        """`cifar10-quick` from scratch, with each of `--methods`."""
        for method in self.options.methods.split(","):
            out, began = self.scratch / method, time.monotonic()
            flags = ["--recipe=cifar10-quick", f"--method={method}", f"--device={self.options.device}", f"--out={out}"]
            flags += [f"--minutes={self.options.minutes}", "--eval-every=2000"]
            if not self.run(sys.executable, "-m", "aatmatch_fast", "train", self.options.data, *flags):
                return False
            summary = json.loads((out / "summary.json").read_text())
            records = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
            result = {"method": method, "labels": summary["labeled"], "steps": summary["steps"]}
            result |= {"seconds": round(time.monotonic() - began), "test_error": summary["test_error"]}
            result["curve"] = {record["step"]: record["test_error"] for record in records if "test_error" in record}
            others = [entry for entry in self.results.get("accuracy", []) if entry["method"] != method]
            self.results["accuracy"] = [*others, result]
            self.save()
        return True

    def part(self, name: str) -> bool:
        began = time.monotonic()
        passed = self.benchmark(name) if name in BENCHMARKS else getattr(self, name)()
        self.results["commit"] = self.options.commit
        outcome = {"passed": passed, "seconds": round(time.monotonic() - began), "commit": self.options.commit}
        self.results.setdefault("parts", {})[name] = outcome
        self.save()
        return passed

    def save(self) -> None:
        self.options.out.parent.mkdir(parents=True, exist_ok=True)
        self.options.out.write_text(json.dumps(self.results, indent=1) + "\n")

    def print_table(self) -> None:
        for name, outcome in self.results["parts"].items():
            print(f"{name:<12}{'passed' if outcome['passed'] else 'FAILED':<8}{outcome['seconds']:>5} s")
        for model, ms in self.results.get("step_ms", {}).items():
            ratios = ", ".join(f"{ms[rival] / ms['fast']:.2f}× {rival}" for rival in ms if rival != "fast")
            print(f"{model:<12}{ms['fast']:.2f} ms a step, {ratios}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "parts", nargs="*", default=USUAL, help=f"from {', '.join(PARTS)}; by default {' '.join(USUAL)}"
    )
    parser.add_argument("--library", type=Path, help="a CUDA build of libaatmatch.so, to use in place of compiling one")
    parser.add_argument("--out", type=Path, help="by default bench/results/gpu.json, or build/cpu_check.json on a CPU")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu only rehearses this script")
    parser.add_argument("--timeout", type=float, default=540, help="seconds for each command")
    parser.add_argument("--commit", help="for a copy of the tree that has no git history")
    parser.add_argument("--data", default="cifar10", help="CIFAR-10, for `accuracy`")
    parser.add_argument("--methods", default="aatmatch", help="for `accuracy`")
    parser.add_argument("--minutes", type=float, default=7.5, help="for `accuracy`")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"unknown part: {', '.join(unknown)}")
    options.out = options.out or ROOT / (
        "bench/results/gpu.json" if options.device == "cuda" else "build/cpu_check.json"
    )
    options.commit = options.commit or subprocess.getoutput("git describe --always --dirty 2>/dev/null") or "unknown"

    import pydantic  # noqa: F401  Training needs these two, which GPU images seldom have.
    import tomli_w  # noqa: F401
    import torch

    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU. Rehearse with --device cpu.")
    with tempfile.TemporaryDirectory() as scratch:
        check = Check(options, Path(scratch))
        outcomes = [check.part(name) for name in options.parts]
    check.print_table()
    sys.exit(not all(outcomes))


if __name__ == "__main__":
    main()
