"""`inspect` shows what `train` finds."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

from aatmatch_fast import Config, InputError, Trainer, inspect
from aatmatch_fast.data.sheet import GAP, SIDE, TITLE_HEIGHT
from tests.data.samples import everything, load, noise, write

FILES = [f"{folder}/{row}.png" for folder in ("train/cat", "train/dog", "unlabeled", "test/dog") for row in range(3)]


@pytest.fixture
def photos(tmp_path, monkeypatch):
    root = write(tmp_path / "photos", {path: noise(path, (48, 48)) for path in FILES} | {"train/dog/4.png": b"?"})
    monkeypatch.chdir(root)
    return root


def test_json_from_inside_the_data_twice(photos, cli):
    for _ in range(2):
        status, printed = cli("inspect", ".", "--json", "--labels", 4, "--device", "cpu", "--recipe", "own-images")
        found = json.loads(printed.partition("\n")[2])  # After the line on what to do next, from stderr.
        assert status == 0
        assert [found[key] for key in ("classes", "labeled", "unlabeled", "val", "test")] == [
            ["cat", "dog"],
            4,
            5,
            0,
            3,
        ]
        assert (found["height"], found["channels"], found["window"], found["model"]) == (32, 3, None, "swift")
        assert "train/dog/4.png" in found["notes"][-1]
        assert found["sheet"] == "runs/photos-sheet.png"
    assert "that aatmatch wrote: runs/photos-sheet.png" in found["notes"][0]


@pytest.mark.parametrize(
    "flags", [{}, {"model": "tiny", "image_size": 12}, {"model": "pi-laine", "labels": 2, "seed": 3}]
)
def test_the_saved_images_are_those_that_train_prepares(photos, flags):
    config = Config(photos, device="cpu", **flags)
    inspect(config, save="read.npz")
    run, saved = Trainer(config).setup, load("read.npz")
    assert saved.classes == ("cat", "dog") and not saved.notes
    for part, expected in ((saved.train, run.pool), (saved.test, run.dataset.test)):
        assert np.array_equal(everything(part), everything(expected))
        assert np.array_equal(part.labels, expected.labels)


def test_the_sheet_has_a_row_for_each_class_and_split(photos, cli):
    status, printed = cli("inspect", photos, "--image-size", 48, "--sheet", "train/cat/look.png")
    assert status == 0 and "6 labeled, 3 unlabeled, 3 test" in printed and "train/cat/look.png" in printed
    sheet = np.asarray(Image.open("train/cat/look.png"))
    for row, path in enumerate(FILES[::3]):
        top = TITLE_HEIGHT + row * (TITLE_HEIGHT + SIDE + GAP)
        assert np.array_equal(sheet[top : top + SIDE : 2, GAP : GAP + SIDE : 2], noise(path, (48, 48)))
    assert inspect(photos).labeled == 6


def test_only_its_own_files_are_replaced(photos):
    for _ in range(2):
        inspect(photos, save="read.npz", sheet="look.png")
    with pytest.raises(InputError, match="the data itself"):
        inspect("read.npz", save="read.npz")
    np.savez("read.npz", **dict(np.load("read.npz")), mine=[1])
    shutil.copy("train/cat/0.png", "look.png")
    for output in ({"save": "read.npz"}, {"sheet": "look.png"}):
        with pytest.raises(InputError, match="aatmatch did not write it"):
            inspect("missing", **output)


def test_a_folder_that_takes_no_sheet_still_gives_the_facts(photos, cli):
    (photos / "runs").touch()
    status, printed = cli("inspect", photos)
    assert status == 0 and "No contact sheet" in printed and "2 classes" in printed


def test_downloaded_layouts_give_their_known_counts_with_the_default_settings(real_data):
    cases = json.loads((real_data / "intake/expected.json").read_text())
    keys = ("classes", "labeled", "unlabeled", "val", "test")
    plain = {name: case for name, case in cases.items() if not {"refusal_naming", "pixels"} & case.keys()}
    found = {name: inspect(real_data / "intake" / case["data"], model="tiny").as_dict() for name, case in plain.items()}
    assert len(found) >= 10
    assert {name: [found[name][key] for key in keys] for name in plain} == {
        name: [case[key] for key in keys] for name, case in plain.items()
    }
