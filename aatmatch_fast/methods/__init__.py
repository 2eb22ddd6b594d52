"""The training methods, by name."""

from collections.abc import Callable
from typing import TypeVar

from aatmatch_fast.errors import InputError, unknown
from aatmatch_fast.methods.aatmatch import AatMatch
from aatmatch_fast.methods.base import Losses, Method, MethodSettings, Task
from aatmatch_fast.methods.context import Context
from aatmatch_fast.methods.curriculum import Curriculum
from aatmatch_fast.methods.supervised import Supervised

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
    "aatmatch": AatMatch,
}
_BUILT_IN = frozenset(METHODS)

M = TypeVar("M", bound=type[Method])


def register(name: str) -> Callable[[M], M]:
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
