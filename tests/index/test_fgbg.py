import tracemalloc

import monai.transforms as mt
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from monai.data import MetaTensor, set_track_meta
from parameterized import parameterized

import monai_fgbg as ours
from monai_fgbg.index.blocks import pack
from tests.helpers import assert_same, backends, blobs, dress, layouts, seeds, shapes

DTYPES = ["bool", "uint8", "int8", "int16", "int64", "float16", "float32", "float64"]


@given(shapes(), st.integers(1, 3), st.sampled_from(DTYPES), backends, layouts, layouts, st.integers(0, 2), seeds)
def test_equals_monai(any_block_size, shape, channels, dtype, backend, layout, image_layout, image_channels, seed):
    random = np.random.default_rng(seed)
    values = (random.random((channels, *shape)) < random.random()) * random.integers(1, 4, (channels, *shape))
    label = dress(values.astype(dtype), backend, layout)
    image = None
    if image_channels:
        voxels = random.normal(0, 3, (image_channels, *shape)).astype(random.choice(["float32", "int16"]))
        image = dress(voxels, backend, image_layout)
    threshold = float(random.choice([0, -0.5, 1.5]))
    oracle_label = label.int() if dtype == "uint8" and backend != "numpy" else label  # MONAI is wrong on those
    expected = mt.FgBgToIndices(threshold)(oracle_label, image)

    assert_same(ours.FgBgToIndices(threshold)(label, image), expected)
    for index, dense in zip(ours.map_binary_to_indices(label, image, threshold, compact=True), expected):
        np.testing.assert_array_equal(np.asarray(index), np.asarray(dense))
        assert index.spatial_shape == shape


@parameterized.expand(["c", "fortran", "strided"])
def test_large_volume_equals_monai(layout):
    image, label = blobs((131, 203, 257))
    label[:, 40:80] = 0
    image[:, 50:70] = 1
    expected = mt.utils.map_binary_to_indices(label, image)
    inputs = dress(label, "numpy", layout), dress(image, "numpy", layout)
    assert_same(ours.map_binary_to_indices(*inputs), expected)
    for index, dense in zip(ours.map_binary_to_indices(*inputs, compact=True), expected):
        np.testing.assert_array_equal(np.asarray(index), dense)


def test_torch_uint8_background():
    fg, bg = ours.map_binary_to_indices(torch.tensor([[[0, 1, 1], [1, 0, 1]]], dtype=torch.uint8))
    assert (fg.tolist(), bg.tolist()) == ([1, 2, 3, 5], [0, 4])


def test_torch_code_path_equals_monai(any_block_size):
    """NumPy has no bfloat16, so this runs on the CPU what CUDA tensors run."""
    image, label = (torch.from_numpy(array).bfloat16() for array in blobs((9, 11, 13)))
    expected = mt.utils.map_binary_to_indices(label, image, 0.25)
    assert_same(ours.map_binary_to_indices(label, image, 0.25), expected)
    assert_same(ours.map_binary_to_indices(label, image.float().numpy(), 0.25), expected)
    assert_same(ours.map_binary_to_indices(label.float(), image, 0.25), expected)
    assert_same(ours.map_classes_to_indices(label, 3, image), mt.utils.map_classes_to_indices(label, 3, image))


@parameterized.expand([1, 8, 13, 64])
def test_bits_packed_by_torch_equal_numpy(length):
    mask = np.random.default_rng(length).random(length) < 0.5
    np.testing.assert_array_equal(pack(torch.from_numpy(mask)), np.packbits(mask))


def test_plain_tensors_while_metadata_is_off():
    label = dress(blobs((8, 8))[1], "meta")
    set_track_meta(False)
    assert_same(ours.map_binary_to_indices(label), mt.utils.map_binary_to_indices(label))


@parameterized.expand(["numpy", "torch"])
def test_output_shape(backend):
    label = dress(blobs((6, 10))[1], backend)
    assert_same(ours.FgBgToIndices(output_shape=(6, 10))(label), mt.FgBgToIndices(output_shape=(6, 10))(label))
    assert tuple(ours.FgBgToIndices(output_shape=(6, 10))(label * 0)[0].shape) == (0, 2)
    with pytest.raises(ValueError, match="too small"):
        ours.FgBgToIndices(output_shape=(2, 2))(label)


@pytest.mark.parametrize("compact", [False, True])
def test_nan_names_key_and_file(any_block_size, compact):
    label = MetaTensor(torch.zeros(1, 32, 32), meta={"filename_or_obj": "case7.nii"})
    label[0, 30, 3] = torch.nan
    with pytest.raises(ValueError, match="'seg' of case7.nii holds NaN"):
        ours.FgBgToIndicesd("seg", compact=compact)({"seg": label})
    fg, bg = ours.map_binary_to_indices(label, ignore_values=[float("nan")], compact=compact)
    assert (len(fg), len(bg)) == (0, 1023)


@pytest.mark.parametrize("dtype", [torch.int8, torch.float32, torch.bfloat16])
def test_ignore_values(any_block_size, dtype):
    values = np.random.default_rng(0).integers(-1, 4, (1, 12, 11))
    fg, bg = ours.map_binary_to_indices(torch.tensor(values).to(dtype), ignore_values=[-1, 3])
    np.testing.assert_array_equal(fg, np.flatnonzero(np.isin(values, [1, 2])))
    np.testing.assert_array_equal(bg, np.flatnonzero(values == 0))


def test_ignored_value_outside_the_dtype_matches_nothing():
    fg, _ = ours.map_binary_to_indices(torch.tensor([[255, 0]], dtype=torch.uint8), ignore_values=[-1])
    assert fg.tolist() == [0]


def test_label_channels_with_ignored_values():
    label = np.array([[1, 0, 0, -1, 0], [0, 1, -1, 0, 0]])
    as_lists = lambda **options: [part.tolist() for part in ours.map_binary_to_indices(label, **options)]  # noqa: E731
    assert as_lists(label_channels=[0], ignore_values=[-1]) == [[0], [1, 2, 4]]
    assert as_lists(label_channels=[0, 1], ignore_values=[-1]) == [[0, 1], [4]]
    with pytest.raises(ValueError, match="has 2 channel"):
        as_lists(label_channels=[2])


def test_bad_inputs():
    with pytest.raises(ValueError, match=r"\(4, 5\).*\(5, 4\)"):
        ours.map_binary_to_indices(np.zeros((1, 5, 4)), np.zeros((1, 4, 5)))
    with pytest.raises(ValueError, match="EnsureChannelFirstd"):
        ours.map_binary_to_indices(np.zeros(5))
    with pytest.raises(TypeError, match="LoadImaged"):
        ours.FgBgToIndicesd("label")({"label": "case.nii.gz"})
    with pytest.raises(KeyError, match="image_key='ct'"):
        ours.FgBgToIndicesd("label", image_key="ct")({"label": np.zeros((1, 4))})


def test_memory_in_the_worst_case():
    """Noise leaves no row empty or full."""
    image, label = np.random.default_rng(0).random((2, 1, 256, 256, 128), np.float32)
    label = (label < 0.5).astype(np.float32)
    tracemalloc.start()
    indices = ours.map_binary_to_indices(label, image, 0.1, compact=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak <= 0.5 * label.size
    assert all(index.nbytes * 8 <= 1.05 * label.size for index in indices)


@pytest.mark.slow
def test_real_lesion_label(real_data):
    label = mt.LoadImage(ensure_channel_first=True)(real_data / "ms_lesions/patient01_native_label.nii.gz")
    compact = ours.map_binary_to_indices(label, compact=True)
    for index, dense in zip(compact, mt.utils.map_binary_to_indices(label.numpy())):
        np.testing.assert_array_equal(index[::997], dense[::997])
        assert len(index) == len(dense)
    assert 100 * sum(index.nbytes for index in compact) <= 8 * label.numel()
