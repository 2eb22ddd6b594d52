"""The fixtures of the benchmarks, and their table of ratios.

`--device` chooses the device, and `--results` the JSON file, which is written again after each benchmark:

    {"device": ..., "torch": ..., "threads": ...,
     "benchmarks": {NAME: {"rivals": {RIVAL: {"ms": ..., "spread": ...}, ...}, FACT: ..., ...}, ...}}

pytest-benchmark's own table, and what it saves and compares, are of one call of each benchmark's first rival, which
it times itself. Under a CUDA graph that is one replay of ten calls.
"""

import json
from dataclasses import asdict
from functools import partial
from pathlib import Path

import pytest
import torch

from aatmatch_fast import hardware
from aatmatch_fast.linux import heap
from bench.timing import Race

RESULTS = pytest.StashKey[dict]()


def pytest_addoption(parser):
    parser.addoption("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    parser.addoption("--results", type=Path, default=Path("build/bench.json"), help="where the figures go")
    parser.addoption("--large", action="store_true", help="give a CPU the sizes that a GPU gets, which takes hours")


def is_large(config):
    return config.getoption("--large") or hardware.find_device(config.getoption("--device")).type == "cuda"


def pytest_collection_modifyitems(config, items):
    if not is_large(config):
        config.hook.pytest_deselected(items=(left_out := [item for item in items if item.get_closest_marker("large")]))
        items[:] = [item for item in items if item not in left_out]


def pytest_generate_tests(metafunc):
    """A benchmark that takes `graph` runs with direct calls and, on a GPU, also as a replayed graph."""
    if "graph" in metafunc.fixturenames:
        on_gpu = hardware.find_device(metafunc.config.getoption("--device")).type == "cuda"
        metafunc.parametrize("graph", [False, True][: 1 + on_gpu], ids=lambda g: "graph" if g else "direct")


def pytest_itemcollected(item):
    if "race" in item.fixturenames:
        item.add_marker(pytest.mark.benchmark(group=item.path.stem))


@pytest.fixture(scope="session")
def device(request):
    device = hardware.find_device(request.config.getoption("--device"))
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return device


@pytest.fixture(scope="session")
def large(request):
    return is_large(request.config)


@pytest.fixture(scope="session", autouse=True)
def kept_memory():
    """Every rival gets the allocator's setting that a run has."""
    with heap.keeping_freed_memory():
        yield


@pytest.fixture
def compiled():
    """`torch.compile` for exactly the shapes that it is called with."""
    torch.compiler.reset()
    torch.manual_seed(0)
    return lambda function: torch.compile(function, dynamic=False, fullgraph=True)


@pytest.fixture
def record(request, device):
    """`record(fact=value, ...)` adds figures to this benchmark's results."""

    def record(**facts):
        results = request.config.stash.setdefault(RESULTS, {})
        results.setdefault(request.node.name.removeprefix("test_"), {}).update(facts)
        machine = {
            "device": hardware.device_name(device),
            "torch": torch.__version__,
            "threads": torch.get_num_threads(),
        }
        path = request.config.getoption("--results")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(machine | {"benchmarks": results}, indent=1) + "\n")

    return record


@pytest.fixture
def race(benchmark, record, device):
    """`race({"fast": f, "eager": g, ...})` checks the rivals, times them in turns and returns their `Timing`s.

    Each rival is called once, and `check(the first's result, its result)` must pass. Those named in `yardsticks`
    do other work, such as a plain copy, and are only timed. Other options go to `Race`.
    """

    def race(rivals, *, check=torch.testing.assert_close, yardsticks=(), rounds=11, **options):
        first, *others = (rival for name, rival in rivals.items() if name not in yardsticks)
        result = first()
        assert result is not None or not others, "rivals that return nothing cannot be compared"
        for rival in others:
            check(result, rival())
        contest = Race(rivals, device, **options)
        ours = next(iter(rivals))
        if (runs := contest.runs[ours]) == 1:  # A slow call is made once for both clocks.
            benchmark.pedantic(
                partial(contest.turn, ours), teardown=partial(contest.round, without=ours), rounds=rounds
            )
        else:
            benchmark.pedantic(partial(contest.time, ours, 1), teardown=contest.round, iterations=runs, rounds=rounds)
        while min(map(len, contest.seconds.values())) < 2:  # pytest-benchmark was turned off.
            contest.round()
        timings = contest.timings()
        benchmark.extra_info["rivals"] = {name: asdict(timing) for name, timing in timings.items()}
        record(**benchmark.extra_info)
        return timings

    return race


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter, config):
    if RESULTS not in config.stash:
        return
    terminalreporter.section("median ± interquartile range, and the ratio to the first rival")
    for name, facts in config.stash[RESULTS].items():
        terminalreporter.line(name, bold=True)
        rivals = facts.get("rivals", {})
        for rival, timing in rivals.items():
            ratio = timing["ms"] / next(iter(rivals.values()))["ms"]
            terminalreporter.line(f"  {rival:<16}{timing['ms']:12.4f} ms ±{timing['spread']:4.0%}{ratio:9.2f}×")
        for fact, value in facts.items():
            if fact != "rivals":
                terminalreporter.line(f"  {fact}: {value}")
    terminalreporter.line(f"Saved in {config.getoption('--results')}")
