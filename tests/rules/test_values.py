"""Values that a step of arithmetic would turn into nonsense."""

import monai.transforms as mt
import numpy as np
import pytest

import monai_fgbg as ours
from tests.helpers import KEYS, refused
from tests.helpers.rules import LOAD, WAYS, assert_quiet, assert_refused, organ_case, organs, saved

pytestmark = pytest.mark.usefixtures("any_size")
CROP = mt.RandSpatialCropd(KEYS, 4)
MEASURING = {
    "normalize": lambda: [mt.NormalizeIntensityd("image")],
    "min and max": lambda: [mt.ScaleIntensityd("image")],
    "after the crop": lambda: [CROP, mt.NormalizeIntensityd("image")],
    "a rare gamma": lambda: [CROP, mt.RandAdjustContrastd("image", 1e-9)],
}


def case_with(value, folder):
    image = organs()[0]
    image[0, 0, 0] = value
    return organ_case(folder) | saved(folder, image=image)


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("name", MEASURING)
def test_one_voxel_that_is_not_finite(name, value, tmp_path):
    case, steps = case_with(value, tmp_path), MEASURING[name]()
    assert_refused("not-finite", [LOAD, *steps], case, "image.nii.gz", "SignalFillEmptyd")
    assert_quiet([LOAD, mt.SignalFillEmptyd("image"), *steps], case)


@pytest.mark.parametrize("way", WAYS)
def test_each_way_of_running_a_chain(way, tmp_path):
    with refused("not-finite"):
        WAYS[way]([LOAD, *MEASURING["after the crop"]()], case_with(np.nan, tmp_path), tmp_path / "cache")


def test_a_volume_that_is_cut_in_its_file(tmp_path):
    with refused("not-finite"):
        ours.accelerate([ours.ToVolumed(KEYS), *MEASURING["after the crop"]()])(case_with(np.nan, tmp_path))


def test_steps_that_keep_a_nan_in_its_place(tmp_path):
    steps = [LOAD, mt.NormalizeIntensityd("image", 0.0, 2.0), mt.ScaleIntensityRanged("image", 0, 9, 0, 1)]
    assert assert_quiet(steps, case_with(np.nan, tmp_path))["image"].isnan().sum() == 1


def test_a_window_clips_an_infinity(tmp_path):
    steps = [LOAD, mt.ScaleIntensityRanged("image", 0, 99, 0, 1, True), *MEASURING["after the crop"]()]
    assert assert_quiet(steps, case_with(np.inf, tmp_path))["image"].isfinite().all()


def test_integers_that_a_shift_wraps_around(tmp_path):
    case = organ_case(tmp_path) | saved(tmp_path, image=organs()[0].astype(np.uint8))
    load = mt.LoadImaged(KEYS, ensure_channel_first=True, dtype=None)
    assert_refused("wrapped-integers", [load, mt.ShiftIntensityd("image", 60)], case, "uint8", "float32")
    assert_refused("wrapped-integers", [load, CROP, mt.RandShiftIntensityd("image", 5, prob=1e-9)], case, "adds -5")
    assert_quiet([load, mt.ShiftIntensityd("image", 15)], case)
    assert_quiet([LOAD, mt.ShiftIntensityd("image", 60)], case)
