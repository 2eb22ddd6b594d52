"""Each package imports only from those before it."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parents[1] / "aatmatch_fast"
ORDER = [
    {"small modules", "linux"},
    {"ops", "reference"},
    {"config"},
    {"data"},
    {"models"},
    {"augment"},
    {"methods"},
    {"features"},
    {"training"},
    {"inference"},
    {"report"},
    {"runs"},
    {"comparison", "estimator", "doctor"},
    {"cli", "__main__", "__init__"},
]


def row(name):
    named = [place for place, names in enumerate(ORDER) if name in names]
    assert named or not (ROOT / name).is_dir(), f"{name} has no place in the order"
    return named[0] if named else 0


def imported(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), f"{path} has a relative import"
            for alias in node.names:
                parts = ".".join(filter(None, [getattr(node, "module", None), alias.name])).split(".")
                if parts[0] == "aatmatch_fast":
                    yield parts[1]


def test_no_package_imports_from_its_own_row_or_a_later_one():
    edges = {
        (path.relative_to(ROOT).parts[0].removesuffix(".py"), target)
        for path in ROOT.rglob("*.py")
        for target in imported(path)
    }
    assert ("runs", "training") in edges
    assert not [(a, b) for a, b in edges if a != b and row(b) >= max(row(a), 1) and row(a) < len(ORDER) - 1]
    assert not [target for _, target in edges if target[0].isupper()], "the top level's names come from later rows"


def test_only_the_models_package_knows_timm():
    knowing = {path.parent.name for path in ROOT.rglob("*.py") if "import timm" in path.read_text(encoding="utf-8")}
    assert knowing == {"models"}


def files_with(pattern):
    return {path for path in ROOT.rglob("*.py") if re.search(pattern, path.read_text(encoding="utf-8"))}


def test_one_package_has_the_calls_that_need_linux():
    needing = files_with(r"os\.(sched_|posix_|pread|sysconf)|proc/|sys/fs|import (ctypes|fcntl|resource)\b")
    assert {path.parent.name for path in needing} == {"linux"}


def test_one_file_has_torchs_private_parts():
    modules = r"torch(\.\w+)*\.(_[a-zA-Z]|onednn|experimental)|from torch.* import _"
    using = files_with(modules) | files_with(r"(?<!self)\._(version|parameters|buffers)\b")
    assert {path.name for path in using} == {"torch_private.py", "threads.py"}  # The second finds libgomp through it.
