"""Files of users' own methods. Only the command line names one: a config or a run never does."""

import sys
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

from aatmatch_fast.errors import InputError


def load_plugin(path: Path) -> None:
    """Import the file, whose `register` calls make its methods known."""
    spec = spec_from_file_location(f"aatmatch_plugin_{path.stem}", path.absolute())
    if not path.is_file() or spec is None or spec.loader is None:
        raise InputError(f"The plugin {path} is not a Python file.")
    sys.modules[spec.name] = module = module_from_spec(spec)
    spec.loader.exec_module(module)
