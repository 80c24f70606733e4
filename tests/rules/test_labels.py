"""Chains that run in MONAI, and damage or misread a label."""

import monai.transforms as mt
import nibabel
import numpy as np
import pytest
import torch
from skimage.data import shepp_logan_phantom

import monai_fgbg as ours
from monai_fgbg.compiler.checks import voxels_of
from monai_fgbg.rules.voxels import Content
from tests.helpers import KEYS, assert_same, refused
from tests.helpers.rules import LOAD, MODES, WAYS, assert_quiet, assert_refused, organ_case, organs, saved

pytestmark = pytest.mark.usefixtures("any_size")
CROP = mt.RandSpatialCropd(KEYS, 12)
BLENDING = {
    "spacing": lambda: [mt.Spacingd(KEYS, 1.7)],
    "area": lambda: [mt.Resized(KEYS, (9, 9, 9))],
    "the size that it had before the crop": lambda: [CROP, mt.Resized(KEYS, (24, 26, 20))],
    "a crop of any size": lambda: [mt.RandSpatialCropd(KEYS, 12, random_size=True), mt.Resized(KEYS, [12] * 3)],
    "a crop that the case does not fill": lambda: [mt.RandSpatialCropd(KEYS, 22), mt.Resized(KEYS, [22] * 3)],
    "a crop that may not be chosen": lambda: [
        mt.OneOf([CROP, mt.RandFlipd(KEYS)], (1, 1e-9)),
        mt.Resized(KEYS, [12] * 3),
    ],
    "the spacing that it had": lambda: [CROP, mt.RandRotate90d(KEYS, 1e-9, 1, (0, 2)), mt.Spacingd(KEYS, (2, 2, 3))],
    "anti-aliasing": lambda: [mt.Resized(KEYS, (9, 9, 9), mode="nearest", anti_aliasing=True)],
    "rare rotation": lambda: [CROP, mt.RandRotated(KEYS, 0.5, prob=1e-9)],
    "zoom": lambda: [CROP, mt.RandZoomd(KEYS, 1e-9)],
    "choice": lambda: [CROP, mt.OneOf([mt.RandFlipd(KEYS), mt.RandAffined(KEYS, prob=1)], (1, 1e-9))],
    "spline": lambda: [CROP, mt.RandAffined(KEYS, prob=1e-9, mode=(3, 1))],
    "unfolded": lambda: [CROP, mt.RandGridDistortiond(KEYS, prob=1e-9)],
    "copy": lambda: [
        CROP,
        mt.CopyItemsd("label", names="y"),
        mt.RandZoomd(["image", "label", "y"], mode=("area", "nearest", "area")),
    ],
    "after a function": lambda: [
        CROP,
        mt.Lambdad("label", lambda label: label * 2),
        mt.RandRotated(KEYS, 0.5, prob=1e-9),
    ],
}


@pytest.mark.parametrize("name", BLENDING)
def test_classes_that_are_blended(name, tmp_path):
    assert_refused("blended-classes", [LOAD, *BLENDING[name]()], organ_case(tmp_path), "a map of the classes ")


@pytest.mark.parametrize("steps", ["spacing", "rare rotation"])
@pytest.mark.parametrize("way", WAYS)
def test_each_way_of_running_a_chain(way, steps, tmp_path):
    steps, case = [LOAD, *BLENDING[steps]()], organ_case(tmp_path)
    with refused("blended-classes", "label.nii.gz", "mode=('bilinear', 'nearest')"):
        WAYS[way](steps, case, tmp_path / "cache")
    assert WAYS[way](steps, case, tmp_path / "cache", allow="blended-classes")["label"].any()


def test_what_is_allowed_is_monais_result(tmp_path):
    steps, case = [LOAD, mt.Spacingd(KEYS, 1.7)], organ_case(tmp_path)
    assert_same(assert_refused("blended-classes", steps, case), mt.Compose(steps)(case))


def test_the_name_of_a_key_is_no_evidence(tmp_path):
    image, label = organs()
    case, keys = saved(tmp_path, label_image=image, y=label), ["label_image", "y"]
    load = mt.LoadImaged(keys, ensure_channel_first=True)
    assert_refused("blended-classes", [load, mt.Spacingd(keys, 1.7)], case, "'y' of")
    assert_quiet([load, mt.Spacingd(keys, 1.7, mode=MODES)], case)


def test_refused_cases_are_counted_and_named(tmp_path):
    cases = [organ_case(tmp_path / str(at), (1, 2) if at % 3 else (1,)) for at in range(8)]
    with pytest.raises(ValueError, match=r"5 of 8") as caught:
        list(ours.PatchLoader(cases, [LOAD, mt.Spacingd(KEYS, 1.7), CROP], progress=False))
    assert cases[1]["label"] in str(caught.value) and cases[2]["label"] in str(caught.value)


@pytest.mark.parametrize(
    "reader",
    [
        mt.CastToTyped("label", np.uint8),
        mt.AsDiscreted("label", to_onehot=2),
        mt.EnsureTyped("label", dtype=torch.long),
    ],
)
@pytest.mark.parametrize("blending", ["spacing", "rare rotation"])
def test_a_blended_mask_that_is_cut_off(blending, reader, tmp_path):
    case, steps = organ_case(tmp_path, [1]), [LOAD, *BLENDING[blending]()]
    with refused("truncated-mask", "threshold=0.5"):
        ours.accelerate([*steps, reader])(case)
    assert_quiet([*steps, mt.AsDiscreted("label", threshold=0.5), reader], case)


@pytest.mark.parametrize(
    ("rule", "reader"),
    [
        ("fractional-classes", mt.AsDiscreted("label", to_onehot=4)),
        ("truncated-classes", mt.CastToTyped("label", np.uint8)),
    ],
)
@pytest.mark.parametrize("between", [[], [CROP]], ids=["in the front", "after the crop"])
def test_a_label_that_is_stored_with_a_slope(between, rule, reader, tmp_path):
    case, label = organ_case(tmp_path), organs()[1]
    nifti = nibabel.Nifti1Image((label * 1000).astype(np.int16), nibabel.load(case["label"]).affine)
    nifti.header.set_slope_inter(0.00099998, 0)
    nibabel.save(nifti, case["label"])
    assert_refused(rule, [LOAD, *between, reader], case, "0.9999", "torchrounding")
    assert_quiet([LOAD, mt.AsDiscreted("label", rounding="torchrounding"), *between, reader], case)


@pytest.mark.parametrize("way", WAYS)
def test_ids_that_merge_as_they_load(way, tmp_path):
    image, label = organs()
    case = saved(tmp_path, image=image * 1e6, label=np.where(label, label.astype(np.int32) + 2**24, 0).astype(np.int32))
    with refused("merged-ids", "label.nii.gz", "dtype=None"):
        WAYS[way]([LOAD, CROP], case, tmp_path / "cache")
    exact = [mt.LoadImaged(key, dtype=dtype, ensure_channel_first=True) for key, dtype in zip(KEYS, ("float32", None))]
    assert len(WAYS[way](exact, case, tmp_path / "cache")["label"].unique()) == 4


def test_classes_that_a_cast_wraps_around(tmp_path):
    assert_refused(
        "truncated-classes", [LOAD, mt.CastToTyped("label", np.uint8)], organ_case(tmp_path, (1, 300)), "300"
    )


@pytest.mark.parametrize(
    "steps", [[mt.Spacingd(KEYS, 1.7, mode=MODES)], [CROP, mt.RandRotated(KEYS, 0.5, prob=1, mode=MODES)]]
)
def test_a_lazy_chain_keeps_to_nearest_neighbor(steps, tmp_path):
    case, chain = organ_case(tmp_path), mt.Compose([LOAD, *steps], lazy=True).set_random_state(0)
    fast = ours.accelerate(chain)
    assert chain(case)["label"].frac().any() and chain.overrides is None
    expected = mt.Compose([LOAD, *steps], lazy=True, overrides={"label": {"mode": "nearest"}}).set_random_state(0)(case)
    assert all(torch.equal(value, expected[key]) for key, value in fast.set_random_state(0)(case).items())
    assert "corrected: it keeps to mode='nearest'" in str(fast.report)


def test_the_numbering_of_brats(tmp_path):
    steps = [LOAD, mt.ConvertToMultiChannelBasedOnBratsClassesd("label")]
    assert_refused("brats-numbering", steps, organ_case(tmp_path), "2023")
    assert_quiet([LOAD, mt.MapLabelValued("label", [3], [4]), steps[1]], organ_case(tmp_path))
    assert_quiet(steps, organ_case(tmp_path, (1, 2)))


def test_a_first_channel_that_is_a_structure(tmp_path):
    image, label = organs()
    case = saved(tmp_path, image=image, label=np.stack([label == 1, label == 2], -1).astype(np.uint8))
    crop = mt.RandCropByPosNegLabeld(KEYS, "label", 8)
    assert_refused("first-channel", [LOAD, crop], case, "label_channels=[0, 1]")
    assert_quiet([LOAD, ours.RandCropByPosNegLabeld(KEYS, "label", 8, label_channels=[0, 1])], case)
    case = organ_case(tmp_path, (1, 2, 4))
    assert_quiet([LOAD, mt.AsDiscreted("label", to_onehot=5), mt.SpatialPadd(KEYS, 60), crop], case)
    assert_quiet([LOAD, mt.ConvertToMultiChannelBasedOnBratsClassesd("label"), crop], case)  # it lies in the second


INTENDED = {
    "a soft mask": ([1], [mt.Spacingd(KEYS, 1.7), CROP, mt.RandRotated(KEYS, 0.5, prob=1)]),
    "soft channels": ([1, 2], [mt.AsDiscreted("label", to_onehot=3), CROP, mt.RandRotated(KEYS, 0.5, prob=1)]),
    "padded channels": ([1, 2], [CROP, mt.AsDiscreted("label", to_onehot=3), mt.SpatialPadd(KEYS, 14)]),
    "all classes as one": ([1, 2], [mt.Spacingd(KEYS, 1.7), mt.AsDiscreted("label", threshold=0.5)]),
    "the spacing that it has": ([1, 2], [mt.Spacingd(KEYS, (2, 2, 3))]),
    "the size of the crop": ([1, 2], [CROP, mt.RandRotate90d(KEYS, 1), mt.Resized(KEYS, [12] * 3)]),
    "the size of a slice": (
        [1, 2],
        [mt.RandSpatialCropd(KEYS, (16, -1, 1)), mt.SqueezeDimd(KEYS, -1), mt.Resized(KEYS, (16, 26))],
    ),
    "the size of a padded crop": (
        [1, 2],
        [ours.RandSpatialCropd(KEYS, 22, pad_mode="edge"), mt.Resized(KEYS, [22] * 3)],
    ),
    "its longest side": ([1, 2], [mt.Resized(KEYS, 26, "longest")]),
    "voxels that are only repeated": ([1, 2], [CROP, mt.Resized(KEYS, (24, 12, 36))]),
    "a step that is off": ([1, 2], [CROP, mt.RandRotated(KEYS, 0.5, prob=0)]),
    "validation": ([1, 2], [mt.Orientationd("image", "LPS"), mt.Spacingd("image", 1.7)]),
}


@pytest.mark.parametrize("name", INTENDED)
def test_what_is_intended_runs_with_no_warning(name, tmp_path):
    chain, case = mt.Compose([LOAD, *INTENDED[name][1]]).set_random_state(0), organ_case(tmp_path, INTENDED[name][0])
    assert torch.allclose(assert_quiet(chain, case)["label"], chain(case)["label"], atol=1e-4)


def test_a_drawn_image_has_a_way_out():
    case = {"image": (shepp_logan_phantom()[None] * 255).round()}
    assert assert_refused("blended-classes", [mt.Resized("image", (50, 50))], case)["image"].shape == (1, 50, 50)


@pytest.mark.slow
def test_real_images_and_labels_are_told_apart(real_data):
    files = sorted(real_data.glob("abdomen_ct/*.gz")) + sorted(real_data.glob("hippocampus/**/*.gz"))[::4]
    assert len(files) > 2
    for file in files:
        image = mt.LoadImage(ensure_channel_first=True)(file)
        is_label = "label" in str(file.relative_to(real_data))
        for values in [image] if is_label else [image, image.clamp(-57, 164).round(), image.clamp(0, 80).round()]:
            assert (voxels_of(None, values).content is Content.CLASSES) == is_label, file
