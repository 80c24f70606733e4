import importlib
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from skimage import io, measure

import monai_fgbg as ours
from monai_fgbg.index import blocks
from tests.helpers import backends, blobs, dress, layouts, seeds, shapes


def assert_equals_skimage(table, label, image=None, intensity=("mean",)):
    names = ["label", "area", "centroid", "bbox"] + [f"intensity_{name}" for name in intensity if image is not None]
    if image is not None:
        image = (image[0] if len(image) == 1 else np.moveaxis(image, 0, -1)).astype(np.float64)
    expected = measure.regionprops_table(label.astype(np.int64), image, names)
    pd.testing.assert_frame_equal(pd.DataFrame(table), pd.DataFrame(expected), rtol=1e-10, atol=1e-12)


@given(shapes(2, 3, 30), st.integers(0, 3), backends, layouts, st.sampled_from(["uint8", "int64", "float32"]), seeds)
def test_equals_skimage(shape, channels, backend, layout, dtype, seed):
    label = (blobs(shape, seed, classes=9)[1] * 7).astype(dtype)
    image = np.random.default_rng(seed).random((channels, *shape), np.float32) if channels else None
    table = ours.region_table(dress(label, backend, layout), dress(image, backend, layout) if channels else None)
    assert_equals_skimage(table, label[0], image)


@given(shapes(2, 3, 14), st.sampled_from([None, 1, 2]), layouts, seeds)
def test_components_equal_skimage(shape, connectivity, layout, seed):
    shape = np.add(shape, 1)  # scikit-image numbers in another order if an axis has length 1
    label = np.random.default_rng(seed).choice([0, 0, 1, 70_000 if seed % 2 else 0], (1, *shape))
    table = ours.RegionTable(connected=True, connectivity=connectivity)(dress(label, "torch", layout))
    assert_equals_skimage(table, measure.label(label[0], connectivity=connectivity))


def test_huge_ids_cost_no_memory():
    label = np.zeros((1, 64, 64), np.int32)
    label[0, :3, :2], label[0, 9, 9] = 2**31 - 1, 5
    tracemalloc.start()
    table = ours.RegionTabled("label")({"label": label})["label_region_table"]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (table["label"].tolist(), table["area"].tolist()) == ([5, 2**31 - 1], [1, 6])
    assert peak < 1e6


def test_memory_with_many_small_cells():
    rows, columns = np.ogrid[:1000, :800]
    label = (rows // 5 * 200 + columns // 4 + 1).astype(np.int32)[None]
    image = label.astype(np.float32)
    tracemalloc.start()
    table = ours.region_table(label, image)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_array_equal(table["intensity_mean"], np.arange(1, 40_001))
    assert peak <= 2 * label.nbytes


def test_means_accumulate_in_float64():
    table = ours.region_table(np.ones((1, 1, 5000), np.uint8), np.full((1, 1, 5000), 2049, np.float16))
    assert table["intensity_mean"].tolist() == [2048]


@pytest.mark.parametrize("connected", [False, True])
@pytest.mark.parametrize("value", [0.5, -1, np.nan, np.inf])
def test_bad_ids(value, connected):
    with pytest.raises(ValueError, match=f"whole, nonnegative region ids, but has {value:g}"):
        ours.region_table(torch.tensor([[[0, 1, value]]]), connected=connected)


def test_a_missing_channel_axis_is_refused():
    with pytest.raises(ValueError, match="EnsureChannelFirstd"):
        ours.region_table(np.ones((8, 8)))


def test_real_nuclei(real_data):
    label, image = (io.imread(real_data / "nuclei" / name) for name in ("mask2d.tif", "img2d.tif"))
    table = ours.region_table(label[None], image[None])
    assert len(table["label"]) == 125
    assert_equals_skimage(table, label, image[None])


@pytest.fixture(params=["host", "device", "device in blocks"])
def place(request, monkeypatch):
    """The path for a GPU, on CPU tensors. It returns the sizes of what was brought to the host."""
    module, transfers = importlib.import_module("monai_fgbg.index.region_table"), []
    if request.param != "host":
        monkeypatch.setattr(blocks, "numpy_if_on_host", lambda tensor: tensor)
        monkeypatch.setattr(module, "is_on_device", lambda _: True)
        monkeypatch.setattr(module, "DEVICE_BLOCK_VOXELS", 700 if "blocks" in request.param else 1 << 24)
        to_host = torch.Tensor.numpy
        monkeypatch.setattr(torch.Tensor, "numpy", lambda tensor: transfers.append(tensor.numel()) or to_host(tensor))
    return transfers


statistics = st.lists(st.sampled_from(["mean", "min", "max", "std"]), min_size=1, unique=True)


@given(shapes(2, 3, 30), st.integers(1, 2), statistics, st.sampled_from(["uint8", "int16", "float32"]), seeds)
def test_more_statistics_equal_skimage(place, shape, channels, intensity, dtype, seed):
    label = blobs(shape, seed, classes=9)[1] * 7
    image = (200 * np.random.default_rng(seed).random((channels, *shape))).astype(dtype)
    place.clear()
    table = ours.region_table(torch.tensor(label), torch.tensor(image), intensity=intensity)
    assert sum(place) <= sum(map(len, table.values()))
    if label.any():
        assert_equals_skimage(table, label[0], image, intensity)


def test_a_small_spread_around_a_large_mean(place):
    label = (blobs((150, 150))[1] > 0).astype(np.uint8)
    image = 1e9 + np.random.default_rng(0).random(label.shape)
    case = {"label": torch.tensor(label), "image": torch.tensor(image)}
    table = ours.RegionTabled("label", "image", connected=True, intensity="std")(case)["label_region_table"]
    expected = measure.regionprops_table(measure.label(label[0]), image[0], ["intensity_std"])
    np.testing.assert_allclose(table["intensity_std"], expected["intensity_std"], rtol=1e-5)


def test_nan_stays_in_its_region(place):
    label, image = torch.tensor([[[1, 1, 2, 0, 1]]]), torch.tensor([[[1, torch.nan, 3, torch.nan, 5]]])
    table = ours.region_table(label, image, intensity=["min", "max", "std"])
    np.testing.assert_equal(list(table.values())[-3:], [[np.nan, 3], [np.nan, 3], [np.nan, 0]])


def test_bad_statistics_and_ids(place):
    with pytest.raises(ValueError, match="any of.*median"):
        ours.RegionTable(intensity="median")
    with pytest.raises(ValueError, match="needs an image"):
        ours.region_table(torch.ones(1, 2, 2), intensity="max")
    with pytest.raises(ValueError, match=r"has 0\.99999994"):
        ours.region_table(torch.tensor([[[0, 0.99999994]]]))
