"""Cases on which MONAI is silently wrong give its result, with a warning. Sound ones give none."""

import monai.transforms as mt
import nibabel
import numpy as np
import pytest
import tifffile
from PIL import Image

import monai_fgbg as ours
from monai_fgbg.preparation import scan
from tests.helpers import KEYS, assert_same, one_warning, refused, warnings_are
from tests.helpers.scans import AFFINES, write_case

LOAD = mt.LoadImaged(KEYS, ensure_channel_first=True)


@pytest.fixture(autouse=True, params=[0, 1 << 17], ids=["folded", "small"])
def smallest(request, monkeypatch):
    monkeypatch.setattr(scan, "SMALLEST", request.param)


def assert_warns(steps, case, *phrases):
    fast = ours.accelerate(steps)
    with one_warning(*phrases):
        found, _ = fast(case), fast(case)
    assert_same(found, mt.Compose(steps)(case))


def assert_silent(steps, case):
    with warnings_are("error"):
        assert ours.accelerate(steps)(case).keys() >= case.keys()


def rewrite(name, change, affine=None):
    image = nibabel.load(name)
    nibabel.save(
        nibabel.Nifti1Image(change(image.get_fdata("unchanged", "f4")), image.affine if affine is None else affine),
        name,
    )


@pytest.mark.parametrize(
    "make",
    [mt.NormalizeIntensityd, mt.ScaleIntensityd, lambda key: mt.ScaleIntensityRangePercentilesd(key, 1, 99, 0, 1)],
)
def test_a_nan_before_a_step_that_measures(make, tmp_path):
    case = write_case(tmp_path)
    assert_silent([LOAD, make("image")], case)
    rewrite(case["image"], lambda values: np.where(np.arange(values.size).reshape(values.shape) == 99, np.nan, values))
    assert_warns([LOAD, make("image")], case, "holds NaN", "image.nii.gz", "SignalFillEmptyd")
    assert_silent([LOAD, mt.NormalizeIntensityd("image", 0.0, 2.0)], case)


@pytest.mark.parametrize("channels", [None, 2])
def test_a_spatial_step_before_the_channel_axis(channels, tmp_path):
    case, load = write_case(tmp_path, channels=channels), mt.LoadImaged("image")
    assert_warns([load, mt.Spacingd("image", 2)], case, "for channels", "EnsureChannelFirstd")
    assert_silent([load, mt.EnsureChannelFirstd("image"), mt.Spacingd("image", 2)], case)


def test_a_new_spacing_for_a_file_that_states_none(tmp_path):
    np.save(name := tmp_path / "image.npy", np.ones((1, 8, 9, 10), np.float32))
    assert_warns([mt.LoadImaged("image"), mt.Spacingd("image", 2)], {"image": name}, "no voxel size", "image.npy")


def test_a_label_in_another_orientation_under_a_foreground_crop(tmp_path):
    case = write_case(tmp_path)
    rewrite(case["label"], lambda values: values[::-1], AFFINES["3 mm"] @ [[-1, 0, 0, 20], *np.eye(4)[1:]])
    steps = [mt.CropForegroundd(KEYS, "label"), mt.Resized(KEYS, (8, 8, 8), mode=("area", "nearest"))]
    with refused("misaligned-keys", "do not line up", "Orientationd"):
        ours.accelerate([LOAD, *steps])(case)
    assert_silent([LOAD, mt.Orientationd(KEYS, "RAS"), *steps], case)


def test_a_picture_with_a_label_that_has_its_rows_first(tmp_path):
    pixels = np.arange(64, dtype=np.uint8).reshape(8, 8)
    case = {"image": tmp_path / "image.png", "label": tmp_path / "label.npy"}
    Image.fromarray(pixels).save(case["image"])
    np.save(case["label"], pixels)
    tifffile.imwrite(tiff := tmp_path / "label.tif", pixels)
    assert_warns([mt.LoadImaged(KEYS)], case, "transposed", "reverse_indexing=False")
    with one_warning("transposed", "label.tif"):
        ours.accelerate([mt.LoadImaged("image"), ours.ToVolumed("label")])(case | {"label": tiff})
    assert_silent([mt.LoadImaged("image", reverse_indexing=False), mt.LoadImaged("label")], case)
    assert_silent([mt.LoadImaged(KEYS)], case | {"label": case["image"]})


def test_integers_that_a_shift_wraps_around(tmp_path):
    case, load = write_case(tmp_path, dtype="u1"), mt.LoadImaged(KEYS, ensure_channel_first=True, dtype=None)
    assert_warns([load, mt.ShiftIntensityd("image", 60)], case, "wrap around", "uint8", "float32")
    assert_silent([load, mt.ShiftIntensityd("image", 15)], case)
    with one_warning("wrap around", "float32"):
        ours.accelerate([load, mt.RandSpatialCropd(KEYS, 8), mt.RandShiftIntensityd("image", 60, prob=1)])(case)
