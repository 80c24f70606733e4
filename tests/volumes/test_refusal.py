"""No dictionary transform of MONAI hands a Volume on, with its work undone and no word."""

import inspect
import warnings

import monai.transforms as mt
import numpy as np
import pytest
import torch
from monai.data import MetaTensor

import monai_fgbg as ours
from tests.helpers import AFFINE, blobs, one_warning, warnings_are

ARGUMENTS = {
    "keys": "image",
    **dict.fromkeys(["source_key", "label_key", "w_key", "key_dst", "mask_key"], "image"),
    **dict.fromkeys(["spatial_size", "roi_size", "patch_size", "spatial_border", "k", "num_samples", "repeats"], 3),
    **dict.fromkeys(["offset", "offsets", "factor", "factors", "gamma", "sigma", "zoom", "angle", "threshold"], 0.5),
    **{"a_min": 0, "a_max": 2, "prob": 1, "axcodes": "RAS", "pixdim": 0.5, "dtype": torch.float16, "device": "meta"},
}
NAMES = [name for name, kind in vars(mt).items() if name.endswith("d") and inspect.isclass(kind)]


def test_every_transform_that_changes_a_tensor_refuses_a_volume_or_warns():
    image = MetaTensor(blobs((8, 8, 8))[0], affine=torch.tensor(AFFINE))
    tried, silent = [], []
    for name in sorted(set(NAMES) - {"SaveImaged", "WriteFileMappingd", "DataStatsd"}):
        parameters = inspect.signature(getattr(mt, name)).parameters
        options = {argument: value for argument, value in ARGUMENTS.items() if argument in parameters}
        try:
            with warnings_are("ignore"):
                after = getattr(mt, name)(**options)({"image": image.clone()})["image"]
        except Exception:
            continue  # it needs other arguments
        if type(after) is MetaTensor and after.dtype == image.dtype and after.is_cpu and torch.equal(after, image):
            continue
        tried.append(name)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                result = getattr(mt, name)(**options)({"image": ours.Volume(image)})["image"]
            except Exception:
                continue
        is_undone = isinstance(result, ours.Volume) and result.dtype is image.dtype
        if is_undone and not any("Volume" in str(each.message) for each in caught):
            silent.append(name)
    assert len(tried) > 50
    assert silent == []


@pytest.mark.parametrize("kind", [mt.EnsureTyped, mt.ToTensord, mt.CastToTyped])
@pytest.mark.parametrize("dtype", [torch.float16, torch.uint8, torch.float64])
def test_a_dtype_is_applied_without_loading(kind, dtype):
    image = MetaTensor(torch.arange(16.0).reshape(1, 4, 4) / 3)
    with warnings_are("error"):
        volume = kind("image", dtype=dtype)({"image": ours.Volume(image)})["image"]
    assert isinstance(volume, ours.Volume) and volume.dtype is dtype
    assert torch.equal(volume.load(), kind("image", dtype=dtype)({"image": image})["image"])


@pytest.mark.parametrize("second", [mt.ToNumpyd("image"), mt.EnsureTyped("image", dtype=torch.float32)])
def test_a_conversion_that_no_volume_can_stand_for_loads_it(second):
    image = torch.arange(16.0).reshape(1, 4, 4) / 3
    chain = mt.Compose([mt.CastToTyped("image", torch.uint8), second])
    with one_warning("loads all", "after the crop"):
        found = chain({"image": ours.Volume(image)})["image"]
    np.testing.assert_array_equal(found, chain({"image": image})["image"])


def test_a_conversion_that_the_patches_get_anyway_is_quiet():
    case = {"image": ours.Volume(np.ones((1, 4, 4), np.float32))}
    with warnings_are("error"):
        converted = mt.Compose([mt.EnsureTyped("image", dtype=torch.float32), mt.ToTensord("image")])(case)
    assert converted["image"] is case["image"]


def test_the_shape_is_the_same_for_every_caller():
    names = {"__name__": "monai.transforms.anything", "volume": ours.Volume(np.ones((1, 4, 5)))}
    assert eval("volume.shape", names) == (1, 4, 5)


@pytest.mark.parametrize("lazy", [False, True])
def test_orientation_that_would_take_the_identity(lazy):
    volume = ours.Volume(MetaTensor(np.ones((1, 4, 4, 4)), affine=torch.tensor(AFFINE)))
    with warnings_are("ignore"), pytest.raises(TypeError, match="after the crop"):
        mt.Orientation("RAS", labels=None, lazy=lazy)(volume)
