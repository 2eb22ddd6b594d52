"""The training methods, by name."""

from collections.abc import Callable

from aatmatch_fast.errors import InputError, unknown
from aatmatch_fast.methods.aatmatch import AatMatch
from aatmatch_fast.methods.base import Losses, Method, MethodSettings, Task
from aatmatch_fast.methods.comatch import CoMatch
from aatmatch_fast.methods.context import Context
from aatmatch_fast.methods.curriculum import Curriculum
from aatmatch_fast.methods.fixmatch import FixMatch
from aatmatch_fast.methods.flexmatch import FlexMatch
from aatmatch_fast.methods.freematch import FreeMatch
from aatmatch_fast.methods.mean_teacher import MeanTeacher
from aatmatch_fast.methods.mixmatch import MixMatch
from aatmatch_fast.methods.pi import Pi
from aatmatch_fast.methods.pseudo_label import PseudoLabel
from aatmatch_fast.methods.remixmatch import ReMixMatch
from aatmatch_fast.methods.softmatch import SoftMatch
from aatmatch_fast.methods.supervised import Supervised
from aatmatch_fast.methods.temporal_ensembling import TemporalEnsembling
from aatmatch_fast.methods.uda import Uda
from aatmatch_fast.methods.vat import Vat

__all__ = [
    "METHODS",
    "Context",
    "Curriculum",
    "Losses",
    "Method",
    "MethodSettings",
    "Task",
    "find",
    "register",
]

METHODS: dict[str, type[Method]] = {
    "supervised": Supervised,
    "pi": Pi,
    "temporal-ensembling": TemporalEnsembling,
    "pseudo-label": PseudoLabel,
    "mean-teacher": MeanTeacher,
    "vat": Vat,
    "mixmatch": MixMatch,
    "remixmatch": ReMixMatch,
    "uda": Uda,
    "comatch": CoMatch,
    "fixmatch": FixMatch,
    "flexmatch": FlexMatch,
    "freematch": FreeMatch,
    "softmatch": SoftMatch,
    "aatmatch": AatMatch,
}
DEFAULT = MethodSettings().name
_BUILT_IN = frozenset(METHODS)


def register[M: type[Method]](name: str) -> Callable[[M], M]:
    """A class decorator that lets settings name your own method. Settings themselves never import code."""
    if name in _BUILT_IN:
        raise InputError(f"{name} is a built-in method. Give yours another name.")

    def add(method: M) -> M:
        METHODS[name] = method
        return method

    return add


def find(name: str) -> type[Method]:
    if name not in METHODS:
        raise InputError(f"{unknown('method', name, METHODS)} A method of your own needs --plugin FILE.")
    return METHODS[name]


def setting_keys(name: str) -> set[str]:
    return {f"method.{field}" for field in find(name).Settings.model_fields}


def lineage(name: str) -> list[str]:
    """The names whose settings count for a method, its own last. They go back to the built-in one that it extends."""
    names = [name]
    for base in find(name).__mro__:
        if _BUILT_IN.isdisjoint(names):
            names = [other for other, kind in METHODS.items() if kind is base and other != name] + names
    return names


def inherits(name: str, parent: str, key: str) -> bool:
    """Whether what is said of a setting for its parent counts for a method: not if it has a default of its own."""
    defaults = [
        {f"method.{field}": about.default for field, about in kind.Settings.model_fields.items()} | dict(kind.usual)
        for kind in (find(name), find(parent))
    ]
    return defaults[0].get(key, ...) == defaults[1].get(key, ...)
