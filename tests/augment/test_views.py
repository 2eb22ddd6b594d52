import itertools

import numpy as np
import PIL
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from packaging.version import Version

from aatmatch_fast.augment import BatchLayout
from aatmatch_fast.augment.operations import operation_table
from aatmatch_fast.augment.plan import Plan
from aatmatch_fast.config.augment import AugmentSettings
from aatmatch_fast.ops.library import native
from aatmatch_fast.ops.views import OPERATION_RECORD, VIEW_RECORD, Kind, as_words, make_views
from tests.augment import pillow_views
from tests.augment.samples import NAMES, every_magnitude, pictures, pool_of
from tests.ops.checks import assert_out_of_range, spread_out, threads


def arguments(pixels, records, device):
    table = operation_table(NAMES, *pixels.shape[1:3])
    return torch.from_numpy(pixels).to(device), as_words(records).to(device), as_words(table).to(device)


def check_against_pillow(pixels, records, device, channels_last=False):
    views = make_views(*arguments(pixels, records, device), channels_last)
    assert views.is_contiguous(memory_format=torch.channels_last if channels_last else torch.contiguous_format)
    torch.testing.assert_close(views.cpu(), pillow_views.views(pixels, records, NAMES), rtol=0, atol=0)


def drawn(pixels, rows, seed=0, **options):
    layout = BatchLayout(1, ("weak",), rows, ("strong",))
    return Plan(pool_of(pixels), layout, AugmentSettings(**options), seed=seed).draw(0, 1).views[0]


@pytest.mark.parametrize("shape", [(32, 32, 3), (19, 45, 1)], ids=str)
@pytest.mark.parametrize("name", NAMES)
def test_each_operation_equals_pillow_at_every_magnitude(name, shape, device):
    check_against_pillow(pictures(40, *shape), every_magnitude(name, 40), device)


@pytest.mark.parametrize("name", ["autocontrast", *pillow_views.ENHANCERS])
def test_the_oracles_rounding_is_the_installed_pillows_or_one_level_from_it(name):
    given = pictures(40, 16, 16, 3), every_magnitude(name, 40), NAMES
    levels = (255 * (pillow_views.views(*given) - pillow_views.views(*given, stock=True))).abs().max().round()
    assert levels <= (Version(PIL.__version__) >= Version("13.1"))


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("shape", [(28, 28, 1), (32, 32, 3), (64, 64, 3), (65, 67, 1), (224, 224, 3)], ids=str)
def test_whole_views_equal_pillow(shape, channels_last, device):
    pixels = pictures(5, *shape)
    check_against_pillow(pixels, drawn(pixels, 30), device, channels_last)


@settings(max_examples=25)
@given(st.integers(1, 40), st.integers(1, 40), st.sampled_from([1, 3]), st.booleans(), st.integers(0, 2**32))
def test_any_size_equals_pillow(device, height, width, channels, channels_last, seed):
    pixels = pictures(3, height, width, channels, seed)
    check_against_pillow(pixels, drawn(pixels, 12, seed, shift=0.5, cutout=1), device, channels_last)


def test_every_shift_equals_pillow(device):
    shifts = list(itertools.product([0], [0, 1], range(-4, 5), range(-2, 3), [0], [0], [0], [0]))
    check_against_pillow(pictures(1, 3, 5), np.array(shifts, VIEW_RECORD), device)


@pytest.mark.parametrize("name", ["autocontrast", "equalize", "contrast"])
def test_images_of_one_or_two_levels_equal_pillow(name, device):
    pixels = np.zeros((6, 24, 24, 3), np.uint8)
    pixels[1], pixels[2], pixels[3, :12], pixels[4, 0, 0], pixels[5, 1:] = 255, 77, 255, 9, 200
    check_against_pillow(pixels, every_magnitude(name, 6)[:6], device)


def test_opcheck(device):
    pixels = pictures(4, 9, 11)
    for channels_last in (False, True):
        inputs = (*arguments(pixels, drawn(pixels, 5), device), channels_last)
        torch.library.opcheck(native.make_views.default, inputs)


def test_strided_inputs_and_an_empty_plan(device):
    pixels = pictures(4, 9, 11)
    images, plan, table = arguments(pixels, drawn(pixels, 5), device)
    strided = map(spread_out, (images, plan, table))
    assert torch.equal(make_views(*strided), make_views(images, plan, table))
    assert make_views(images, plan[:0], table).shape == (0, 3, 9, 11)


def test_threads_do_not_change_the_bits():
    pixels = pictures(8)
    inputs = arguments(pixels, drawn(pixels, 200), "cpu")
    with threads(1):
        alone = make_views(*inputs)
    with threads(3):
        assert torch.equal(make_views(*inputs), alone)


def make_with(device, field, value):
    plan, table = np.zeros(3, VIEW_RECORD), np.array([(Kind.POSTERIZE, 8, 0)], OPERATION_RECORD)
    (plan if field in VIEW_RECORD.names else table)[field][-1] = value
    images = torch.zeros(2, 9, 11, 3, dtype=torch.uint8)
    make_views(images.to(device), as_words(plan).to(device), as_words(table).to(device))


@pytest.mark.parametrize(
    ("field", "last_valid", "invalid"),
    [("image", 1, 2), ("shift_y", -8, -9), ("operations", 0, 1), ("amount", 8, 9)],
)
def test_a_plan_out_of_range_fails(field, last_valid, invalid, device):
    make_with(device, field, last_valid)
    assert_out_of_range(make_with, device, field, invalid)


@pytest.mark.parametrize(
    ("field", "value"),
    [("image", -1), ("shift_x", 11), ("shift_x", -(2**31)), ("operations", -1), ("kind", len(Kind)), ("kind", -1)],
)
def test_the_cpu_names_the_view_and_what_is_out_of_range(field, value):
    with pytest.raises(RuntimeError, match=rf"plan\[[02]\].*{field[:4]}.* is out of range"):
        make_with("cpu", field, value)


@given(st.lists(st.integers(-(2**31), 2**31 - 1), min_size=9, max_size=9))
def test_any_matrix_and_cutout_stay_inside_the_image(device, numbers):
    table = np.array([(Kind.AFFINE, 0, np.reshape(numbers[:6], (2, 3)))], OPERATION_RECORD)
    plan = np.array([(1, 0, 0, 0, 0, *numbers[6:])], VIEW_RECORD)
    images = torch.tensor([1, 2, 3], dtype=torch.uint8).reshape(3, 1, 1, 1).expand(3, 7, 9, 1)
    views = make_views(images.to(device), as_words(plan).to(device), as_words(table).to(device))
    assert set((views * 255).round().unique().tolist()) <= {0, 2, 128}


def test_wrong_arguments_are_named(device):
    images, plan, table = arguments(pictures(2, 9, 11), np.zeros(3, VIEW_RECORD), device)
    for inputs, message in [
        ((images.float(), plan, table), "images must be uint8"),
        ((images[..., :2], plan, table), "1 or 3"),
        ((images[:, :0], plan, table), "from 1 to 4096"),
        ((images[:, :1].expand(2, 4097, 11, 3), plan, table), "from 1 to 4096"),
        ((images, plan.long(), table), "plan must be int32"),
        ((images, plan[:, :4], table), "plan must have shape"),
        ((images, plan, table[0]), "operations must have shape"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            make_views(*inputs)
