"""Each method's loss, gradient and state against its paper's equations."""

from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from threading import Barrier
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from aatmatch_fast import methods, ops, reference
from tests.methods import equations
from tests.methods.case import STEPS, Case

# Settings at which six steps reach every branch: some rows are masked, ramps end and memories wrap around.
LAINE = {"mixed_batch": True, "scale_by_labels": True, "noise": 0.1, "ramp": "gaussian", "ramp_up": 0.6}
CASES = [
    ("supervised", {}),
    ("pi", {}),
    ("pi", LAINE),
    ("temporal-ensembling", {}),
    ("temporal-ensembling", LAINE),
    ("pseudo-label", {"tau": 0.8, "weight": 0.7}),
    ("mean-teacher", {}),
    ("vat", {"iterations": 2}),
    ("mixmatch", {"views": 3}),
    ("mixmatch", {"ramp_steps": 4}),
    ("remixmatch", {"window": 3, "ramp_up": 0.5, "ramp_steps": 2}),
    ("uda", {"weight": 0.7}),
    ("comatch", {"tau": 0.7, "edge_threshold": 0.5, "memory": 2, "window": 3, "weight": 0.7, "contrastive_weight": 2}),
    ("fixmatch", {"tau": 0.8, "weight": 0.7}),
    ("flexmatch", {"tau": 0.9, "weight": 0.7}),
    ("freematch", {"decay": 0.5, "weight": 0.7, "fairness_weight": 0.3}),
    ("softmatch", {"decay": 0.5, "weight": 0.7}),
    *((name, {"decay": 0.3, "decay_warmup": True}) for name in ("freematch", "softmatch")),
    ("aatmatch", {"tau": 0.8, "epsilon": 0.02, "attack_steps": 2}),
]
each_case = pytest.mark.parametrize(("name", "settings"), CASES, ids=[name for name, _ in CASES])


def arrays(tensors):
    return {name: tensor.detach().numpy() for name, tensor in dict(tensors).items()}


def calculate(case, step, state, shift=None):
    """The paper's terms and mask, with the weights that the gradient reaches moved by `shift`."""
    batch, weights = case.batch(step), arrays(case.parameters())
    x = SimpleNamespace(
        step=step,
        progress=step / STEPS,
        labeled=[view.numpy() for view in batch.labeled],
        unlabeled=[view.numpy() for view in batch.unlabeled],
        **arrays({"labels": batch.labels, "index": batch.index, "pool_labels": batch.pool_labels}),
        live=equations.Network({name: value + (shift[name] if shift else 0) for name, value in weights.items()}),
        fixed=equations.Network(weights),
        teacher=equations.Network(arrays(case.teacher.network.named_parameters())),
    )
    settings = case.method.settings
    return getattr(equations, settings.name.replace("-", "_"))(x, settings, state)


def slope(case, step, state, direction, size=1e-6):
    ahead, behind = (
        sum(calculate(case, step, deepcopy(state), {name: h * d for name, d in direction.items()})[0].values())
        for h in (size, -size)
    )
    return (ahead - behind) / (2 * size)


def enter(flexmatch, classes):
    table = np.array(classes)
    flexmatch.table.copy_(torch.tensor(table))
    flexmatch.counts.copy_(torch.tensor(np.bincount(table[table >= 0], minlength=3)))
    return table


def test_every_built_in_method_has_a_case():
    built_in = {name for name, kind in methods.METHODS.items() if kind.__module__.startswith("aatmatch_fast.")}
    assert {name for name, _ in CASES} == built_in


@each_case
@pytest.mark.parametrize("backend", [ops, reference], ids=["fast", "reference"])
def test_a_method_equals_its_equations(name, settings, backend):
    case, state, masks = Case(name, settings, backend), {}, []
    parameters, random = case.parameters(), np.random.default_rng(0)
    if name == "flexmatch":  # From an empty table its thresholds would stay too low to mask a row.
        state["table"] = enter(case.method, [0, 0, 0, 1, 1, 1, 2, 2, -1, -1, -1, -1])
    for step in range(STEPS):
        losses = case.losses(step)
        gradients = torch.autograd.grad(sum(losses.terms.values()), list(parameters.values()))
        direction = {name: random.normal(size=parameter.shape) for name, parameter in parameters.items()}
        along = sum((gradient.numpy() * d).sum() for gradient, d in zip(gradients, direction.values(), strict=True))
        assert along == pytest.approx(slope(case, step, state, direction), rel=1e-6, abs=1e-7)

        terms, mask = calculate(case, step, state)
        assert {name: term.item() for name, term in losses.terms.items()} == pytest.approx(terms, rel=1e-7)
        buffers = arrays(case.method.named_buffers())
        buffers.pop("align.prior", None)
        assert buffers.keys() == {name for name in state if not name.startswith("_")}
        for key, buffer in buffers.items():
            np.testing.assert_allclose(buffer, state[key], rtol=1e-10, err_msg=key)
        assert ("mask_rate" in losses.metrics) == (mask is not None)
        if mask is not None:
            assert losses.metrics["mask_rate"].item() == pytest.approx(mask.mean())
            masks.append(mask)
    assert not masks or 0 < np.mean(masks) < 1


@pytest.mark.parametrize(
    ("table", "shares"),
    [
        ([-1] * 12, [0, 0, 0]),
        ([0, 0, 0, 1] + [-1] * 8, [3 / 13, 1 / 15, 0]),
        ([0] * 6 + [1, 1, 1, 2, -1, -1], [1, 1 / 3, 1 / 11]),
    ],
)
def test_flexmatch_thresholds_before_and_after_its_warm_up(table, shares):
    method = Case("flexmatch").method
    enter(method, table)
    assert (method.thresholds() / 0.95).tolist() == pytest.approx(shares)


class ThreadRanks:
    """One of two ranks that are threads of this process."""

    count = 2

    def __init__(self, rank, slots, barrier):
        self.rank, self.slots, self.barrier = rank, slots, barrier

    def gather(self, rows):
        self.slots[self.rank] = rows.detach()
        self.barrier.wait()
        gathered = torch.cat(self.slots)
        self.barrier.wait()
        return gathered

    def maximum(self, values):
        return self.gather(values[None]).amax(0)


@each_case
def test_two_ranks_keep_the_state_of_one(name, settings):
    settings = {key: value for key, value in settings.items() if key != "noise"}
    slots, barrier = [None, None], Barrier(2, timeout=30)
    alone, *pair = Case(name, settings), *(Case(name, settings, ranks=ThreadRanks(r, slots, barrier)) for r in (0, 1))

    def state_after_run(case):
        for step in range(STEPS):
            case.losses(step)
        return dict(case.method.named_buffers())

    with ThreadPoolExecutor(2) as threads:
        first, second = threads.map(state_after_run, pair)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    torch.testing.assert_close(first, state_after_run(alone), rtol=1e-10, atol=1e-12)
