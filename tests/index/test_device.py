"""The scans that run on a GPU, here on CPU tensors."""

import monai.transforms as mt
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import monai_fgbg as ours
from monai_fgbg.index import blocks, classes, fgbg
from tests.helpers import assert_same, blobs, dress, layouts, seeds, shapes, warnings_are

dtypes = st.sampled_from(["float32", "float16", "uint8", "int64"])


@pytest.fixture(autouse=True, params=[1 << 19, 2500], ids=["one block", "many blocks"])
def tensors_count_as_on_a_device(request, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_VOXELS", request.param)
    monkeypatch.setattr(blocks, "numpy_if_on_host", lambda tensor: tensor)
    for module in (classes, fgbg):
        monkeypatch.setattr(module, "is_on_device", lambda _: True)


def inputs(shape, seed, dtype, layout, noisy):
    image, label = blobs(shape, seed)
    label[0, : shape[0] // 2] = 1
    label = np.where(image > 1, 2, label) if noisy else label
    return dress(label.astype(dtype), "torch", layout), dress(image, "torch", layout) if seed % 2 else None


@given(shapes(1, 3, 30), seeds, dtypes, layouts, st.booleans())
def test_foreground_and_background(shape, seed, dtype, layout, noisy):
    label, image = inputs(shape, seed, dtype, layout, noisy)
    expected = mt.utils.map_binary_to_indices(label.float(), image, -1)
    assert_same(ours.map_binary_to_indices(label, image, -1), expected)
    compact = ours.map_binary_to_indices(label, image, -1, compact=True)
    assert [index[:].tolist() for index in compact] == [flat.tolist() for flat in expected]


@given(shapes(1, 3, 30), seeds, dtypes, layouts, st.booleans(), st.sampled_from([2, 4, 300, "one-hot"]))
def test_classes(shape, seed, dtype, layout, noisy, count):
    label, image = inputs(shape, seed, dtype, layout, noisy)
    if count == "one-hot":
        label, count = torch.cat([label == value for value in range(3)]).to(label.dtype), None
    expected = mt.utils.map_classes_to_indices(label.float(), count, image, -1)
    with warnings_are("ignore"):
        assert_same(ours.map_classes_to_indices(label, count, image, -1, allow="stray-classes"), expected)
        compact = ours.map_classes_to_indices(label, count, image, -1, allow="stray-classes", compact=True)
    assert [index[:].tolist() for index in compact] == [flat.tolist() for flat in expected]


@pytest.mark.parametrize("compact", [False, True])
def test_odd_values(compact):
    label = torch.tensor([[0, 1, -1, 255.0, 999, 1]])
    with pytest.warns(UserWarning, match="255, 999"):
        found = ours.map_classes_to_indices(label, 2, ignore_values=[-1], compact=compact)
    assert [index[:].tolist() for index in found] == [[0], [1, 5]]
    label[0, 2] = torch.nan
    for scan in (ours.FgBgToIndices(compact=compact), ours.ClassesToIndices(8, compact=compact)):
        with pytest.raises(ValueError, match="NaN"):
            scan(label)
