"""Steps that leave no trace, and what they reveal about whether a step can be replayed."""

import copy
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from aatmatch_fast import torch_private
from aatmatch_fast.augment.own import AugmentedFeed
from aatmatch_fast.errors import InputError
from aatmatch_fast.training import generators
from aatmatch_fast.training.step import Step

_CONTAINERS = (list, dict, set)
_ROUNDING = 1e-3


@contextmanager
def rehearsal(step: Step) -> Iterator[None]:
    """Afterwards, put back the step's tensors, the generators and the Python attributes of its modules."""
    tensors = {name: tensor.clone() for name, tensor in step.state().items()}
    attributes = [
        (module, {key: (value, _shallow(value)) for key, value in vars(module).items()}) for _, module in _modules(step)
    ]
    try:
        with generators.forked(step.device):
            yield
    finally:
        for module, saved in attributes:
            vars(module).clear()
            for key, (value, content) in saved.items():
                if isinstance(value, _CONTAINERS):
                    value.clear()
                    value.extend(content) if isinstance(value, list) else value.update(content)
                vars(module)[key] = value
        step.load_state(tensors)


def check_single_rows(step: Step) -> None:
    """Refuse a batch so small that a pass gives batch norm one value a channel. Only trying the step can tell."""
    ranks = step.ranks.count
    if ranks not in (step.layout.labeled, step.layout.unlabeled):
        return
    try:
        with rehearsal(step):
            step.advance()
    except (ValueError, RuntimeError) as error:
        if "more than 1 value per channel" not in str(error):
            raise
        raise InputError(
            f"With a batch size of {step.settings.train.batch_size}, {step.settings.method.name} gives this network "
            f"one image at a time, which its batch norm cannot take. Use --batch-size {2 * ranks} or more."
        ) from None


def replay_obstacle(step: Step) -> str | None:
    """Why replaying a capture of this step would fail or, worse, silently compute something else."""
    with rehearsal(step):
        step.advance()  # Caches fill in the first step.
        step.feed.prepare(int(step.number))
        before = _host_state(step)
        with _HostWatch(step.device) as watch:
            step()
        after = _host_state(step)
    changed = [name for name, value in after.items() if name not in before or not _same(before[name], value)]
    return watch.obstacle or (f"{changed[0]} changes on the host at each step" if changed else _unrepeatable(step))


def check_own_views(step: Step) -> None:
    """Refuse an augmentation that leaves [0, 1], to which the attack would clip it. The step's state stays."""
    if isinstance(step.feed, AugmentedFeed):
        low, high = map(float, _views(step).aminmax())
        if not (low >= -_ROUNDING and high <= 1 + _ROUNDING):
            raise InputError(
                f"The augmentation gives pixels from {low:.3g} to {high:.3g}. Clamp them to [0, 1], and leave out "
                "Normalize: the model normalises by itself."
            )


def _unrepeatable(step: Step) -> str | None:
    if isinstance(step.feed, AugmentedFeed) and not torch.equal(_views(step), _views(step)):
        return "the augmentation keeps a state or random numbers of its own, apart from torch's"
    return None


def _views(step: Step) -> Tensor:
    with generators.forked(step.device):
        step.feed.prepare(int(step.number))
        return step.feed.batch(step.number).images


class _HostWatch(torch_private.DispatchMode):
    """Notes the first op that makes the host wait for the device, or that feeds it from host memory."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device
        self.obstacle: str | None = None

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        self.obstacle = self.obstacle or self._fault(op, args, result)
        return result

    def _fault(self, op: Any, args: Any, result: Any) -> str | None:
        aten = torch.ops.aten
        inputs = [arg for arg in args if isinstance(arg, Tensor)]
        if op.overloadpacket in (aten._to_copy, aten.copy_):
            crosses = any(tensor.device != result.device for tensor in inputs)
            return "a tensor is copied between the host and the device" if crosses else None
        if op.overloadpacket is aten.lift_fresh and (result.ndim > 0 or result.device.type != "cpu"):
            return "a tensor is built from Python values"
        if not any(tensor.device == self.device for tensor in inputs):
            return None
        if torch.Tag.data_dependent_output in op.tags:
            return "a tensor is read on the host, as by .item() or an if"
        if op.overloadpacket in (aten.index, aten.index_put, aten.index_put_):
            masked = any(index is not None and index.dtype == torch.bool for index in args[1])
            # `x[mask] = 0.5` is a masked fill.
            masked &= op.overloadpacket is aten.index or args[2].numel() > 1 or args[2].device.type != "cpu"
            return "indexing with a mask gives a shape that depends on the data" if masked else None
        if torch.Tag.dynamic_output_shape in op.tags:
            return f"{op.overloadpacket} gives a shape that depends on the data"
        return None


def _modules(step: Step) -> list[tuple[str, nn.Module]]:
    return [
        *step.student.network.named_modules(prefix="network"),
        *step.method.named_modules(prefix="method"),
    ]


def _host_state(step: Step) -> dict[str, Any]:
    state: dict[str, Any] = {
        "Python's random generator": random.getstate(),
        "NumPy's random generator": repr(np.random.get_state(legacy=False)["state"]),
    }
    if step.device.type != "cpu":
        state["torch's CPU generator"] = torch.get_rng_state().numpy().tobytes()
    for path, module in _modules(step):
        state |= {f"{path}.{key}": _shallow(value) for key, value in torch_private.attributes(module).items()}
    return state


def _shallow(value: Any) -> Any:
    return copy.copy(value) if isinstance(value, _CONTAINERS) else value


def _same(before: Any, after: Any) -> bool:
    """Plain values compare by value, and tensors and other objects by identity."""
    if before is after:
        return True
    if type(before) is not type(after):
        return False
    if isinstance(before, dict):
        return before.keys() == after.keys() and all(_same(before[key], after[key]) for key in before)
    if isinstance(before, list | tuple):
        return len(before) == len(after) and all(map(_same, before, after))
    return isinstance(before, int | float | str | bytes | set) and before == after
