import hashlib
import pickle
from urllib.error import URLError

import numpy as np
import pytest
import scipy.io
import torch.hub
from torchvision import datasets

from aatmatch_fast.data import fingerprint
from aatmatch_fast.errors import InputError
from tests.data.samples import everything, load, noise

IMAGES = np.stack([noise(index, (32, 32)) for index in range(200)])


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """An empty download folder, and no network."""

    def offline(*arguments, **options):
        raise URLError("no route")

    monkeypatch.setattr(torch.hub, "get_dir", lambda: str(tmp_path))
    monkeypatch.setattr("urllib.request.urlopen", offline)
    (tmp_path / "datasets").mkdir()
    return tmp_path / "datasets"


def checksum(path):
    return hashlib.md5(path.read_bytes()).hexdigest()


def test_digits():
    dataset = load("digits")
    assert everything(dataset.train).shape == (1352, 16, 16, 1)
    held_out = dataset.test.class_counts(10)
    assert (held_out == (held_out + dataset.train.class_counts(10)) // 4).all()
    assert fingerprint(dataset) == fingerprint(load("digits"))
    # Labels that had slipped against their images would fail a nearest-neighbour rule.
    train, test = (everything(part).reshape(len(part), -1) / 255 for part in (dataset.train, dataset.test))
    nearest = ((train**2).sum(axis=1) - 2 * test @ train.T).argmin(axis=1)
    assert (dataset.train.labels[nearest] == dataset.test.labels).mean() > 0.95


@pytest.mark.parametrize(("count", "label_key"), [(10, "labels"), (100, "fine_labels")])
def test_cifar(cache, monkeypatch, count, label_key):
    cifar = getattr(datasets, f"CIFAR{count}")
    folder = cache / cifar.base_folder
    folder.mkdir()

    def store(name, content):
        (folder / name).write_bytes(pickle.dumps(content))
        return checksum(folder / name)

    names, labels = [f"class {count - index}" for index in range(count)], np.arange(200) % count
    planes = IMAGES.transpose(0, 3, 1, 2).reshape(200, 3072)
    for files, rows in (("train_list", slice(150)), ("test_list", slice(150, None))):
        name = getattr(cifar, files)[0][0]
        batch = {"data": planes[rows], label_key: labels[rows].tolist()}
        monkeypatch.setattr(cifar, files, [[name, store(name, batch)]])
    monkeypatch.setitem(cifar.meta, "md5", store(cifar.meta["filename"], {cifar.meta["key"]: names}))

    dataset = load(f"cifar{count}")
    assert dataset.classes == tuple(names)
    assert (np.concatenate([everything(dataset.train), everything(dataset.test)]) == IMAGES).all()
    assert (np.concatenate([dataset.train.labels, dataset.test.labels]) == labels).all()

    # A file with another checksum is never unpickled.
    store(cifar.test_list[0][0], "something else")
    with pytest.raises(InputError, match="Cannot download"):
        load(f"cifar{count}")


def test_svhn_needs_no_extra_split(cache, monkeypatch):
    stored_labels = np.arange(20) % 10 + 1  # The files call the digit 0 "10".
    for split, images in (("train", IMAGES[:20]), ("test", IMAGES[20:40])):
        url, name, _ = datasets.SVHN.split_list[split]
        scipy.io.savemat(cache / name, {"X": images.transpose(1, 2, 3, 0), "y": stored_labels[:, None]})
        monkeypatch.setitem(datasets.SVHN.split_list, split, [url, name, checksum(cache / name)])
    dataset = load("svhn")
    assert (everything(dataset.train) == IMAGES[:20]).all()
    assert [dataset.classes[label] for label in dataset.test.labels] == list("1234567890" * 2)


@pytest.mark.parametrize("name", ["cifar10", "cifar100", "svhn"])
def test_a_failed_download_says_where_the_files_go(cache, name):
    with pytest.raises(InputError, match=f"Cannot download {name}.*no route.*{cache}"):
        load(name)


def test_an_unknown_name():
    with pytest.raises(InputError, match="cifar11 does not exist, and is not one of digits"):
        load("cifar11")
