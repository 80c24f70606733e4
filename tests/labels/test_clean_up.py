"""The three clean-up steps beside MONAI's."""

import monai.transforms as mt
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from monai.data import MetaTensor

from monai_fgbg._core.arrays import to_numpy
from monai_fgbg._core.checks import UnsupportedError
from monai_fgbg._core.compiled import on_plain_torch
from monai_fgbg.labels import steps
from tests.helpers import backends, dress, layouts, needs_cuda, seeds, shapes
from tests.helpers.labels import label_map, one_hot

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:.*pixdim", "ignore:Only one label")

OURS = {
    mt.KeepLargestConnectedComponent: steps.keep_largest_connected_component,
    mt.FillHoles: steps.fill_holes,
    mt.RemoveSmallObjects: steps.remove_small_objects,
}
applied_labels = st.none() | st.lists(st.integers(0, 3), min_size=1, max_size=3)


@st.composite
def labels(draw, kinds=("map", "binary", "one-hot", "overlapping")):
    shape, seed, kind = draw(shapes(2, 3, 13)), draw(seeds), draw(st.sampled_from(kinds))
    label = label_map(shape, seed)
    array = {
        "map": label[None],
        "binary": label[None] > 1,
        "one-hot": one_hot(label),
        "overlapping": np.stack([label_map(shape, seed + number) > 1 for number in range(4)]),
    }[kind]
    return dress(array.astype(draw(st.sampled_from(["u1", "f4"]))), draw(backends), draw(layouts))


def assert_as_monai(step, given, expected=None):
    before = to_numpy(given).copy()
    found = OURS[type(step)](step, given)
    np.testing.assert_array_equal(to_numpy(given), before)
    if expected is None:
        expected = step(before if isinstance(given, np.ndarray) else given.clone())
    np.testing.assert_array_equal(to_numpy(found), to_numpy(expected))
    assert type(found) is type(given) and found.dtype == given.dtype
    if isinstance(given, MetaTensor):
        assert found.affine.equal(given.affine) and found.meta is not given.meta


@given(labels(), applied_labels, st.booleans(), st.sampled_from([None, 1, 2]), st.integers(1, 3))
def test_largest_components(label, applied, independent, connectivity, count):
    assert_as_monai(mt.KeepLargestConnectedComponent(applied, None, independent, connectivity, count), label)


@pytest.mark.parametrize("layout", ["c", "fortran"])
@pytest.mark.parametrize("count", [1, 5])
def test_ties_between_many_components_fall_as_in_monai(layout, count):
    label = np.zeros((1, 18, 20, 22), np.uint8)
    label[:, ::2, ::2, ::2] = np.random.default_rng(0).integers(0, 3, (1, 9, 10, 11))
    assert_as_monai(mt.KeepLargestConnectedComponent(num_components=count), dress(label, "numpy", layout))


@given(labels(), applied_labels, st.sampled_from([None, 1, 2, 3]))
def test_holes(label, applied, connectivity):
    assert_as_monai(mt.FillHoles(applied, connectivity), label)


@pytest.mark.parametrize("numbers", [(1, 2, 3), (3, 2, 1), (8, 1, 300), (-2, 1000, 16)])
def test_nested_classes_are_filled_in_monais_order(numbers):
    label = np.zeros((1, 13, 13, 13), np.float32)
    for depth, number in enumerate([numbers[0], 0, numbers[1], numbers[2]], 1):
        label[:, depth:-depth, depth:-depth, depth:-depth] = number
    label[0, 6, 6, 6] = 0
    assert_as_monai(mt.FillHoles(), label)
    label[0, 1, 6, 6] = 0
    assert_as_monai(mt.FillHoles(), label)
    assert_as_monai(mt.KeepLargestConnectedComponent(), label)


small_objects = st.integers(0, 12), st.integers(1, 3)


@given(labels(("binary", "one-hot", "overlapping")), *small_objects, st.booleans(), st.sampled_from([None, 0.7]))
def test_small_objects_in_masks(label, size, connectivity, independent, pixdim):
    assert_as_monai(mt.RemoveSmallObjects(size, connectivity, independent, pixdim is not None, pixdim), label)


@given(labels(("map",)), *small_objects, st.booleans())
def test_small_objects_go_from_a_map_as_from_the_mask_of_each_class(label, size, connectivity, independent):
    step, array, expected = mt.RemoveSmallObjects(size, connectivity, independent), to_numpy(label), None
    if independent:
        expected = sum(number * step(array == number) for number in range(1, 4))
    assert_as_monai(step, label, expected)


@pytest.mark.parametrize("step", [kind() for kind in OURS], ids=lambda step: type(step).__name__)
@pytest.mark.parametrize("dtype", [torch.bool, torch.float16, torch.int64])
def test_other_dtypes_and_no_numba(step, dtype):
    label = torch.from_numpy(np.random.default_rng(0).random((1, 40, 40)) < 0.55).to(dtype)
    with on_plain_torch():
        assert_as_monai(step, label)


@needs_cuda
@pytest.mark.parametrize("step", [kind() for kind in OURS], ids=lambda step: type(step).__name__)
def test_labels_on_a_gpu_come_back_there(step):
    label = MetaTensor(np.random.default_rng(0).random((1, 40, 40)) < 0.55).float()
    found = OURS[type(step)](step, label.cuda())
    assert found.is_cuda and found.cpu().equal(step(label))


@pytest.mark.parametrize(
    ("step", "label", "reason"),
    [
        (mt.KeepLargestConnectedComponent(), np.full((1, 3, 3), 0.5), "whole numbers"),
        (mt.KeepLargestConnectedComponent(is_onehot=False), np.ones((2, 3, 3)), "several channels"),
        (mt.KeepLargestConnectedComponent(connectivity=3), np.ones((1, 3, 3)), "connectivity"),
        (mt.KeepLargestConnectedComponent(2), np.ones((2, 3, 3)), "channel that is absent"),
        (mt.FillHoles(), np.full((1, 3, 3), np.nan), "whole numbers"),
        (mt.FillHoles(), -np.ones((2, 3, 3)), "negative"),
        (mt.FillHoles(), np.ones((1, 3)), "neither 2D nor 3D"),
        (mt.RemoveSmallObjects(), np.ones((1, 0, 3)), "empty"),
    ],
)
def test_what_is_left_to_monai_has_a_reason(step, label, reason):
    with pytest.raises(UnsupportedError, match=reason):
        OURS[type(step)](step, label)
