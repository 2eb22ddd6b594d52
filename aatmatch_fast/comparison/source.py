"""A digest of the code that a method is made of."""

import hashlib
import inspect
import sys
from pathlib import Path

from aatmatch_fast import identity, ramps
from aatmatch_fast.methods import Method


def source_digest(method: type[Method]) -> str:
    """Covers the files of the method and its bases, and the files beside them that they import, however deeply.

    Of a class with no file, as in a notebook, it covers the code and the values that it names.
    """
    bases = [base for base in method.__mro__ if issubclass(base, Method)]
    in_cells = [base for base in bases if not _path(sys.modules.get(base.__module__))]
    pending = [sys.modules.get(base.__module__) for base in bases if base not in in_cells]
    paths = [_path(module) for module in pending]
    folders = {path.parent for path in paths if path}

    contents: dict[Path, bytes] = {}
    while pending:
        module = pending.pop()
        path = _path(module)
        if path and path not in contents and (path.parent in folders or module is ramps):
            contents[path] = path.read_bytes()
            # The table of methods imports them all, and none depends on the others through it.
            used = (inspect.getmodule(value) for value in vars(module).values())
            pending += [other for other in used if other and other.__name__ != "aatmatch_fast.methods"]
    return hashlib.sha256(repr([*sorted(contents.values()), *map(_cell_digest, in_cells)]).encode()).hexdigest()


def _cell_digest(method: type[Method]) -> str:
    attributes = {name: value for name, value in vars(method).items() if callable(value) or name[:2] != "__"}
    defaults = {name: field.default for name, field in method.Settings.model_fields.items()}
    values, definitions = identity.contents([attributes, defaults])
    return values + identity.code_digest([method, *definitions])


def _path(module: object) -> Path | None:
    name = getattr(module, "__file__", None)
    return Path(name) if name and Path(name).is_file() else None
