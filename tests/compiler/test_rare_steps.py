"""The arguments of the smooth fields, the median, and scaling and padding by extremes."""

import monai.transforms as mt
import numpy as np
import pytest
import torch

import monai_fgbg as ours
from tests.helpers import KEYS, assert_close, one_warning, two_channel_case

SIZE = (10, 12, 9)


def deform(size=SIZE, **options):
    return mt.RandSmoothDeformd(KEYS, size, (3, 4, 2), prob=0.7, **{"def_range": (-0.1, 0.3)} | options)


STEPS = {
    "nearest deformation": deform,
    "padded deformation": lambda: deform(pad=1, field_mode=("trilinear", "nearest"), grid_padding_mode="reflection"),
    "aligned deformation": lambda: deform(
        grid_mode=("bilinear", "nearest"),
        grid_align_corners=True,
        grid_padding_mode="zeros",
        field_mode="trilinear",
        align_corners=True,
    ),
    "deformation to a size": lambda: deform(size=(7, 16, 6)),
    "exponents for two keys": lambda: mt.RandSmoothFieldAdjustContrastd(
        KEYS, SIZE, (2, 2, 3), mode=("nearest", "area"), prob=0.8
    ),
    "padded factors": lambda: mt.RandSmoothFieldAdjustIntensityd("image", SIZE, (2, 2, 3), 2, prob=0.8, gamma=3),
    "median": lambda: mt.MedianSmoothd(KEYS, 2),
    "unit range": lambda: mt.ScaleIntensityd(KEYS),
    "no lower end": lambda: mt.ScaleIntensityd("image", None, 5),
    "constant": lambda: mt.Compose(
        [mt.ScaleIntensityRanged("image", 98, 99, 3, 4, True), mt.ScaleIntensityd("image", 2, 5)]
    ),
    "border": lambda: mt.BorderPadd(KEYS, (1, 0, 2, 3, 0, 0), "maximum"),
    "pad or crop": lambda: mt.ResizeWithPadOrCropd(KEYS, (13, 7, 12), ("minimum", "constant")),
    "divisible": lambda: mt.DivisiblePadd(KEYS, 8, "minimum", "end"),
}


@pytest.mark.filterwarnings("error::monai_fgbg.FgBgWarning")
@pytest.mark.parametrize("name", STEPS)
def test_they_are_folded_with_monais_values(name):
    label = torch.float32 if "exponents" in name else np.uint8
    steps = [mt.RandSpatialCropd(KEYS, SIZE), mt.CastToTyped("label", label), STEPS[name](), mt.RandFlipd(KEYS, 0.5)]
    fast, case = ours.accelerate(chain := mt.Compose(steps).set_random_state(0)), two_channel_case((14, 15, 13))
    for _ in range(4):
        assert_close(fast(case), chain(case))
    assert {line.status for line in fast.report.lines if not line.is_added} == {"folded"}


def test_a_deformation_before_a_label_cropper_stays_monais():
    chain = mt.Compose([deform(), mt.RandCropByPosNegLabeld(KEYS, "label", 4, num_samples=16)]).set_random_state(0)
    with one_warning("whole volumes"):
        fast = ours.accelerate(chain)
    with one_warning("RandSmoothDeformd runs as it is", "moves every center"):
        assert_close(fast(two_channel_case(SIZE)), chain(two_channel_case(SIZE)))


@pytest.mark.filterwarnings("ignore::monai_fgbg.FgBgWarning")
@pytest.mark.parametrize("name", [name for name in STEPS if name != "deformation to a size"])
def test_a_loaders_batches_do_not_depend_on_its_threads(name):
    def batches(threads):
        steps = [mt.RandSpatialCropSamplesd(KEYS, SIZE, 2), STEPS[name](), mt.RandShiftIntensityd("image", 1, prob=0.5)]
        cases = [two_channel_case((14, 15, 13))] * 4
        loader = ours.PatchLoader(cases, steps, 2, seed=0, progress=False, num_threads=threads)
        return [batch["image"].as_tensor() for batch in loader]

    torch.testing.assert_close(batches(1), batches(3), atol=0, rtol=0)
