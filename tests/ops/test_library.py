"""The ops together, and the library that holds them."""

import re
import subprocess
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from aatmatch_fast import ops, reference
from aatmatch_fast.ops import library
from tests.ops import test_adversarial_step, test_masked_cross_entropy, test_update_class_counts
from tests.shim.build import kernel_names


def all_three(module):
    def step(counting, loss, attack):
        module.update_class_counts(**counting)
        return module.masked_cross_entropy(**loss, max_confidence=1.0), module.adversarial_step(**attack)

    return step


def make_inputs(device):
    tests = (test_update_class_counts, test_masked_cross_entropy, test_adversarial_step)
    return [module.make_inputs(device) for module in tests]


def outcome(step, device):
    counting, loss, attack = make_inputs(device)
    logits = loss["logits"].requires_grad_()
    results = step(counting, loss, attack)
    return *results, *torch.autograd.grad(results[0], logits), counting["table"], counting["counts"]


def test_torch_compile_takes_them_in_one_graph(device):
    compiled = torch.compile(all_three(ops), fullgraph=True)
    assert all(map(torch.equal, outcome(compiled, device), outcome(all_three(ops), device)))


@pytest.mark.parametrize("module", [ops, reference])
def test_nothing_waits_for_the_host(module):
    """Fake tensors have no values, so reading one, or a shape that depends on one, would fail or be recorded."""
    counting, loss, attack = make_inputs("cpu")
    tau, radius = {"tau": counting.pop("tau")}, {"radius": attack.pop("radius")}
    trace = make_fx(lambda c, m, a: all_three(module)(c | tau, m, a | radius), tracing_mode="fake")
    graph = trace(counting, loss, attack)
    assert not re.search("_local_scalar_dense|nonzero", graph.code)
    replayed = outcome(lambda c, m, a: graph({k: c[k] for k in counting}, m, {k: a[k] for k in attack}), "cpu")
    torch.testing.assert_close(replayed, outcome(all_three(reference), "cpu"))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_tensors_on_two_devices_are_refused():
    inputs = test_masked_cross_entropy.make_inputs("cuda")
    with pytest.raises(RuntimeError, match="thresholds must be on the device of the other arguments"):
        ops.masked_cross_entropy(**inputs | {"thresholds": inputs["thresholds"].cpu()})


@pytest.mark.skipif(library.has_cuda(), reason="needs a CPU-only build")
def test_a_cpu_only_build_refuses_a_gpu():
    cuda = torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA)
    inputs = test_update_class_counts.make_inputs("cpu")
    with pytest.raises(RuntimeError, match="no CUDA kernels"):
        library.native.update_class_counts.default.redispatch(cuda, *inputs.values())


@pytest.mark.skipif(not library.has_cuda(), reason="needs a CUDA build")
def test_nvcc_built_every_kernel_with_no_spills():
    cuobjdump = Path(find_spec("triton").origin).parent / "backends/nvidia/bin/cuobjdump"
    report = subprocess.check_output([cuobjdump, "--dump-resource-usage", library.PATH], text=True)
    usage = re.findall(r"Function (\S+):\s+REG:\d+ STACK:(\d+) SHARED:\d+ LOCAL:(\d+)", report)
    assert not [name for name in kernel_names() if not any(name in function for function, *_ in usage)]
    assert not [function for function, stack, local in usage if int(stack) or int(local)]
