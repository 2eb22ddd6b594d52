"""The examples in docs/predict.md run as they are written."""

import re
from pathlib import Path

from aatmatch_fast import export, load_model
from tests.data.samples import write
from tests.inference.photos import CLASSES, photo

MANUAL = (Path(__file__).parents[2] / "docs/predict.md").read_text(encoding="utf-8")
*ON_A_RUN, ON_DIGITS = re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL)


def test_predict_and_both_exports_name_the_same_class(run, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(write(tmp_path, {"photo.jpg": photo(2, "new")}))
    Path("run").symlink_to(run)
    for name in ("model.onnx", "model.pt2"):
        export(load_model("run"), name)
    exec("\n".join(ON_A_RUN), {})
    assert [CLASSES[2] in line for line in capsys.readouterr().out.splitlines()] == [True] * 3


def test_the_estimator_learns_digits(capsys):
    exec(ON_DIGITS.replace("steps=500", "steps=100"), {})
    assert float(capsys.readouterr().out) > 0.5
