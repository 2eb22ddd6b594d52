"""The labeling loop, as a user goes through it."""

import csv
import os
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from timm.models._hub import save_for_hf

import aatmatch_fast
from aatmatch_fast import Config, InputError, train
from aatmatch_fast.data import sheet
from aatmatch_fast.features.embedding import Embedder
from tests.data.samples import encode, labels_by_name, load, noise, write

COLOURS = {"red": (200, 30, 30), "green": (30, 200, 30), "=blue": (30, 30, 200)}
NAMES = [f"{number}.png" for number in range(24)]
TABLE = Path("labels.csv")


def picture(number):
    return (noise(number, (32, 32)) // 5 + [*COLOURS.values()][number % 3]).astype(np.uint8)


def colour(path):
    return [*COLOURS][np.asarray(Image.open(path))[0, 0].argmax()]


def rows(path=TABLE):
    with Path(path).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def save(table, path=TABLE, encoding="utf-8", **dialect):
    with Path(path).open("w", encoding=encoding, newline="") as file:
        writer = csv.DictWriter(file, list(table[0]), **dialect)
        writer.writeheader()
        writer.writerows(table)


def fill_in(count, **style):
    table = rows()
    for row in table[:count]:
        row["label"] = colour(row["path"])
    save(table, **style)
    return {row["path"]: row["label"] for row in table[:count]}


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    torch.manual_seed(0)
    sizes, folder = {"depth": 1, "embed_dim": 16, "num_heads": 2}, tmp_path_factory.mktemp("net")
    save_for_hf(timm.create_model("test_vit", **sizes), str(folder), model_args=sizes, safe_serialization=True)
    return {"model": folder, "device": "cpu", "settings": {"model.side": 32}}


@pytest.fixture
def suggest(network, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    write(tmp_path / "work/photos", {name: picture(number) for number, name in enumerate(NAMES)})
    monkeypatch.chdir(tmp_path / "work")
    return lambda data, count=6, out=TABLE, **options: aatmatch_fast.suggest(data, count, out, **network | options)


def test_two_rounds_in_a_spreadsheet_and_a_run_embed_each_image_once(suggest, network, cli, monkeypatch):
    flags = ["--model", network["model"], "--device", "cpu", "--set", "model.side=32"]
    status, printed = cli("suggest", "photos", "--count", 6, "--out", TABLE, *flags)
    assert (status, "0 labeled, 24 unlabeled" in printed) == (0, True)
    assert list(rows()[0]) == ["path", "label", "split", "suggested"]
    assert sorted(row["path"] for row in rows()) == sorted(f"photos/{name}" for name in NAMES)
    assert [row["suggested"] for row in rows()] == ["1"] * 6 + [""] * 18

    computed, compute = [], Embedder._compute
    monkeypatch.setattr(Embedder, "_compute", lambda self, *some: computed.append(len(some[0])) or compute(self, *some))
    save([row | {"Note": "blurred, é" * (place == 5)} for place, row in enumerate(rows())])
    skipped = rows()[5]
    typed = fill_in(5, encoding="utf-8-sig", delimiter=";")
    assert set(typed.values()) == set(COLOURS)
    found = suggest(TABLE, 4)
    assert [Path(row["path"]).resolve() for row in rows()[:4]] == found.paths
    assert [row["suggested"] for row in rows()] == ["2"] * 4 + ["1"] * 6 + [""] * 14
    assert skipped in rows()
    assert "'=blue" in {row["label"] for row in rows()}
    typed |= fill_in(4)

    monkeypatch.chdir("photos")
    dataset = load("../labels.csv")
    assert {name: label for name, label in labels_by_name(dataset).items() if label} == typed
    assert dataset.suggested.tolist() == list(range(10))
    train(Config("../labels.csv", **network), "../run", quiet=True)
    assert computed and sum(computed) == 0


def test_the_printed_commands_close_the_loop_round_after_round(suggest, network, cli):
    command = ["suggest", "photos", "--model", network["model"], "--set", "model.side=32"]
    for labeled in (6, 12):
        printed = cli(*command, "--count", 6)[1].partition("filled in, aatmatch ")[2].splitlines()[0]
        training, command = map(shlex.split, printed.split(", or for more picks: aatmatch "))
        fill_in(6)
        status, printed = cli(*training)
        assert status == 0 and f"{labeled} labeled" in printed and f"with {network['model']} at 32" in printed


@pytest.mark.parametrize("copy_to", ["picks", "photos/picks", "photos/labeled"])
@pytest.mark.parametrize("pool", ["", "unlabeled"])
def test_two_rounds_of_dragging_copies(suggest, copy_to, pool):
    Path("photos", pool).mkdir(exist_ok=True)
    for name in NAMES:
        Path("photos", name).rename(Path("photos", pool, name))
    contents = []
    for round, options in enumerate([{}, {}, {"random": True}], 1):
        found = suggest("photos", 5, copy_to=copy_to, **options)
        assert suggest("photos", 5, copy_to=copy_to, **options) == found
        assert found.round == round
        assert [copy.read_bytes() for copy in sorted(found.copies)] == [path.read_bytes() for path in found.paths]
        for copy in found.copies:
            contents.append(copy.read_bytes())
            (folder := found.class_home / colour(copy)).mkdir(parents=True, exist_ok=True)
            shutil.move(copy, folder)
    dataset = load("photos")
    assert len(set(contents)) == 15
    assert (len(dataset.train), len(dataset.val)) == (19, 5)
    assert dataset.suggested.tolist() == np.flatnonzero(dataset.train.labels >= 0).tolist()
    assert len(dataset.suggested) == 10


def test_earlier_labels_and_held_out_images_are_kept_from_any_folder(suggest, tmp_path):
    layout = {"train/red/a.png": 30, "test/red/b.png": 33, "val/green/c.png": 31}
    write(Path("set"), {path: picture(number) for path, number in layout.items()})
    Path("photos").rename("set/unlabeled")
    suggest("set", 3, out=tmp_path / "elsewhere/first.csv")
    moved = shutil.move(tmp_path / "elsewhere/first.csv", tmp_path / "cache")
    suggest(moved, 3)
    known = {(row["path"], row["split"], row["label"]) for row in rows() if row["label"]}
    assert known == {(f"set/{path}", *path.split("/")[:2]) for path in layout}
    assert [row["suggested"] for row in rows()] == [*"222111", *[""] * 21]


def test_a_random_sample_is_held_out_and_needs_no_features(suggest, monkeypatch):
    suggest("photos")
    typed = fill_in(6)
    monkeypatch.setattr(Embedder, "of", None)
    assert suggest(TABLE, out=None, random=True, seed=1).paths != suggest(TABLE, random=True).paths
    sample = fill_in(6)
    dataset = load(TABLE)
    assert labels_by_name(dataset, "val") == sample
    assert {dataset.train.images.name(row) for row in dataset.suggested} == set(typed)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda: fill_in(2), "would be lost, in 2 rows"),
        (lambda: save([row | {"note": "x"} for row in rows()]), "would be lost, in 24 rows"),
        (lambda: save([row | {"label": "photos"} for row in rows()]), "would be lost"),
        (lambda: TABLE.write_text("My notes\n" + TABLE.read_text()), "text above its header"),
        (lambda: save([row | {"suggested": "red"} for row in rows()]), "in the column suggested"),
        (lambda: TABLE.write_text("path,label\nphotos/1.png,\n"), "not written by suggest"),
        (lambda: TABLE.write_text("milk,eggs\n1,2\n"), "not a table of labels"),
        (lambda: Path("labels-sheet.png").write_bytes(encode(picture(0))), "did not write it"),
    ],
)
def test_nothing_that_a_person_made_is_replaced(suggest, change, message):
    suggest("photos", random=True)
    change()
    before = {path: path.read_bytes() for path in Path().glob("labels*")}
    with pytest.raises(InputError, match=message):
        suggest("photos")
    assert {path: path.read_bytes() for path in before} == before


def test_labels_survive_the_first_command_again_and_a_save_during_the_work(suggest):
    suggest("photos")
    fill_in(3)
    suggest(TABLE)
    with pytest.raises(InputError, match="give that file as the data"):
        suggest("photos")
    with pytest.raises(InputError, match="Run the command again"):
        suggest(TABLE, say=lambda line: fill_in(1))
    assert sum(bool(row["label"]) for row in rows()) == 4


def test_the_sheet_shows_the_picks_in_the_order_of_the_table(suggest):
    pixels = np.asarray(Image.open(suggest("photos", 7).sheet))
    side = 2 * sheet.SIDE
    for place, row in enumerate(rows()[:7]):
        top = sheet.TITLE_HEIGHT + place // 5 * (side + sheet.GAP + sheet.TITLE_HEIGHT)
        left = sheet.GAP + place % 5 * (side + sheet.GAP)
        np.testing.assert_array_equal(pixels[top : top + side : 6, left : left + side : 6], Image.open(row["path"]))


def test_every_image_is_picked_once_whatever_its_name(suggest, monkeypatch):
    odd = ["=1+1.png", " space.png", 'a,"b".png', "é" * 124 + ".png"]
    unwritable = ["a\nb.png", "a\\b.png", os.fsdecode(b"\xff.png")]
    monkeypatch.chdir("photos")
    write(Path(), {name: picture(number) for number, name in enumerate(odd + unwritable, 50)})
    write(Path(), {"twin.png": picture(0), "broken.png": b"no image"})
    said = []
    found = suggest(".", 100, copy_to="picks", say=said.append)
    assert len(found.paths) == len({copy.read_bytes() for copy in found.copies}) == 28
    assert [Path(row["path"]).resolve() for row in rows()[:28]] == found.paths
    assert not [row for row in rows() if row["path"][0] in "= "]
    assert all(words in "\n".join(said) for words in ("3 images with a backslash", "broken.png", "Only 28 images"))
    with pytest.raises(InputError, match="has been picked already"):
        suggest(TABLE)


def test_folders_that_are_no_classes(suggest):
    write(Path("trips"), {f"{2020 + number % 2}/{number}.png": picture(number) for number in range(6)})
    with pytest.raises(InputError, match="--ignore-folders"):
        suggest("trips")
    assert len(suggest("trips", 4, ignore_folders=True).paths) == 4
    assert [row["label"] for row in rows()] == [""] * 6


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"count": 0}, "from 1 to 5,000"),
        ({"count": 10**9}, "from 1 to 5,000"),
        ({"data": "digits"}, "folder of image files"),
        ({"out": "labels.xlsx"}, "is a .csv file"),
        ({"copy_to": "photos/1.png"}, "not a folder"),
        ({"model": "small", "settings": {}}, "needs a pretrained network"),
        ({"labels": 4}, "uses every label"),
    ],
)
def test_bad_requests_write_nothing(suggest, options, message):
    with pytest.raises(InputError, match=message):
        suggest(**{"data": "photos"} | options)
    assert [path.name for path in Path().iterdir()] == ["photos"]
