"""Chains that run, in MONAI too, and damage a label."""

import monai.transforms as mt
import pytest
import torch
from monai.data import MetaTensor

import monai_fgbg as ours
from tests.helpers import AFFINE, KEYS, assert_close, one_warning, two_channel_case, warnings_are

CROP, MODES = mt.RandSpatialCropd(KEYS, 10), ("bilinear", "nearest")


def case():
    return two_channel_case((16, 16, 16))


def test_a_label_that_is_blended():
    chain = mt.Compose([CROP, mt.RandRotated(KEYS, 0.5, prob=1)]).set_random_state(0)
    with one_warning("mixes its classes", "RandRotated", "mode=('bilinear', 'nearest')"):
        assert_close(ours.accelerate(chain)(case()), chain(case()))


def test_a_step_for_the_image_and_another_for_the_label():
    with one_warning("draws of their own", "'image' and 'label'"):
        ours.accelerate([CROP, mt.RandFlipd("image", 0.5), mt.RandFlipd("label", 0.5)])


@pytest.mark.parametrize(
    "step", [mt.SpatialPadd(KEYS, 14), mt.RandRotated(KEYS, (0.5, 0.6), prob=1, mode=MODES, padding_mode="zeros")]
)
def test_a_one_hot_label_that_is_padded(step):
    with one_warning("is one-hot", "Encode it after"):
        ours.accelerate([CROP, mt.AsDiscreted("label", to_onehot=3), step])(case())


@pytest.mark.parametrize("resample_once", [False, True])
@pytest.mark.parametrize(
    "steps",
    [
        [mt.RandAffined(KEYS, (8, 8, 8), 1, 0.2, mode=MODES)],
        [mt.Rand3DElasticd(KEYS, (1, 2), (1, 2), prob=1, mode=MODES), mt.RandSpatialCropd(KEYS, 6)],
    ],
)
def test_keys_on_two_grids(steps, resample_once):
    coarse = MetaTensor(case()["image"].as_tensor()[:, ::2, ::2, ::2], affine=torch.tensor(AFFINE * [2, 2, 2, 1]))
    with one_warning("will not line up", "ResampleToMatchd"):
        fast = ours.accelerate(steps, resample_once=resample_once, allow="misaligned-keys")
        fast({"image": coarse, "label": case()["label"]})


@pytest.mark.parametrize(
    "steps",
    [
        [mt.RandRotated(KEYS, 0.5, prob=1, mode=MODES), mt.SpatialPadd(KEYS, 14), mt.AsDiscreted("label", to_onehot=3)],
        [mt.RandRotated(KEYS, 0.5, prob=1), mt.AsDiscreted("label", threshold=0.5)],
        [mt.CopyItemsd("image", names="view"), mt.RandFlipd("view", 0.5), mt.RandFlipd(KEYS, 0.5)],
    ],
)
def test_correct_chains_are_quiet(steps):
    with warnings_are("error"):
        assert ours.accelerate([CROP, *steps])(case())["label"].frac().count_nonzero() == 0
