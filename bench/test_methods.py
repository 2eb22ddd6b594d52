"""Each method's step, beside the work that its network passes account for."""

import pytest
import torch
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


def test_methods(race, record, device, large):
    """WRN-28-2 at each method's usual μ, checked against the reference backend's first loss.

    B is 64. A CPU takes 16, and 4 where μ is 7. A gap of 1 is AatMatch's time per counted operation.
    """
    rivals, work = {}, {}
    with hardware.cudnn_tuned(deterministic=False):
        for name in sorted(methods.METHODS, key=lambda name: name != "aatmatch"):
            wide = name != "supervised" and Config(recipe="cifar10", method=name).train.mu > 1
            options = {"method": name, "batch_size": 64 if large else 4 if wide else 16}
            rivals[name], reference = TimedStep(device, **options), TimedStep(device, backend="reference", **options)
            torch.manual_seed(0)
            rivals[name]()
            torch.manual_seed(0)
            with FlopCounter() as counter:
                reference()
            work[name] = counter.total
            assert rivals[name].loss == pytest.approx(reference.loss, rel=0.02), name
            rivals[name].capture()
        timings = race(rivals, yardsticks=list(rivals)[1:], rounds=7 if large else 3)
    pace = {name: timings[name].ms / work[name] for name in rivals}
    record(
        gflop={name: round(count / 1e9, 1) for name, count in work.items()},
        gap={name: round(pace[name] / pace["aatmatch"], 2) for name in rivals},
    )
