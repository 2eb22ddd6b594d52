"""The manual's links lead somewhere, and its example for researchers runs as it is written."""

import re

import pytest
import torch
from torch.utils.data import TensorDataset

from tests.training import cases

PAGES = [cases.ROOT / "README.md", *sorted((cases.ROOT / "docs").glob("*.md"))]


def anchors(page):
    titles = re.findall(r"^#+ (.+)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (file, anchor)


def test_a_data_set_an_augmentation_and_a_callback(capsys):
    blocks = re.findall(r"```python\n(.*?)```", (cases.ROOT / "docs/python.md").read_text(encoding="utf-8"), re.DOTALL)
    train_set, test_set = (TensorDataset(*map(torch.tensor, cases.stripes(seed=seed))) for seed in range(2))
    exec(next(code for code in blocks if "from_torch" in code), names := {"train_set": train_set, "test_set": test_set})
    assert names["summary"].test_error < 50 and "pseudo_label_accuracy" in capsys.readouterr().out
