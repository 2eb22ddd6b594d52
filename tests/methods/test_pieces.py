"""The pieces that several methods share."""

from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from aatmatch_fast.methods.alignment import Alignment
from aatmatch_fast.methods.mixup import mixup
from aatmatch_fast.methods.rows import last_rows
from aatmatch_fast.methods.targets import sharpen
from tests.methods.case import Case


@given(st.lists(st.tuples(st.integers(0, 5), st.booleans()), min_size=1, max_size=20))
def test_last_rows_agrees_with_a_search(rows):
    index, preferred = map(torch.tensor, zip(*rows, strict=True))
    expected = [max((liked, row) for row, (other, liked) in enumerate(rows) if other == image)[1] for image, _ in rows]
    assert last_rows(index, preferred).tolist() == expected


def test_mixup_keeps_the_larger_share_of_a_beta_draw(device):
    torch.manual_seed(0)
    rows = torch.eye(1000, dtype=torch.float64, device=device)
    images, targets = mixup(rows[:, None, None], rows, 0.75)
    torch.testing.assert_close(images[:, 0, 0], targets)
    assert ((targets > 0).sum(0) <= 2).all(), "each row is the partner of one other"
    kept = targets.diagonal().cpu().numpy()
    assert stats.kstest(kept, lambda share: 2 * stats.beta.cdf(share, 0.75, 0.75) - 1).pvalue > 0.01


@pytest.mark.parametrize(("strength", "aim"), [(1, [0.5, 0.5]), (0.4, [0.77, 0.23])])
def test_alignment_moves_a_typical_prediction_to_its_aim(strength, aim):
    context = SimpleNamespace(ranks=SimpleNamespace(gather=lambda rows: rows), step=torch.tensor(0))
    aligned = Alignment(torch.ones(2), 8, strength)(torch.tensor([[0.95, 0.05]]), context)
    assert aligned[0].tolist() == pytest.approx(aim)


def test_sharpening_survives_a_low_temperature():
    assert sharpen(torch.tensor([[0.3, 0.0, 0.32, 0.38]]), 1e-4).tolist() == [[0, 0, 0, 1]]


@pytest.mark.parametrize("name", ["remixmatch", "vat", "mixmatch"])
def test_images_need_not_be_square(name):
    assert sum(Case(name, shape=(3, 4, 6)).losses(1).terms.values()).isfinite()
