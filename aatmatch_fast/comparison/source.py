"""A digest of the code that a method is made of."""

import hashlib
import inspect
import sys
from pathlib import Path

from aatmatch_fast import ramps
from aatmatch_fast.errors import InputError
from aatmatch_fast.methods import Method


def source_digest(method: type[Method]) -> str:
    """Covers the files of the method and its bases, and the files beside them that they import, however deeply."""
    pending = [sys.modules.get(base.__module__) for base in method.__mro__ if issubclass(base, Method)]
    paths = [_path(module) for module in pending]
    if None in paths:
        raise InputError(f"Define {method.__name__} in a Python file, so that a change to it can be noticed.")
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
    return hashlib.sha256(repr(sorted(contents.values())).encode()).hexdigest()


def _path(module: object) -> Path | None:
    name = getattr(module, "__file__", None)
    return Path(name) if name and Path(name).is_file() else None
