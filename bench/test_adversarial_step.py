"""The adversarial step, also against a plain copy that moves as many bytes."""

from functools import partial

import pytest
import torch

from aatmatch_fast import ops, reference
from bench.sizes import on_a_gpu


@pytest.mark.parametrize(
    "shape",
    [(512, 3, 32, 32), (77, 1, 28, 28), on_a_gpu((33, 3, 97, 97)), (128, 3, 224, 224)],
    ids=lambda s: "x".join(map(str, s)),
)
def test_adversarial_step(race, record, compiled, device, graph, shape):
    x = torch.rand(shape, device=device).contiguous(memory_format=torch.channels_last)
    target, class_eps = torch.randint(10, shape[:1], device=device), torch.rand(10, device=device) / 100
    arguments = (x + torch.randn_like(x) / 50, x, torch.randn_like(x), target, class_eps, 8 / 255)
    # The step reads three arrays and writes one. The copy reads two and writes two.
    source, destination = torch.rand(2, 2 * x.numel(), device=device)
    rivals = {
        "fast": partial(ops.adversarial_step, *arguments),
        "eager": partial(reference.adversarial_step, *arguments),
        "compiled": partial(compiled(reference.adversarial_step), *arguments),
        "copy": partial(destination.copy_, source),
    }
    check = partial(torch.testing.assert_close, rtol=0, atol=0)
    timings = race(rivals, check=check, yardsticks=["copy"], graph=graph)
    record(
        gigabytes_per_second=round(4 * x.nbytes / timings["fast"].ms / 1e6, 1),
        share_of_copy_bandwidth=round(timings["copy"].ms / timings["fast"].ms, 2),
    )
