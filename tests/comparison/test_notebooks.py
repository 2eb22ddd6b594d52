"""Methods that have no file, and results as a notebook shows them."""

import sys
from html.parser import HTMLParser
from pathlib import Path
from types import ModuleType

import pandas as pd
import pytest

from aatmatch_fast import compare, methods
from aatmatch_fast.comparison.results import Comparison, Result
from aatmatch_fast.comparison.source import source_digest
from tests.training import cases

CELL = """
from aatmatch_fast.methods import Losses, MethodSettings, register
from aatmatch_fast.methods.supervised import Supervised

SCALE = 2.0
TABLE = {"power": 1}

def scaled(loss):
    return SCALE * loss ** TABLE["power"]

class Own(MethodSettings):
    offset: float = 0.5

@register("cell")
class Cell(Supervised):
    Settings = Own
    labeled_views = ("weak",)

    def forward(self, batch, context):
        terms = super().forward(batch, context).terms
        return Losses({name: scaled(term) + self.settings.offset for name, term in terms.items()})
"""


@pytest.fixture
def run_cell(monkeypatch):
    monkeypatch.setitem(sys.modules, "notebook", ModuleType("notebook"))
    monkeypatch.setitem(methods.METHODS, "cell", None)

    def run(code):
        exec(code, vars(sys.modules["notebook"]))
        return source_digest(methods.find("cell"))

    return run


@pytest.mark.parametrize(
    "edit",
    [
        ("2.0", "3.0"),
        (": 1}", ": 2}"),
        ("SCALE * loss", "SCALE + loss"),
        ("0.5", "0.6"),
        ('"weak"', '"strong"'),
        (") + s", ") - s"),
    ],
)
def test_an_edit_of_a_cell_is_noticed_and_a_rerun_is_not(edit, run_cell):
    assert run_cell(CELL) == run_cell("\n# A remark.\noffset = 7\n" + CELL) != run_cell(CELL.replace(*edit))


def test_a_cells_method_is_compared_into_a_data_frame(run_cell, tmp_path):
    run_cell(CELL)
    options = {"steps": 2, "batch_size": 4, "seeds": 1, "device": "cpu", "quiet": True}
    found = compare(
        cases.dataset(), out=tmp_path, methods=["supervised", "cell"], vary={"method.offset": [0.0, 1.0]}, **options
    )
    assert list(found.to_pandas()["status"]) == ["finished"] * 3
    pd.testing.assert_frame_equal(found.to_pandas(), pd.read_csv(tmp_path / "results.csv"))


def test_the_table_shows_text_as_text():
    name, texts = "<script>&amp;", []
    comparison = Comparison([Result(name, 0, {"model.name": "</table>"}, Path("run"), "pending")])
    (parser := HTMLParser()).handle_data = texts.append
    parser.feed(comparison._repr_html_())
    assert texts[:2] == ["method", "model.name"] and texts[6:8] == [name, "</table>"]
    assert repr(comparison) == comparison.to_markdown()
