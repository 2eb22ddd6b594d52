import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from aatmatch_fast.config.data import DataSettings
from aatmatch_fast.data import choose_labeled, from_arrays, hide_labels, split_text
from aatmatch_fast.errors import InputError
from tests.data.samples import load, noise, write


def pool(labels, **options):
    return from_arrays(np.stack([noise(row) for row in range(len(labels))]), labels, **options)


def choose(dataset, seed=0, **settings):
    return choose_labeled(dataset, DataSettings(**settings), seed)


@given(st.lists(st.integers(1, 12), min_size=2, max_size=6), st.data())
def test_the_draw_is_as_even_as_the_classes_allow(sizes, data):
    dataset = pool([-1, *np.repeat(np.arange(len(sizes)), sizes)])
    total = data.draw(st.integers(len(sizes), sum(sizes)))
    labeled = choose(dataset, labels=total)
    counts = np.bincount(dataset.train.labels[labeled])
    assert labeled.tolist() == sorted(set(labeled.tolist()))
    assert counts.sum() == total
    assert ((counts >= counts.max() - 1) | (counts == sizes)).all()


def test_the_seed_decides_and_more_labels_only_add():
    dataset = pool([0, 1] * 50)
    first = choose(dataset, labels=10).tolist()
    assert first == choose(dataset, labels=10).tolist() != choose(dataset, seed=1, labels=10).tolist()
    assert set(first) < set(choose(dataset, labels=20).tolist())


def test_hiding():
    dataset = pool([0, -1, 1, 1])
    assert choose(dataset).tolist() == [0, 2, 3]
    assert hide_labels(dataset.train, np.array([0, 3])).labels.tolist() == [0, -1, -1, 1]
    assert dataset.train.labels.tolist() == [0, -1, 1, 1]


@pytest.mark.parametrize(("labels", "message"), [(4, "has only 3"), (2, "too few for 3 classes")])
def test_an_impossible_number(labels, message):
    with pytest.raises(InputError, match=message):
        choose(pool([0, 1, 2, -1]), labels=labels)


def test_a_saved_split_fits_its_own_pool_at_any_size(tmp_path):
    dataset, path = pool([0, 1] * 10), tmp_path / "split.json"
    labeled = choose(dataset, labels=4)
    path.write_text(split_text(dataset, labeled))
    assert choose(pool([0, 1] * 10, image_size=12), seed=9, split=str(path)).tolist() == labeled.tolist()
    with pytest.raises(InputError, match="other training images"):
        choose(pool([0, 1] * 11), split=str(path))
    with pytest.raises(InputError, match="lists 4 images"):
        choose(dataset, split=str(path), labels=6)


def test_published_indices_count_the_rows_that_were_left_out(tmp_path):
    files = {"a/0.png": b"broken", "a/1.png": noise(1), "b/2.png": noise(2), "b/3.png": noise(3)}
    dataset = load(write(tmp_path, files))
    np.save(tmp_path / "split.npy", [2, 1])
    labeled = choose(dataset, split=str(tmp_path / "split.npy"))
    assert [dataset.train.images.name(row) for row in labeled] == ["a/1.png", "b/2.png"]


@pytest.mark.parametrize(
    ("indices", "message"),
    [
        ([0, 4], "image 4"),
        ([0, -1], "image -1"),
        ([0, 1, 1], "more than once"),
        ([0, 1, 2], "has no label"),
        ([1, 3], "no image of 0"),
        ([0.0, 1.0], "whole numbers"),
        ([[0, 1]], "one list"),
    ],
)
def test_wrong_indices(tmp_path, indices, message):
    np.save(tmp_path / "split.npy", indices)
    with pytest.raises(InputError, match=message):
        choose(pool([0, 1, -1, 1]), split=str(tmp_path / "split.npy"))
