import hashlib
from collections import Counter
from dataclasses import astuple

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chi2_contingency, chisquare

from aatmatch_fast.augment import BatchLayout
from aatmatch_fast.augment.draws import endless_shuffle, named_key, random_words
from aatmatch_fast.augment.operations import MAGNITUDES
from aatmatch_fast.augment.plan import Plan
from aatmatch_fast.config.augment import AugmentSettings
from aatmatch_fast.data.arrays import ArrayImages
from aatmatch_fast.data.image_set import ImageSet
from aatmatch_fast.errors import InputError
from aatmatch_fast.ops.views import Kind
from tests.augment.samples import LAYOUT, NAMES

LABELS = np.where(np.arange(50) % 5 == 0, np.arange(50) % 3, -1)
UNLIKELY = 1e-4


def plan_of(layout=LAYOUT, labels=LABELS, *, seed=0, rank=0, ranks=1, **settings):
    pool = ImageSet(ArrayImages(np.broadcast_to(np.uint8(0), (len(labels), 32, 48, 3))), np.asarray(labels))
    return Plan(pool, layout, AugmentSettings(**settings), seed=seed, rank=rank, ranks=ranks)


def test_random_words_are_splitmix64():
    published = [6457827717110365317, 3203168211198807973, 9817491932198370423]
    assert random_words(np.array([1234567], np.uint64), [1, 2, 3]).tolist() == published


@given(st.integers(1, 3000), st.integers(0, 2**40), st.integers())
def test_each_epoch_is_a_permutation(size, epoch, seed):
    items = endless_shuffle(named_key(seed), epoch * size + np.arange(2 * size), size).reshape(2, size)
    assert (np.sort(items) == np.arange(size)).all()
    assert size < 12 or (items[0] != items[1]).any()


@pytest.mark.parametrize(("size", "orders"), [(2, 2), (3, 6), (5, 120)])
def test_every_order_is_equally_likely(size, orders):
    epochs = endless_shuffle(named_key(0), np.arange(12_000 * size), size).reshape(-1, size)
    counts = Counter(map(bytes, epochs))
    assert len(counts) == orders
    assert chisquare(list(counts.values())).pvalue > UNLIKELY


def test_a_large_shuffle_keeps_nothing_of_the_order():
    size = 50_000
    first, second = endless_shuffle(named_key(0), np.arange(2 * size), size).reshape(2, size)
    for a, b in [(np.arange(size), first), (first[:-1], first[1:]), (first, second)]:
        assert chi2_contingency(np.histogram2d(a, b, 30)[0]).pvalue > UNLIKELY


def test_a_shuffle_needs_no_memory_for_its_items():
    items = endless_shuffle(named_key(0), np.arange(1000), 10**15)
    assert len(set(items.tolist())) == 1000 and items.max() < 10**15


@given(st.integers(0, 2**32), st.integers(0, 9), st.booleans())
def test_a_step_does_not_depend_on_where_the_draw_began(first, offset, balance):
    plan = plan_of(balance_classes=balance)
    for many, one in zip(astuple(plan.draw(first, 10)), astuple(plan.draw(first + offset, 1)), strict=True):
        assert (many[offset] == one[0]).all()


@pytest.mark.parametrize("ranks", [2, 4])
def test_ranks_take_contiguous_shares_of_one_plan(ranks):
    whole = plan_of().draw(7, 3)
    shares = [plan_of(rank=rank, ranks=ranks).draw(7, 3) for rank in range(ranks)]
    by_view = [np.split(share.views, [4 // ranks, 16 // ranks], axis=1) for share in shares]
    assert (np.hstack([share[view] for view in range(3) for share in by_view]) == whole.views).all()
    for field in ("labels", "index", "pool_labels"):
        assert (np.hstack([getattr(share, field) for share in shares]) == getattr(whole, field)).all()


def test_both_streams_walk_through_their_images_each_epoch():
    steps = plan_of().draw(0, 25)
    labeled = steps.views["image"][:, :4]
    assert (np.sort(labeled.reshape(-1, 10)) == np.flatnonzero(LABELS >= 0)).all()
    assert (np.sort(steps.index.reshape(-1, 50)) == np.arange(50)).all()
    assert (steps.views["image"][:, 4:] == np.tile(steps.index, 2)).all()
    assert (steps.labels == LABELS[labeled]).all() and (steps.pool_labels == LABELS[steps.index]).all()


def test_methods_are_paired_and_seeds_are_not():
    base = plan_of().draw(0, 5).views
    supervised = plan_of(BatchLayout(4, ("weak",), 12, ())).draw(0, 5)
    many = plan_of(BatchLayout(4, ("weak", "weak"), 12, ("strong", "weak", "weak"))).draw(0, 5).views
    assert (supervised.views == base[:, :4]).all() and supervised.index.shape == (5, 0)
    assert (many[:, :4] == base[:, :4]).all() and (many[:, 8:20] == base[:, 16:]).all()
    assert (many[:, 20:32] == base[:, 4:16]).all()
    assert (many[:, 32:] != many[:, 20:32]).mean() > 0.9
    assert (plan_of(seed=1).draw(0, 5).views != base).mean() > 0.9


def test_a_stream_may_be_smaller_than_its_batch():
    steps = plan_of(BatchLayout(64, ("weak",), 0, ()), [1, -1, 0]).draw(3, 2)
    assert (steps.labels.sum(axis=1) == 32).all()


def test_balanced_batches_take_classes_and_their_images_equally_often():
    labels = np.random.default_rng(0).permutation([0] * 40 + [2] * 2 + [5] * 8 + [-1] * 9)
    steps = plan_of(BatchLayout(6, ("weak",), 0, ()), labels, balance_classes=True).draw(0, 20)
    assert (np.sort(steps.labels) == [0, 0, 2, 2, 5, 5]).all()
    uses = np.bincount(steps.views["image"].ravel(), minlength=len(labels))
    assert uses.tolist() == [{0: 1, 2: 20, 5: 5, -1: 0}[label] for label in labels]


def test_draws_are_uniform_and_independent():
    views = plan_of(BatchLayout(0, (), 500, ("strong",))).draw(0, 60).views.ravel()
    operation, magnitude = np.divmod(views["operations"] - 1, MAGNITUDES)
    draws = [
        (views["flip"], range(2)),
        (views["shift_x"], range(-6, 7)),
        (views["shift_y"], range(-4, 5)),
        (views["cutout_side"], range(17)),
        (views["cutout_x"] + views["cutout_side"] // 2, range(48)),
        (views["cutout_y"] + views["cutout_side"] // 2, range(32)),
        *[(operation[:, turn], range(len(NAMES))) for turn in range(3)],
        (magnitude[:, 0], range(MAGNITUDES)),
    ]
    for drawn, expected in draws:
        values, counts = np.unique(drawn, return_counts=True)
        assert values.tolist() == list(expected)
        assert chisquare(counts).pvalue > UNLIKELY
    correlation = np.corrcoef([drawn for drawn, _ in draws])
    assert np.abs(correlation - np.eye(len(draws))).max() < 0.025


def test_settings_turn_each_stage_off():
    views = plan_of(flip=False, shift=0, operations=(), cutout=0).draw(0, 9).views
    assert not any(views[field].any() for field in ("flip", "shift_x", "shift_y", "operations", "cutout_side"))
    plan = plan_of(operations=("solarize", "equalize"))
    kinds = plan.operations["kind"][plan.draw(0, 9).views["operations"]]
    assert set(kinds[:, :16].flat) == {Kind.IDENTITY}
    assert set(kinds[:, 16:].flat) == {Kind.SOLARIZE, Kind.EQUALIZE}


def test_the_plan_of_a_seed_never_changes():
    """A saved run goes on with the same views in every later release."""
    plans = [plan_of(), plan_of(balance_classes=True)]
    content = b"".join(plan.operations[plan.draw(1000, 4).views["operations"]].tobytes() for plan in plans)
    content += b"".join(plan.draw(1000, 4).views.tobytes() for plan in plans)
    assert hashlib.sha256(content).hexdigest()[:16] == "1afc995a4dc2ddb5"


@pytest.mark.parametrize(
    ("layout", "labels", "message"),
    [
        (LAYOUT, [-1, -1], "No training image has a label"),
        (BatchLayout(0, (), 4, ("weak",)), [], "no training images"),
        (BatchLayout(4, (), 0, ("weak",)), [0], "at least one view"),
    ],
)
def test_an_empty_stream_is_refused(layout, labels, message):
    with pytest.raises(InputError, match=message):
        plan_of(layout, labels)
