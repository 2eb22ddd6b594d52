"""Each method's step, beside the work that its network passes account for."""

import pytest
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from aatmatch_fast import Config, hardware, methods
from bench.steps import TimedStep


class FlopCounter(TorchDispatchMode):
    """torch's own counter hooks every module, which a gradient with respect to the images does not allow."""

    total = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if op.overloadpacket in flop_registry:
            self.total += flop_registry[op.overloadpacket](*args, **(kwargs or {}), out_val=result)
        return result


def test_methods(race, record, device):
    """WRN-28-2 at each method's usual μ. A gap of 1 is AatMatch's time per counted operation.

    B is 64, except that a CPU takes the methods with μ = 7 at a quarter of that.
    """
    rivals, work = {}, {}
    with hardware.cudnn_tuned(deterministic=False):
        for name in sorted(methods.METHODS, key=lambda name: name != "aatmatch"):
            large = name != "supervised" and Config(recipe="cifar10", method=name).train.mu > 1
            rivals[name] = TimedStep(device, method=name, batch_size=16 if large and device.type == "cpu" else 64)
            with FlopCounter() as counter:
                rivals[name]()
            work[name] = counter.total
            assert rivals[name].loss == pytest.approx(0, abs=1e3), "a finite loss"
            rivals[name].capture()
        timings = race(rivals, rounds=7)
    pace = {name: timings[name].ms / work[name] for name in rivals}
    record(
        gflop={name: round(count / 1e9, 1) for name, count in work.items()},
        gap={name: round(pace[name] / pace["aatmatch"], 2) for name in rivals},
    )
