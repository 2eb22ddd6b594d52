import os
import tarfile
import unicodedata

import numpy as np
import pytest

from aatmatch_fast.data import describe, load_evaluation
from aatmatch_fast.errors import InputError
from tests.data.samples import encode, everything, labels_by_name, load, noise, write

TWO_CLASSES = ["train/cat/1.png", "train/dog/1.png"]


@pytest.mark.parametrize("top", ["", "train/", "labeled/", "Labelled/", "TRAIN/"])
def test_each_layout(tmp_path, top):
    train = {f"{top}cat/1.PNG": "cat", f"{top}dog/old/2.JpG": "dog", "Unlabelled/May/3.png": None}
    dataset = load(write(tmp_path, [*train, "valid/dog/4.png", "Test/CAT/5.png"]))
    assert dataset.classes == ("cat", "dog")
    assert labels_by_name(dataset) == train
    assert labels_by_name(dataset, "val") == {"valid/dog/4.png": "dog"}
    assert labels_by_name(dataset, "test") == {"Test/CAT/5.png": "cat"}
    assert (everything(dataset.test) == noise("Test/CAT/5.png")).all()


def test_strays_are_counted_and_none_becomes_a_class(tmp_path):
    images = [
        "cat/1.png",
        "dog/1.png",
        ".thumbnails/1.png",
        "__MACOSX/cat/1.png",
        "run/views.png",
        "logo.png",
    ]
    others = ["cat/.DS_Store", "cat/._1.png", "dog/Thumbs.db", "dog/notes.txt", "run/config.toml", "facts.parquet"]
    dataset = load(write(write(tmp_path, images), dict.fromkeys(others, b"x")))
    assert labels_by_name(dataset) == {"cat/1.png": "cat", "dog/1.png": "dog"}
    notes = "\n".join(dataset.notes)
    for expected in ("5 hidden", "holding a run: run", "dog/notes.txt", "unlabeled/: logo.png"):
        assert expected in notes


def test_unlabeled_among_the_classes(tmp_path):
    dataset = load(write(tmp_path, [*TWO_CLASSES, "train/unlabeled/1.png"]))
    assert dataset.train.labels.tolist() == [0, 1, -1]


def test_a_class_may_be_called_train(tmp_path):
    assert load(write(tmp_path, ["labeled/bus/1.png", "labeled/train/1.png"])).classes == ("bus", "train")


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ([], "no images"),
        (["1.png", "2.png"], "no class folders"),
        (["unlabeled/1.png"], "No training image has a label"),
        (["cat/1.png", "cat/2.png", "unlabeled/1.png"], "at least two classes"),
        ([*TWO_CLASSES, "test/fox/1.png"], "no training labels: fox"),
        ([*TWO_CLASSES, "extra/1.png"], "extra/, which could be classes"),
        ([*TWO_CLASSES, "labeled/cat/2.png"], "both labeled/ and train/"),
        ([*TWO_CLASSES, "val/cat/1.png", "valid/cat/1.png"], "both val/ and valid/"),
        ([*TWO_CLASSES, "train/test/cat/1.png"], "a class or a split"),
        (["bus/1.png", "car/1.png", "train/1.png"], "could be a class"),
        (["invalid/1.png", "valid/1.png"], "could be a class"),
    ],
)
def test_refusals(tmp_path, files, message):
    with pytest.raises(InputError, match=message):
        load(write(tmp_path, files))


def test_classes_map_by_their_normalised_names(tmp_path):
    decomposed = unicodedata.normalize("NFD", "ñandú")
    dataset = load(write(tmp_path, ["ant/1.png", "ñandú/1.png", "猫/1.png", f"test/{decomposed}/1.png"]))
    assert labels_by_name(dataset, "test") == {f"test/{decomposed}/1.png": "ñandú"}
    stored = ["x", "y", "z", "ñandú"]
    assert load_evaluation(str(tmp_path), dataset.train.images.format, stored).labels.tolist() == [3]


def test_evaluation_prefers_test_then_val_then_labeled(tmp_path):
    format = load(write(tmp_path, [*TWO_CLASSES, "unlabeled/1.png"])).train.images.format
    for added in ([], ["val/cat/1.png"], ["test/dog/1.png"]):
        part = load_evaluation(str(write(tmp_path, added)), format, ["cat", "dog"])
        assert [part.images.name(row) for row in range(len(part))] == (added or TWO_CLASSES)


def test_many_numbered_classes_sort_by_value(tmp_path):
    dataset = load(write(tmp_path, [f"{index}/1.png" for index in range(150)]))
    assert dataset.classes == tuple(map(str, range(150)))


def test_classes_that_differ_only_in_case_are_pointed_out(tmp_path):
    dataset = load(write(tmp_path, ["Cat/1.png", "cat/1.png", "test/cat/1.png"]))
    assert dataset.test.labels.tolist() == [1]
    assert "only in letter case" in dataset.notes[0]


def test_copies_leave_the_pool_and_are_counted(tmp_path):
    write(tmp_path, [*TWO_CLASSES, "test/cat/1.png", "unlabeled/new.png"])
    write(tmp_path, {"unlabeled/a.png": noise("test/cat/1.png"), "unlabeled/b.png": noise(TWO_CLASSES[0])})
    dataset = load(tmp_path)
    assert list(labels_by_name(dataset)) == [*TWO_CLASSES, "unlabeled/new.png"]
    assert dataset.notes == [
        "Left out 1 training image also in the test set: unlabeled/a.png",
        "Left out 1 training image also there with a label: unlabeled/b.png",
    ]


@pytest.mark.parametrize("copy", ["train/dog/copy.png", "test/dog/copy.png"])
def test_one_image_with_two_labels(tmp_path, copy):
    write(write(tmp_path, TWO_CLASSES), {copy: noise("train/cat/1.png")})
    with pytest.raises(InputError, match=f"cat as train/cat/1.png, and dog as {copy}"):
        load(tmp_path)


def test_unreadable_images_are_named_and_counted(tmp_path, caplog):
    cut = encode(noise(0, (64, 64)), "JPEG")[:1500]
    write(tmp_path, [*TWO_CLASSES, "test/cat/1.png"])
    write(tmp_path, {"train/cat/cut.jpg": cut, "unlabeled/empty.png": b"", "test/dog/text.png": b"text"})
    (tmp_path / "unlabeled/link.png").symlink_to("nowhere")
    os.mkfifo(tmp_path / "unlabeled/pipe.png")
    dataset = load(tmp_path)
    assert (len(dataset.train), len(dataset.test)) == (2, 1)
    notes = "\n".join(dataset.notes)
    for expected in ("4 images", "cut.jpg", "empty.png", "link.png", "pipe.png", "1 image ", "text.png"):
        assert expected in notes
    assert len(load_evaluation(str(tmp_path), dataset.train.images.format, dataset.classes)) == 1
    assert "text.png" in caplog.text


def test_a_class_with_nothing_readable(tmp_path):
    with pytest.raises(InputError, match=r"(?s)left for dog.*dog/1\.png"):
        load(write(tmp_path, {"cat/1.png": noise(0), "dog/1.png": b"x"}))


def test_links_are_followed_but_not_round_a_loop(tmp_path):
    root = write(tmp_path, ["data/cat/1.png", "elsewhere/1.png"]) / "data"
    (root / "dog").symlink_to(tmp_path / "elsewhere")
    (root / "cat/loop").symlink_to(root)
    assert labels_by_name(load(root)) == {"cat/1.png": "cat", "dog/1.png": "dog"}


def test_odd_names_are_safe_to_print(tmp_path):
    dataset = load(write(tmp_path, ["\x1b[2Ja/1.png", os.fsdecode(b"caf\xe9/1.png")]))
    assert r"\x1b[2Ja (1), caf\xe9 (1)" in describe(dataset, np.arange(2))[0]


def test_eurosat(real_data, tmp_path):
    with tarfile.open(real_data / "eurosat/eurosat.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    dataset = load(tmp_path / "eurosat")
    assert dataset.train.class_counts(5).tolist() == [300] * 5
    assert everything(dataset.test).shape == (400, 64, 64, 3)
