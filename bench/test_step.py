"""The whole AatMatch step: the fast backend against tuned and plain stock PyTorch."""

import copy

import pytest
import torch

from aatmatch_fast import hardware
from aatmatch_fast.ops import conv
from bench.sizes import on_a_gpu
from bench.steps import TimedStep, peak_megabytes
from bench.tuned import TunedStep


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    with hardware.cudnn_tuned(deterministic=False):
        yield


def run_race(race, record, device, classes, against, **options):
    """The fast step against these rivals, all from the same first weights and views."""
    reference = TimedStep(device, classes=classes, backend="reference", **options)
    reference.step.feed.prepare(0)
    batch = reference.step.feed.batch(reference.step.number)

    def stock(dtype, compile):
        return TunedStep(copy.deepcopy(reference.step.student), batch, classes, reference.pool_size, dtype, compile)

    def with_default_cudnn():
        with torch.backends.cudnn.flags(enabled=True, benchmark=False, allow_tf32=True):
            reference()

    best = torch.bfloat16 if hardware.has_bfloat16(device) else torch.float32
    rivals = {"fast": TimedStep(device, classes=classes, **options)}
    if against != "reference":
        rivals["tuned"] = stock(torch.float16 if against == "float16" else best, compile=True)
    elif device.type == "cpu":
        rivals["eager"] = stock(best, compile=False)

    with_default_cudnn()
    expected, peaks = reference.loss, {}
    for name, rival in rivals.items():
        rival()
        assert float(rival.loss) == pytest.approx(expected, rel=0.02), name
        peaks[name] = peak_megabytes(rival, device)
        if device.type == "cuda":
            rival.capture()
    if against == "reference":
        rivals["reference"], peaks["reference"] = with_default_cudnn, peak_megabytes(with_default_cudnn, device)
    record(peak_mb=peaks, batch_size=options["batch_size"])
    race(rivals, yardsticks=list(rivals)[1:], rounds=11 if device.type == "cuda" else 3)


@pytest.mark.parametrize("against", ["reference", "tuned", on_a_gpu("float16")])
@pytest.mark.parametrize("model", ["wrn-28-2", on_a_gpu("wrn-28-8")])
def test_step(model, against, race, record, device, large):
    """The paper's batch, or a quarter of it on a CPU. `float16` is `tuned` in that type."""
    if against == "float16" and device.type == "cpu":
        pytest.skip("float16 is a rival on a GPU only")
    classes, batch_size = (
        (10, 64 if large else 16) if model == "wrn-28-2" else (100, 64 if device.type == "cuda" else 4)
    )
    run_race(race, record, device, classes, against, model=model, batch_size=batch_size)


@pytest.mark.parametrize(
    ("model", "shape", "classes", "batch_size", "mu"),
    [
        ("wrn-28-2", (28, 28, 1), 2, 7, 3),
        ("wrn-28-2", (96, 96, 3), 1000, 3, 1),
        ("tiny", (16, 16, 1), 10, 16, 4),
        ("timm/resnet18", (224, 224, 3), 37, 2, 2),
    ],
    ids=["grey-28", "1000-classes-96", "digits", "timm-224"],
)
def test_other_sizes(model, shape, classes, batch_size, mu, race, record, device):
    sizes = {"shape": shape, "batch_size": batch_size * (8 if device.type == "cuda" else 1), "mu": mu}
    run_race(race, record, device, classes, "reference", model=model, settings={"model.pretrained": False}, **sizes)


def test_own_weak_pass(race, device, large):
    """The same work but for the passes that are shared, and so with other batch statistics."""
    options = {"batch_size": 64 if large else 8}
    rivals = {kind: TimedStep(device, settings={"train.weak_pass": kind}, **options) for kind in ("own", "joint")}
    for rival in rivals.values():
        rival.capture()
        rival()
    assert rivals["own"].loss == pytest.approx(rivals["joint"].loss, rel=0.1)
    timings = race(rivals, yardsticks=["joint"], rounds=3)
    assert timings["own"].ms < timings["joint"].ms


def test_fused_convolutions(race, device):
    """Against the same step with cuDNN's convolutions between the fused norms."""
    if obstacle := conv.obstacle(device, torch.bfloat16):
        pytest.skip(obstacle)
    rivals = {level: TimedStep(device, settings={"model.fusion": level}) for level in ("conv", "norm")}
    for rival in rivals.values():
        rival.capture()
        rival()
    assert rivals["conv"].loss == pytest.approx(rivals["norm"].loss, rel=0.02)
    race(rivals, yardsticks=["norm"])


def test_profile(record, device):
    """Where the fast WRN-28-2 step's time goes, by kernel on a GPU and by op on a CPU."""
    gpu = device.type == "cuda"
    step = TimedStep(device, batch_size=64 if gpu else 8)
    step.capture()
    step()
    kind = torch.profiler.ProfilerActivity.CUDA if gpu else torch.profiler.ProfilerActivity.CPU
    with torch.profiler.profile(activities=[kind]) as profile:
        step()
        hardware.synchronize(device)
    costs = [
        (event.self_device_time_total if gpu else event.self_cpu_time_total, event.count, event.key)
        for event in profile.key_averages()
    ]
    total = sum(cost for cost, _, _ in costs)
    assert total > 0
    largest = sorted(costs, reverse=True)[: 30 if gpu else 8]
    record(
        total_ms=total / 1000, **{name[:120]: f"{cost / total:.1%} in {calls} calls" for cost, calls, name in largest}
    )
