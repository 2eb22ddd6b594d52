import pytest

from aatmatch_fast import Config, train
from tests.inference.photos import write_photos


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    return write_photos(tmp_path_factory.mktemp("photos"))


@pytest.fixture(scope="session")
def run(photos, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    train(Config(photos, steps=40, batch_size=6, mu=1, device="cpu"), folder, quiet=True)
    return folder
