import monai.transforms as mt
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import monai_fgbg as ours
from tests.helpers import assert_same, backends, blobs, dress, layouts, seeds, shapes, warnings_are


@given(
    shapes(),
    st.sampled_from(["uint8", "int16", "int64", "float32", "one_hot"]),
    backends,
    layouts,
    st.booleans(),
    st.sampled_from([None, 1, 3, 40]),
    seeds,
)
def test_equals_monai(any_block_size, shape, dtype, backend, layout, masked, cap, seed):
    image, values = blobs(shape, seed, classes=4)
    values = values == np.arange(4).reshape(-1, *[1] * len(shape)) if dtype == "one_hot" else values.astype(dtype)
    label, image = dress(values, backend, layout), dress(image, backend) if masked else None
    expected = mt.ClassesToIndices(6, -0.5, max_samples_per_class=cap)(label, image)
    assert_same(ours.ClassesToIndices(6, -0.5, max_samples_per_class=cap)(label, image), expected)
    compact = ours.map_classes_to_indices(label, 6, image, -0.5, cap, compact=True)
    assert [index[:].tolist() for index in compact] == [dense.tolist() for dense in expected]


def test_runs_and_noise_in_one_volume():
    label = np.zeros((1, 90, 120, 130), np.uint16)
    label[0, :30] = np.random.default_rng(0).integers(0, 3, (30, 120, 130))
    label[0, 20:80, 10:50, 5:100] = 300
    expected = mt.utils.map_classes_to_indices(label, 302)
    assert_same(ours.map_classes_to_indices(label, 302), expected)
    compact = ours.map_classes_to_indices(label, 302, compact=True)
    assert max(index.nbytes for index in compact) * 8 <= 1.1 * label.size
    assert compact[17].nbytes <= 8


def test_output_shape():
    label = blobs((8, 9))[1]
    expected = mt.ClassesToIndices(3, output_shape=(8, 9))(label)
    assert_same(ours.ClassesToIndices(4, output_shape=(8, 9))(label), [*expected, np.empty((0, 2), np.int64)])


@pytest.mark.parametrize(("value", "cause"), [(255, "ignore_values"), (-1, "ignore_values"), (np.inf, "num_classes")])
def test_stray_values_warn_once(any_block_size, value, cause):
    label = blobs((16, 16))[1]
    label[0, ::3, 2] = value
    with pytest.warns(UserWarning, match=f"'seg'.*: {value:g}\\..*{cause}") as caught:
        result = ours.ClassesToIndicesd("seg", num_classes=3)({"seg": label})
    assert len(caught) == 1
    assert_same(result["seg_cls_indices"], mt.utils.map_classes_to_indices(label, 3))


def test_ignore_values_and_label_channels():
    label = np.array([[0, 1, 2, -1, 1], [1, 1, 0, 0, -1], [0, 0, 0, 1, 1]])
    with warnings_are("error"):
        numbers = ours.map_classes_to_indices(label, 3, label_channels=[0], ignore_values=[-1, 2])
        channels = ours.map_classes_to_indices(label, label_channels=[2, 1], ignore_values=[-1])
    assert [index.tolist() for index in numbers] == [[0], [1, 4], []]
    assert [index.tolist() for index in channels] == [[3, 4], [0, 1]]


def test_the_cap_keeps_only_the_diagonal_as_in_monai():
    capped = ours.map_classes_to_indices(np.zeros((1, 100, 100)), 1, max_samples_per_class=100)[0]
    np.testing.assert_array_equal(capped, np.arange(100) * 101)


def test_bad_labels():
    with pytest.raises(ValueError, match="NaN"):
        ours.map_classes_to_indices(torch.tensor([[0, torch.nan]]), 2)
    with pytest.raises(ValueError, match="NaN"):
        ours.map_classes_to_indices(torch.tensor([[0, torch.nan], [1, 0]]))
    with pytest.raises(ValueError, match="num_classes"):
        ours.map_classes_to_indices(np.zeros((1, 4)))


def test_real_ct(real_data):
    label = mt.LoadImage(ensure_channel_first=True)(real_data / "abdomen_ct/label.nii.gz")
    assert_same(ours.map_classes_to_indices(label, 118), mt.utils.map_classes_to_indices(label, 118))


def test_many_scattered_classes_beside_a_noisy_one(any_block_size):
    random = np.random.default_rng(0)
    label = np.repeat(random.integers(0, 70_000, (1, 30, 40)), 3, axis=2)
    label[0, 10:20, ::2] = label[0, 25, 7:9] = label[0, 2, :50] = 5
    found = ours.map_classes_to_indices(label, 70_000, compact=True)
    assert sum(map(len, found)) == label.size
    for value in np.unique(label):
        np.testing.assert_array_equal(found[value], np.flatnonzero(label == value))
