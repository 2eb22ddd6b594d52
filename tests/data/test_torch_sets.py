import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset
from torchvision import transforms
from torchvision.datasets import ImageFolder

from aatmatch_fast import AatMatchClassifier, InputError, Trainer, compare, data
from aatmatch_fast.config.data import DataSettings
from tests.data.samples import encode, noise, write
from tests.training import cases

IMAGES, LABELS = cases.stripes(12)
TENSORS = torch.tensor(IMAGES).permute(0, 3, 1, 2)


def pixels(part):
    return part.images.read(np.arange(len(part)))


def names(dataset, part):
    return [None if label < 0 else dataset.classes[label] for label in part.labels]


@pytest.mark.parametrize(
    "items",
    [
        TensorDataset(TENSORS, torch.tensor(LABELS)),
        TensorDataset(TENSORS / 255, torch.tensor(LABELS)[:, None].float()),
        [(Image.fromarray(image), int(label), "more") for image, label in zip(IMAGES, LABELS, strict=True)],
        [{"image": image, "label": str(label)} for image, label in zip(IMAGES, LABELS, strict=True)],
    ],
    ids=["bytes", "floats", "Pillow", "dictionaries"],
)
def test_every_kind_of_item_gives_the_arrays(items):
    dataset = data.from_torch(items, items, unlabeled=items)
    assert np.array_equal(pixels(dataset.train), [*IMAGES, *IMAGES]) and np.array_equal(pixels(dataset.test), IMAGES)
    assert dataset.train.labels.tolist() == [*LABELS, *[-1] * 12] and dataset.test.labels.tolist() == [*LABELS]


@pytest.mark.parametrize("transform", [None, transforms.ToTensor()])
def test_image_folders_give_what_their_files_do(transform, tmp_path):
    paths = [f"train/{name}/{number}.png" for name in "abc" for number in range(3)] + ["test/b/0.png", "test/c/0.png"]
    write(tmp_path, {path: encode(noise(path, (10 + at, 30 - at))) for at, path in enumerate(paths)})
    train, test = (ImageFolder(tmp_path / split, transform) for split in ("train", "test"))
    ours = data.from_torch(Subset(train, range(9)), test, image_size=12)
    files = data.load(DataSettings(source=str(tmp_path), image_size=12))
    assert ours.classes == ("a", "b", "c") and names(ours, ours.test) == ["b", "c"]
    assert np.array_equal(pixels(ours.train), pixels(files.train))


def test_folders_with_other_classes_are_matched_by_name(tmp_path):
    write(tmp_path, {f"{path}/0.png": encode(noise(path)) for path in ("x/a", "x/b", "y/b", "y/c", "z/c")})
    x, y, z = (ImageFolder(tmp_path / name) for name in "xyz")
    for classes, (a, b, c) in ((None, "abc"), (["P", "Q", "R"], "PQR")):
        dataset = data.from_torch(x + y, z, classes=classes)
        assert names(dataset, dataset.train) == [a, b, b, c] and names(dataset, dataset.test) == [c]
    with pytest.raises(InputError, match="Subset of each"):
        data.from_torch(Subset(ConcatDataset([x, y]), range(4)))


def test_bare_images_and_minus_one_are_unlabeled():
    dataset = data.from_torch([(IMAGES[0], 1), (IMAGES[1], 0), (IMAGES[2], -1), IMAGES[3]], classes=["up", "down"])
    assert dataset.classes == ("up", "down") and names(dataset, dataset.train) == ["down", "up", None, None]


def test_one_colour_image_among_many_grey_ones_keeps_its_colour():
    items = [(IMAGES[0, ..., 0], row % 2) for row in range(200)]
    items[1] = IMAGES[1], 1
    found = pixels(data.from_torch(items).train)
    assert np.array_equal(found[1], IMAGES[1]) and np.array_equal(found[0], IMAGES[0][..., [0, 0, 0]])


@pytest.mark.parametrize(
    ("items", "message"),
    [
        (TensorDataset(TENSORS / 128 - 1, torch.tensor(LABELS)), "Item 0 of train.*Normalize"),
        (TensorDataset(TENSORS / 100, torch.tensor(LABELS)), "Normalize"),
        (TensorDataset(TENSORS, torch.eye(12)), "a label must be"),
        ([((TENSORS[0], TENSORS[0]), 0)], "one plain view"),
        (DataLoader(TensorDataset(TENSORS)), r"Pass its \.dataset"),
        ({"train": []}, "one split"),
        ([{"image": IMAGES[0], "species": 1}], "only image, species"),
        ([], "0 items"),
    ],
)
def test_bad_items_are_named(items, message):
    with pytest.raises(InputError, match=message):
        data.from_torch(items)


def test_every_interface_names_from_torch(tmp_path):
    items = TensorDataset(TENSORS, torch.tensor(LABELS))
    for call in (
        lambda: Trainer(cases.config(), items),
        lambda: compare(items, out=tmp_path),
        lambda: AatMatchClassifier().fit(items, LABELS),
    ):
        with pytest.raises(InputError, match="from_torch"):
            call()
