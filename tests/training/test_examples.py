import runpy
import shutil
from functools import partial

import pytest
import torch

import aatmatch_fast
from aatmatch_fast import methods
from tests.training import cases


@pytest.mark.parametrize("name", ["own_network", "own_loop"])
def test_an_example_learns(name):
    torch.manual_seed(0)
    assert runpy.run_path(str(cases.ROOT / "examples" / f"{name}.py"))["error"] < 35, "chance is 90%"


def test_a_new_method_gets_its_table(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(methods.METHODS, "teacher-match", None)
    monkeypatch.setattr(aatmatch_fast, "compare", partial(shortened, aatmatch_fast.compare), raising=False)
    runpy.run_path(str(cases.ROOT / "examples/own_method.py"), run_name="__main__")
    rows = [line.split("|") for line in capsys.readouterr().out.splitlines()[2:5]]
    assert [row[1].strip() for row in rows] == ["supervised", "fixmatch", "teacher-match"]
    assert all(float(row[2]) < 60 for row in rows), "chance is 90%"
    assert "pseudo_label_accuracy" in next(tmp_path.glob("runs/own/runs/teacher*/metrics.jsonl")).read_text()


def shortened(compare, *arguments, **options):
    return compare(*arguments, **options | {"steps": 80, "seeds": 1})


def test_a_folder_of_photos_gets_sorted(real_data, tmp_path, monkeypatch):
    shutil.unpack_archive(real_data / "clothing/clothing.tar.xz", tmp_path, filter="data")
    for name in ("hat", "pants", "shoes"):
        for number, path in enumerate(sorted((tmp_path / "clothing/train" / name).iterdir())[:10]):
            folder = tmp_path / "photos" / (f"labeled/{name}" if number < 3 else "unlabeled")
            folder.mkdir(parents=True, exist_ok=True)
            path.rename(folder / f"{name}-{number}.jpg")
    monkeypatch.setattr("sys.argv", ["", str(tmp_path / "photos"), str(tmp_path / "sorted")])
    runpy.run_path(str(cases.ROOT / "examples/sort_photos.py"))
    right = [path.name.startswith(path.parent.name) for path in tmp_path.glob("sorted/*/*.jpg")]
    assert len(right) == 21 and sum(right) >= 19
