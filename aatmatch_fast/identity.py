"""What tells a user's module or method from a changed one, without storing its code."""

import dis
import hashlib
import sys
import sysconfig
from argparse import Namespace
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import is_dataclass
from enum import Enum
from functools import partial
from inspect import getclosurevars, unwrap
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, SimpleNamespace

import numpy as np
from pydantic import BaseModel
from torch import Tensor, nn

CODE = f"code under Python {sys.version_info.major}.{sys.version_info.minor}"
"""Bytecode differs between releases, so only digests under the same name can be compared."""
AUGMENTATION = "augmentation"

_LIBRARIES = (*(sysconfig.get_path(name) for name in ("stdlib", "purelib")), __file__.removesuffix("identity.py"))


def describe(network: nn.Module) -> dict[str, str]:
    """The layers, the shapes and the plain attributes, such as a rate of dropout."""
    shapes = [(name, list(tensor.shape), tensor.requires_grad) for name, tensor in network.named_parameters()]
    facts = {"layers": _digest([(name, type(layer).__name__) for name, layer in network.named_modules()] + shapes)}
    for path, layer in network.named_modules():
        attributes = {key: value for key, value in vars(layer).items() if key != "training" and key[0] != "_"}
        facts |= {f"{path}.{key}".lstrip("."): repr(value) for key, value in attributes.items() if _is_plain(value)}
        functions = {key: value for key, value in attributes.items() if callable(value) and hasattr(value, "__name__")}
        facts |= {f"{path}.{key}".lstrip("."): value.__name__ for key, value in functions.items()}
    return facts


def tensor_digest(tensors: Iterable[Tensor]) -> str:
    state = hashlib.sha256()
    for tensor in tensors:
        state.update(tensor.detach().cpu().float().contiguous().numpy().tobytes())
    return state.hexdigest()[:16]


def code_digest(definitions: Iterable[object]) -> str:
    """Covers what the user wrote of these classes and functions, and the functions and constants that it names."""
    seen: set[object] = set()
    return _digest([part for definition in dict.fromkeys(definitions) for part in _parts(definition, seen)])


def contents(value: object) -> tuple[str, list[object]]:
    """A digest of the values inside a function or any other object, and the classes and functions among them."""
    facts: list[object] = []
    definitions: list[object] = []
    pending, seen = [value], dict[int, object]()
    while pending:
        if _is_plain(value := pending.pop()) or isinstance(value, Enum):
            facts.append(value)
        elif isinstance(value, Tensor):
            facts.append(tensor_digest([value]))
        elif isinstance(value, np.ndarray | np.generic):
            facts.append(_digest([value.tolist() if value.dtype == object else value.tobytes()]))
        elif id(value) not in seen:
            seen[id(value)] = value  # This keeps its address from being used again.
            definition = value if isinstance(value, type | FunctionType | BuiltinFunctionType) else type(value)
            facts.append(definition.__name__)
            definitions.append(definition)
            pending += _inside(value)
    return _digest(facts), definitions


def _inside(value: object) -> list[object]:
    if isinstance(value, Mapping):
        return [*value.items()]
    if isinstance(value, tuple | list):
        return [*value]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, FunctionType):
        return [value.__defaults__, value.__kwdefaults__, getclosurevars(value).nonlocals]
    holds_settings = (
        callable(value) or is_dataclass(value) or isinstance(value, Namespace | SimpleNamespace | BaseModel)
    )
    if isinstance(value, type) or not holds_settings:  # A logger or an open file leads to much that changes.
        return []
    public = {key: inner for key, inner in getattr(value, "__dict__", {}).items() if key[0] != "_"}
    return [public, [*value.children()], value.state_dict()] if isinstance(value, nn.Module) else [public]


def _parts(value: object, seen: set[object]) -> Iterator[object]:
    if _is_plain(value):
        yield value
    elif isinstance(value, CodeType):
        yield value.co_code, value.co_names
        for constant in value.co_consts:
            yield from _parts(constant, seen)
    elif not isinstance(value, type | FunctionType | BuiltinFunctionType):  # Such as a table of settings.
        values, definitions = contents(value)
        yield values
        for definition in definitions:
            yield from _parts(definition, seen)
    elif isinstance(value, type) and value not in seen:
        seen.add(value)
        for member in (member for base in value.__mro__ for member in vars(base).values()):
            function = getattr(member, "fget", None) or getattr(member, "__func__", member)
            yield from _parts(function, seen) if isinstance(function, FunctionType) else ()
    elif isinstance(value, FunctionType) and (function := unwrap(value)) not in seen:
        seen.add(function)
        if isinstance(function, FunctionType) and not function.__code__.co_filename.startswith(_LIBRARIES):
            names = [name for name in _names(function.__code__) if name in function.__globals__]
            for part in (function.__code__, *(function.__defaults__ or ()), *map(function.__globals__.get, names)):
                yield from _parts(part, seen)


def _names(code: CodeType) -> list[str]:
    """The globals that it reads, also in its lambdas and comprehensions."""
    own = [line.argval for line in dis.get_instructions(code) if line.opname in ("LOAD_GLOBAL", "LOAD_NAME")]
    nested = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return [*own, *(name for inner in nested for name in _names(inner))]


def _is_plain(value: object) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_is_plain, value))
    return isinstance(value, int | float | str | None)


def _digest(parts: list) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]
