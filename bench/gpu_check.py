"""The one command for a GPU: build, test, time, and print a table.

    python bench/gpu_check.py [PART ...] [--library libaatmatch.so] [--out bench/results/gpu.json]

Each part runs in a process of its own and is saved as it goes, so a failure or a time limit hides nothing else. The
results of parts that are not run stay in the file, each marked with its commit, and several checks may share it.
"""

import argparse
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
import tomllib
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from filelock import FileLock
from packaging.requirements import Requirement

ROOT = Path(__file__).resolve().parents[1]
KERNEL_TESTS = ["tests/ops", "tests/augment", "tests/network"]
BENCHMARKS = {
    "step": ["bench/test_step.py::test_step[wrn-28-2-reference]", "bench/test_step.py::test_fused_convolutions"],
    "profile": ["bench/test_step.py::test_profile"],
    "tuned": ["bench/test_step.py::test_step[wrn-28-2-tuned]"],
    "tuned-float16": ["bench/test_step.py::test_step[wrn-28-2-float16]"],
    "ops": [f"bench/test_{op}.py" for op in ("masked_cross_entropy", "update_class_counts", "adversarial_step")],
    "views": ["bench/test_views.py"],
    "startup": ["bench/test_startup.py"],
    "wide-step": ["bench/test_step.py", "-k", "wrn-28-8"],
    "conv": ["bench/test_conv.py"],
    "layers": [
        "bench/test_norm_act.py",
        "bench/test_max_pool.py",
        "bench/test_fused_update.py",
        "bench/test_launches.py",
    ],
    "interfaces": ["bench/test_interfaces.py"],
    "methods": ["bench/test_methods.py", "bench/test_step.py::test_other_sizes"],
}
USUAL = ["build", "tests", "step", "profile", "ops", "views", "startup", "tuned"]
PARTS = ["build", "tests", "sanitizer", *BENCHMARKS, "accuracy"]
TOOLS = ["setuptools", "pybind11", "pytest", "pytest-benchmark"]
TEST_IMPORTS = ["hypothesis", "onnxruntime", "pandas", "psutil", "pytest-xdist"]
# A part fails if it leaves a test out, unless the machine lacks something optional.
EXCUSES = "could not import|AATMATCH_TEST_DATA|Hopper GPU"
SAVE_SECONDS = 2


class Check:
    def __init__(self, options: argparse.Namespace, scratch: Path) -> None:
        self.options, self.scratch = options, scratch
        self.rehearsal = options.device == "cpu"
        self.results: dict = {}
        self.test_log = scratch / "outcomes.jsonl"
        self.outcome: dict = {}

    def run(self, *command: object, collect: Callable[[], None] = lambda: None, **environment: str) -> bool:
        """Whether the command succeeded within the time limit. What `collect` reads meanwhile is saved."""
        deadline = time.monotonic() + self.options.timeout
        path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        environment = os.environ | {"PYTHONPATH": path} | environment
        try:
            words = list(map(str, command))
            process = subprocess.Popen(words, cwd=ROOT, env=environment, stdin=subprocess.DEVNULL, process_group=0)
        except FileNotFoundError as error:
            print(error, file=sys.stderr)
            return False
        try:
            while (left := deadline - time.monotonic()) > 0:
                with suppress(subprocess.TimeoutExpired):
                    return process.wait(min(left, SAVE_SECONDS)) == 0
                collect()
                self.save()
            self.outcome["timed_out"] = True
            return False
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # Its children too, which would disturb the next part.
            process.wait()
            collect()
            self.save()

    def pytest(self, *arguments: str, under: tuple[str, ...] = (), also=lambda: None, **environment: str) -> bool:
        """Whether every chosen test ran and passed. Their counts go into the part's outcome."""
        self.test_log.write_text("")

        def collect() -> None:
            latest = {test: (outcome, reason) for test, outcome, reason in whole_lines(self.test_log)}
            self.outcome["tests"] = {
                "passed": sum(outcome == "passed" for outcome, _ in latest.values()),
                "failed": [test for test, (outcome, _) in latest.items() if outcome == "failed"],
                "left_out": Counter(reason for outcome, reason in latest.values() if outcome == "left out"),
            }
            also()

        command = [*under, sys.executable, "-m", "pytest", "-q", "--tb=short", "--continue-on-collection-errors"]
        command += ["-p", "bench.check_plugin", f"--outcomes={self.test_log}", *["--rehearse"] * self.rehearsal]
        passed = self.run(*command, *arguments, collect=collect, **environment)
        return passed and (self.rehearsal or all(re.search(EXCUSES, why) for why in self.outcome["tests"]["left_out"]))

    def build(self) -> bool:
        chosen = {"AATMATCH_CUDA": str(int(not self.rehearsal)), "CUDAARCHS": os.environ.get("CUDAARCHS", "native")}
        if self.options.library:
            chosen = {"AATMATCH_LIBRARY": str(self.options.library.resolve())}
        return self.run(sys.executable, "setup.py", "--quiet", "build_ext", "--inplace", **chosen)

    def tests(self) -> bool:
        workers = self.options.workers

        def count() -> None:
            tests = self.outcome["tests"]
            counts = tests["passed"], len(tests["failed"]), tests["left_out"].total()
            self.results["tests"] = dict(zip(("passed", "failed", "skipped"), counts, strict=True))

        return self.pytest("-m", "gpu", *[f"--numprocesses={workers}"] * (workers > 1), also=count)

    def sanitizer(self) -> bool:
        """Without torch's cache of memory, which hides overruns but which a capture needs.

        Child processes are left out, since tests start them in order to trip a device-side assertion.
        """
        chosen = ["-m", "gpu", "-k", "not (graph or captur or replay or compil or dali)"]
        options = ["--error-exitcode=1", "--target-processes=application-only", "--kernel-name=kns=aatmatch"]
        if self.rehearsal:
            return self.pytest(*chosen, "tests/ops/test_adversarial_step.py")
        verdicts = self.results["sanitizer"] = {}
        for tool in ("memcheck", "racecheck"):
            under = ("compute-sanitizer", f"--tool={tool}", *options)
            verdicts[tool] = self.pytest(*chosen, *KERNEL_TESTS, under=under, PYTORCH_NO_CUDA_MEMORY_CACHING="1")
        return all(verdicts.values())

    def benchmark(self, part: str) -> bool:
        saved = self.scratch / f"{part}.json"

        def collect() -> None:
            with suppress(FileNotFoundError, json.JSONDecodeError):  # It may be half written.
                measured = json.loads(saved.read_text())
                self.results.setdefault("benchmarks", {}).update(measured.pop("benchmarks"))
                self.results |= measured

        options = [f"--device={self.options.device}", f"--results={saved}", "--benchmark-quiet"]
        if self.rehearsal:
            return self.pytest(*BENCHMARKS[part], *options, "--benchmark-disable", also=collect)
        return self.pytest(*BENCHMARKS[part], *options, also=collect)

    def accuracy(self) -> bool:
        outcomes = [self.train(method) for method in self.options.methods.split(",")]
        return all(outcomes)

    def train(self, method: str) -> bool:
        """`cifar10-quick` from scratch. A run that is cut short has its curve, and no `test_error`."""
        out, began = self.scratch / method, time.monotonic()

        def collect() -> None:
            if not (records := whole_lines(out / "metrics.jsonl")):
                return
            result = {"method": method, "minutes": self.options.minutes, "steps": records[-1]["step"]}
            result["seconds"] = round(time.monotonic() - began)
            result["curve"] = {record["step"]: record["test_error"] for record in records if "test_error" in record}
            if (out / "summary.json").exists():
                summary = json.loads((out / "summary.json").read_text())
                result |= {"labels": summary["labeled"], "test_error": summary["test_error"]}
            self.results["accuracy"] = [result]

        flags = ["--recipe=cifar10-quick", f"--method={method}", f"--device={self.options.device}", f"--out={out}"]
        if self.rehearsal:
            flags += ["--model=tiny", "--batch-size=2", "--steps=4", "--eval-every=2"]
        else:
            flags += [f"--minutes={self.options.minutes}", "--eval-every=2000"]
        return self.run(sys.executable, "-m", "aatmatch_fast", "train", self.options.data, *flags, collect=collect)

    def part(self, name: str) -> bool:
        began, self.results["commit"] = time.monotonic(), self.options.commit
        self.outcome = self.results.setdefault("parts", {})[name] = {"passed": False, "commit": self.options.commit}
        passed = self.benchmark(name) if name in BENCHMARKS else getattr(self, name)()
        self.outcome |= {"passed": passed, "seconds": round(time.monotonic() - began)}
        self.save()
        return passed

    def save(self) -> dict:
        """Add this check's results to those in the file, and give them all."""
        out = self.options.out
        out.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(Path(tempfile.gettempdir(), "aatmatch-gpu-check.lock")):
            stored = json.loads(out.read_text()) if out.exists() else {}
            whole = stored | self.results
            for key in ("parts", "benchmarks"):
                whole[key] = stored.get(key, {}) | self.results.get(key, {})
            runs = stored.get("accuracy", []) + self.results.get("accuracy", [])
            whole["accuracy"] = list({(run["method"], run["minutes"]): run for run in runs}.values())
            whole["step_ms"] = step_times(whole["benchmarks"])
            out.with_suffix(".draft").write_text(json.dumps(whole, indent=1) + "\n")
            out.with_suffix(".draft").replace(out)
        return whole

    def print_table(self) -> None:
        results = self.save()
        for name, outcome in results["parts"].items():
            verdict = "passed" if outcome["passed"] else "TIMED OUT" if "timed_out" in outcome else "FAILED"
            print(f"{name:<15}{verdict:<10}{outcome.get('seconds', '?'):>5} s")
            if tests := outcome.get("tests"):
                print(f"    {tests['passed']} passed, {len(tests['failed'])} failed")
                for reason, count in tests["left_out"].items():
                    print(f"    {count} left out: {reason}")
        for model, ms in results["step_ms"].items():
            ratios = ", ".join(f"{ms[rival] / ms['fast']:.2f}× {rival}" for rival in ms if rival != "fast")
            print(f"{model:<15}{ms['fast']:.2f} ms a step, {ratios}")


def whole_lines(file: Path) -> list:
    """The JSON lines that another process has finished writing."""
    return [json.loads(line) for line in file.read_text().split("\n")[:-1]] if file.exists() else []


def step_times(benchmarks: dict) -> dict[str, dict[str, float]]:
    """A rival gets its best precision, and the fast path its worst race."""
    found: dict[str, dict[str, float]] = {}
    for model in ("wrn-28-2", "wrn-28-8"):
        races = [facts.get("rivals", {}) for name, facts in benchmarks.items() if f"step[{model}" in name]
        for rival in ("fast", "tuned", "reference"):
            if times := [race[rival]["ms"] for race in races if rival in race]:
                found.setdefault(model, {})[rival] = max(times) if rival == "fast" else min(times)
    return found


def missing_packages(parts: list[str]) -> list[str]:
    """Those that are absent. A node's own versions are tried as they are."""
    wanted = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"] + TOOLS
    wanted += TEST_IMPORTS * bool({"tests", "sanitizer"} & set(parts))
    return [need.name for need in map(Requirement, wanted) if not any(metadata.distributions(name=need.name))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "parts", nargs="*", default=USUAL, help=f"from {', '.join(PARTS)}; by default {' '.join(USUAL)}"
    )
    parser.add_argument("--library", type=Path, help="a CUDA build of libaatmatch.so, to use in place of compiling one")
    parser.add_argument("--out", type=Path, help="by default bench/results/gpu.json, or build/cpu_check.json on a CPU")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu only rehearses, at small sizes")
    parser.add_argument("--timeout", type=float, default=540, help="seconds for each command")
    parser.add_argument("--workers", type=int, default=min(os.cpu_count() // 2, 8), help="processes for `tests`")
    parser.add_argument("--commit", help="for a copy of the tree that has no git history")
    parser.add_argument("--data", default="cifar10", help="CIFAR-10, for `accuracy`")
    parser.add_argument("--methods", default="aatmatch", help="for `accuracy`")
    parser.add_argument("--minutes", type=float, default=7.5, help="for `accuracy`")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"unknown part: {', '.join(unknown)}")
    if missing := missing_packages(options.parts):
        parser.error(f"install {', '.join(missing)}, or add them to WHEELS for `make gpu-kit`")
    options.out = options.out or ROOT / (
        "bench/results/gpu.json" if options.device == "cuda" else "build/cpu_check.json"
    )
    options.commit = options.commit or subprocess.getoutput("git describe --always --dirty 2>/dev/null") or "unknown"
    options.data = Path(options.data).resolve() if Path(options.data).exists() else options.data
    if "build" not in options.parts and not any(ROOT.glob("aatmatch_fast/_C.*.so")):
        options.parts.insert(0, "build")

    import torch

    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU. Rehearse with --device cpu.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory() as scratch:
        check = Check(options, Path(scratch))
        try:
            outcomes = [check.part(name) for name in options.parts]
        finally:
            check.print_table()
    sys.exit(not all(outcomes))


if __name__ == "__main__":
    main()
