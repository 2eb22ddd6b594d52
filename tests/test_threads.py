"""Training shares its cores well."""

import os
import threading
import time
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest
import torch

from aatmatch_fast.linux import cgroups, threads
from tests.ops.checks import threads as torch_threads
from tests.reliability.processes import exit_code, spawn
from tests.training import cases

CPUS = len(os.sched_getaffinity(0))


@pytest.fixture(autouse=True)
def no_chosen_policy(monkeypatch):
    chosen = ("OMP_NUM_THREADS", "OMP_WAIT_POLICY", "GOMP_SPINCOUNT")
    monkeypatch.setattr(os, "environ", {name: value for name, value in os.environ.items() if name not in chosen})


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")


@pytest.mark.parametrize(
    ("membership", "limits", "cores"),
    [
        ("0::/", {"cpu.max": "max 100000"}, float("inf")),
        ("0::/job/step", {"job/step/cpu.max": "400000 100000", "job/cpu.max": "75000 50000"}, 1.5),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, float("inf")),
        ("3:cpu,cpuacct:/a", {"cpu,cpuacct/cpu.cfs_quota_us": "500", "cpu,cpuacct/cpu.cfs_period_us": "1000"}, 0.5),
    ],
)
def test_a_cpu_quota_is_read(membership, limits, cores, tmp_path):
    write(tmp_path, {"proc/self/cgroup": membership} | {f"sys/fs/cgroup/{name}": text for name, text in limits.items()})
    assert cgroups.cpu_limit(tmp_path) == cores


@pytest.mark.parametrize(
    ("quota", "chosen", "expected"), [(1.5, None, "2"), (0.2, None, "1"), (8, None, None), (2, "6", "6")]
)
def test_the_command_takes_no_more_threads_than_its_quota(quota, chosen, expected, cli, monkeypatch):
    monkeypatch.setattr(cgroups, "cpu_limit", lambda *root: quota)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)))
    os.environ.update({"OMP_NUM_THREADS": chosen} if chosen else {})
    before = set(threading.enumerate())
    assert cli("--help")[0] == 0
    assert os.environ.get("OMP_NUM_THREADS") == expected
    assert set(threading.enumerate()) <= before


@pytest.mark.parametrize(
    ("busy", "own", "quota", "left"),
    [
        ([10, 10, 10], 20, "max", 2),  # The third core is not ours.
        ([10, 10, 0], 10, "max", 1),
        ([2, 3, 0], 0, "max", 1.5),
        ([6, 6, 0], 12, "120000", 1.2),
        ([0, 0, 0], 20, "max", 2),  # A sandbox that counts nothing.
    ],
)
def test_the_cores_that_are_left(busy, own, quota, left, tmp_path, monkeypatch):
    def after(seconds, own, busy):
        ticks = [os.sysconf("SC_CLK_TCK") * spent for spent in busy]
        lines = [f"cpu{cpu} {count // 2} {count // 4} {count // 4} 777{seconds} 0" for cpu, count in enumerate(ticks)]
        write(tmp_path, {"proc/stat": "\n".join(["cpu 9 9 9 9 9", *lines, "ctxt 5"])})
        monkeypatch.setattr(threads, "time", SimpleNamespace(monotonic=lambda: seconds, process_time=lambda: own))

    write(tmp_path, {"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": f"{quota} 100000"})
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0, 1})
    after(0, 0, [0, 0, 0])
    cores = threads.Cores(tmp_path)
    after(10, own, busy)
    assert cores.left() == pytest.approx(left)


@pytest.mark.parametrize(
    ("count", "policy", "expected"),
    [(2, {}, [False, False, True, True, False, True]), (1, {}, [False] * 6), (2, {"GOMP_SPINCOUNT": "9"}, [False] * 6)],
)
def test_spins_are_brief_while_cores_are_short(count, policy, expected, monkeypatch):
    state, seen, lefts = SimpleNamespace(brief=False), [], [2, 1, 0.5, 1.95, 1.5, 1]

    @contextmanager
    def brief_spins(cpus):
        state.brief = True
        yield
        state.brief = False

    def left():
        seen.append(state.brief)
        return lefts.pop(0)

    os.environ.update(policy)
    monkeypatch.setattr(threads, "brief_spins", brief_spins)
    with torch_threads(count):
        threads._watch(SimpleNamespace(left=left), 2, SimpleNamespace(wait=lambda seconds: not lefts))
    assert seen == expected and not state.brief


def spin_on_one_core():
    """The scheduler's worst choice, and in CPU time, which no other program changes."""

    def cost():
        began = time.process_time()
        for _ in range(20):
            values.add_(1)
        return time.process_time() - began

    torch.set_num_threads(2)
    values, core = torch.zeros(2**17), min(os.sched_getaffinity(0))
    for thread in os.listdir("/proc/self/task"):  # noqa: PTH208
        os.sched_setaffinity(int(thread), {core})
    stock = cost()
    with threads.brief_spins(CPUS):
        brief = cost()
    cost()
    assert brief < min(stock, cost()) / 5


@pytest.mark.skipif(CPUS < 2, reason="libgomp does not spin on one CPU")
def test_brief_spins_let_two_threads_share_a_core():
    assert exit_code(spawn(spin_on_one_core)) == 0


def test_brief_spins_change_no_bit():
    steps = [cases.trainer().step for _ in range(2)]
    with torch_threads(2):
        steps[0].advance()
        with threads.brief_spins(CPUS):
            steps[1].advance()
            assert torch.get_num_threads() == 2
    assert not cases.differing(*(step.state() for step in steps))


@pytest.mark.parametrize(
    ("left", "policy", "by_command", "told"),
    [(1, {}, False, 1), (1.9, {}, False, 0), (1, {"OMP_WAIT_POLICY": "PASSIVE"}, False, 0), (1, {}, True, 0)],
)
def test_a_python_program_is_told_once(left, policy, by_command, told, monkeypatch, caplog):
    monkeypatch.setattr(threads, "_told", False)
    monkeypatch.setattr(threads, "_PATIENCE_SECONDS", 0)
    monkeypatch.setattr(threads.Cores, "left", lambda self: left)
    os.environ.update(policy)
    with torch_threads(2), threads.managed() if by_command else nullcontext():
        for _ in range(2):
            cases.trainer(steps=2, method="supervised").fit()
        assert torch.get_num_threads() == 2
    assert caplog.text.count("OMP_WAIT_POLICY=PASSIVE") == told
