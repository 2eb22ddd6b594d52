import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from aatmatch_fast.cli import main

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

# The hub's client overflows on a timeout of more than 24 days, which the environment may ask for.
os.environ["HF_HUB_ETAG_TIMEOUT"] = "600"

# The parity bounds are for true float32.
torch.backends.cudnn.allow_tf32 = False
torch.backends.cuda.matmul.allow_tf32 = False


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """Keeps the tests out of the user's cache of features. Other libraries' caches stay where they are."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    with pytest.MonkeyPatch.context() as patch:
        for name, folder in {"HF_HOME": "huggingface", "TORCH_HOME": "torch", "MPLCONFIGDIR": "matplotlib"}.items():
            patch.setenv(name, os.environ.get(name, str(home / folder)))
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


DEVICES = ["cpu", *["cuda"] * torch.cuda.is_available()]


def pytest_itemcollected(item):
    """`-m gpu` selects all that runs on a GPU. Without one, it selects the same tests' cases for the CPU."""
    case = item.callspec.params if hasattr(item, "callspec") else {}
    needs_one = any("GPU" in mark.kwargs.get("reason", "") for mark in item.iter_markers("skipif"))
    if needs_one or case.get("device") == DEVICES[-1]:
        item.add_marker("gpu")


@pytest.fixture(scope="session", params=DEVICES)
def device(request):
    """Each device of this machine."""
    return torch.device(request.param)


@pytest.fixture(scope="session")
def real_data():
    """The folder of public test images."""
    if "AATMATCH_TEST_DATA" not in os.environ:
        pytest.skip("AATMATCH_TEST_DATA does not name a folder of real images")
    return Path(os.environ["AATMATCH_TEST_DATA"]).resolve()


@pytest.fixture
def kept_checkpoints(monkeypatch):
    """Runs end with their checkpoints, so that removing the summary gives one that was killed just before its end."""
    monkeypatch.setattr("aatmatch_fast.runs.folder.RunFolder.drop_checkpoints", lambda _: None)


@pytest.fixture
def cli(monkeypatch, capsys):
    """Runs the command line in this process, and gives its exit status and all that it printed."""

    def run(*arguments):
        monkeypatch.setattr("sys.argv", ["aatmatch", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        printed = capsys.readouterr()
        return stop.value.code, printed.err + printed.out

    return run
