import sys
import tracemalloc

import monai.data as md
import monai.transforms as mt
import nibabel
import numpy as np
import pytest
import torch
from monai.data import MetaTensor

import monai_fgbg as ours
from monai_fgbg.geometry.maps import with_rank
from tests.helpers import (
    AFFINE,
    INDEX_KEYS,
    KEYS,
    assert_same,
    blobs,
    one_warning,
    raises_inside_compose,
    small_case,
    unless_old_monai,
    warnings_are,
    write_cases,
)

MODES = {"mode": ("bilinear", "nearest")}
WARPS = {
    "RandAffined": lambda: mt.RandAffined(KEYS, None, 1, [0.4] * 3, [0.1] * 2, [2] * 2, [0.2] * 2, **MODES),
    "RandAffined to a size": lambda: mt.RandAffined(KEYS, 11, 0.5, [(0.1, 0.3)], **MODES),
    "Affined": lambda: mt.Affined(KEYS, 0.3, translate_params=(1, -2), scale_params=(1.2, 0.8), **MODES),
    "RandRotated": lambda: mt.RandRotated(KEYS, 0.4, 0.3, 0.2, prob=0.8, **MODES),
    "Rotated": lambda: mt.Rotated(KEYS, 0.3, keep_size=False, **MODES),
    "RandZoomd": lambda: mt.RandZoomd(KEYS, 1, (0.7, 0.8), (1.3, 1.4), mode=("bilinear", "nearest-exact")),
    "Zoomd": lambda: mt.Zoomd(KEYS, 1.3, ("bilinear", "nearest"), align_corners=(True, None), keep_size=False),
    "Spacingd": lambda: mt.Spacingd(KEYS, (1.7, 1.2, 2.2), **MODES),
    "Orientationd": lambda: mt.Orientationd(KEYS, "LPS", labels=None),
}
every_warp = pytest.mark.parametrize("name", WARPS)


def world_of(affine, shape):
    affine = with_rank(np.asarray(affine), len(shape))
    return np.tensordot(affine[:-1, :-1], np.indices(shape), 1) + affine[:-1, -1].reshape(-1, *[1] * len(shape))


def world_case(shape, affine=AFFINE):
    """The channels of the image are its world coordinates. The label is a cube in the middle, with two values."""
    label = np.zeros((1, *shape), np.float32)
    label[(0, *(slice(length // 2 - 2, length // 2 + 2) for length in shape))] = 5
    arrays = world_of(affine, shape).astype(np.float32), label
    return {key: MetaTensor(array, affine=torch.tensor(affine)) for key, array in zip(KEYS, arrays)}


def assert_true_affine(patch):
    np.testing.assert_allclose(patch, world_of(patch.affine, patch.shape[1:]), atol=2e-3)


def once(steps, **options):
    with warnings_are("error"):
        return ours.accelerate(mt.Compose(steps).set_random_state(0), resample_once=True, **options)


@pytest.mark.slow
@every_warp
@pytest.mark.parametrize("shape", [(44, 40), (44, 40, 42)], ids=["2d", "3d"])
@pytest.mark.parametrize("place", ["before", "after", "on volumes"])
def test_the_affine_is_true_and_the_corners_are_real(name, shape, place):
    if name == "RandAffined" and len(shape) == 2:
        warp = mt.RandAffined(KEYS, None, 1, 0.4, [0.1] * 2, [2] * 2, [0.2] * 2, **MODES)
    else:
        warp = WARPS[name]()
    crop = mt.RandCropByPosNegLabeld(KEYS, "label", 10, neg=0, num_samples=4)
    steps = {"before": [warp, crop], "after": [crop, warp], "on volumes": [ours.ToVolumed(KEYS), warp, crop]}[place]
    fast = once([*steps, mt.RandFlipd(KEYS, 0.5, 0)], strict=True)
    fixed_and_cached = place == "before" and not name.startswith("Rand")
    assert [line.status for line in fast.report.lines if line.name == type(warp).__name__] == [
        "cached" if fixed_and_cached else "folded"
    ]
    for sample in fast(world_case(shape)) if not fixed_and_cached else ():
        assert_true_affine(sample["image"])
        assert sample["label"].unique().tolist() == [0, 5]


@every_warp
def test_parameters_mean_what_they_do_in_monai(name):
    """From one seed, the middle of the patch is MONAI's, where that needs no padding."""

    def steps():
        warp = WARPS[name]()
        if "size" in name:
            warp.rand_affine.spatial_size = (11, 11, 11)  # MONAI fails on one number
            warp.rand_affine._cached_grid = None
        return [mt.RandSpatialCropSamplesd(KEYS, (20, 21, 18), 3, random_center=False), warp]

    case = world_case((30, 31, 32))
    for mine, theirs in zip(once(steps())(case), mt.Compose(steps()).set_random_state(0)(case), strict=True):
        assert (mine["image"].shape, mine["label"].dtype) == (theirs["image"].shape, theirs["label"].dtype)
        middle = (slice(None), *(slice(length // 2 - 3, length // 2 + 3) for length in mine["image"].shape[1:]))
        np.testing.assert_allclose(mine["image"][middle], theirs["image"][middle], atol=2e-3)


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("align", [False, pytest.param(True, marks=unless_old_monai("misplaces such a rotation"))])
def test_beyond_the_volume_it_pads_as_monai_does(padding, align):
    case = dict(zip(KEYS, map(MetaTensor, blobs((9, 12, 7)))))
    steps = [mt.RandRotated(KEYS, 0.7, 0.5, prob=1, padding_mode=padding, align_corners=align, **MODES)]
    steps += [mt.ShiftIntensityd("image", 3)]
    mine, theirs = once(steps)(case), mt.Compose(steps).set_random_state(0)(case)
    for key in KEYS:
        np.testing.assert_allclose(mine[key], theirs[key], atol=1e-4)


@pytest.mark.parametrize(
    "crop",
    [
        mt.RandCropByPosNegLabeld(KEYS, "label", 6, neg=0, num_samples=20),
        mt.RandCropByLabelClassesd(KEYS, "label", 6, [0, 1], 2, 20),
        mt.RandWeightedCropd(KEYS, "label", (6, 6, 6), 20),
        ours.RandCropByRegionsd(KEYS, "label", 6, neg=0, num_samples=20, jitter=1, keep_center=True),
    ],
    ids=lambda crop: type(crop).__name__,
)
@pytest.mark.parametrize(
    "warp",
    [mt.RandAffined(KEYS, None, 1, [1] * 3, None, [9] * 3, [(0.5, 1.5)] * 3, **MODES), mt.Spacingd(KEYS, 5, **MODES)],
    ids=["affine", "spacing"],
)
def test_a_positive_holds_even_a_single_voxel(crop, warp):
    case = world_case((30, 30, 30))
    case["label"].zero_()
    case["label"][0, 0, 29, 1] = case["label"][0, 14, 15, 17] = 1
    fast = once([ours.ToVolumed(KEYS), warp, crop])
    samples = [sample for _ in range(3) for sample in fast(case)]
    assert all(sample["label"].any() and sample["label"].shape == (1, 6, 6, 6) for sample in samples)


@pytest.mark.slow
def test_patches_at_a_new_spacing_come_straight_from_the_file(tmp_path):
    files = {key: str(tmp_path / f"{key}.nii") for key in KEYS}
    for key, array in zip(KEYS, blobs((150, 140, 60))):
        nibabel.save(nibabel.Nifti1Image((array[0] * 20).astype(np.int16), AFFINE), files[key])
    steps = [
        mt.Orientationd(KEYS, "RAS", labels=None),
        mt.Spacingd(KEYS, (1.7, 2.3, 3.1), **MODES),
        mt.ScaleIntensityRanged("image", -20, 20, 0, 1, clip=True),
        mt.SpatialPadd(KEYS, 12),
    ]
    whole = mt.Compose([mt.LoadImaged(KEYS, ensure_channel_first=True), *steps])(files)
    indexer = mt.FgBgToIndicesd("label", image_key="image", image_threshold=0.9)
    crop = mt.RandCropByPosNegLabeld(KEYS, "label", 12, num_samples=8, **INDEX_KEYS)
    fast = once([ours.ToVolumed(KEYS), *steps, indexer, crop], strict=True)
    for dataset in (md.CacheDataset([files], fast, progress=False), ours.PatchCacheDataset([files], fast, tmp_path)):
        fast.set_random_state(0)
        dataset[0]  # the same patches once before, so that no kernel is compiled during the measurement
        fast.set_random_state(0)
        tracemalloc.start()
        samples = dataset[0]
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 150 * 140 * 60 / 2
        for sample in samples:
            start = np.linalg.solve(whole["image"].affine, sample["image"].affine)[:3, 3]
            np.testing.assert_allclose(start, start.round(), atol=1e-6)
            window = (slice(None), *(slice(at, at + 12) for at in map(round, start.tolist())))
            np.testing.assert_allclose(sample["image"], whole["image"][window], atol=1e-4)
    background = fast(files, end=len(fast.transforms) - 1)["label_bg_indices"]
    image, label = (np.asarray(nibabel.load(files[key]).dataobj) for key in KEYS)
    np.testing.assert_array_equal(background, np.flatnonzero((label == 0) & (image > 16)))


@pytest.mark.parametrize("warp", [[], [WARPS["RandRotated"]()]], ids=["crop", "rotated"])
def test_keys_on_different_grids_are_cut_at_one_place(warp):
    coarse = np.array([[0, 0, -4.0, 15], [4, 0, 0, -30], [0, 5, 0, -5], [0, 0, 0, 1]])
    case = world_case((40, 40, 40)) | {"pet": world_case((28, 30, 20), coarse)["image"]}
    keys = [*KEYS, "pet"]
    rotate = [mt.RandRotated(keys, 0.5, prob=1, mode=["bilinear", "nearest", "bilinear"]) for _ in warp]
    for sample in once([mt.RandCropByPosNegLabeld(keys, "label", 8, neg=0, num_samples=3), *rotate])(case):
        assert_true_affine(sample["pet"])
        np.testing.assert_allclose(sample["pet"], sample["image"], atol=2e-3)


@pytest.mark.parametrize("warped", [False, True], ids=["padded", "padded and rotated"])
def test_a_pad_before_the_crop_keeps_different_grids_together(warped):
    coarse = np.array([[0, 0, -4.0, 55], [4, 0, 0, -60], [0, 5, 0, -45], [0, 0, 0, 1]])
    case = world_case((20, 22, 24)) | {"pet": world_case((50, 50, 50), coarse)["image"]}
    keys = [*KEYS, "pet"]
    rotate = [mt.RandRotated(keys, 0.5, prob=1, mode=["bilinear", "nearest", "bilinear"])] * warped
    crop = mt.RandCropByPosNegLabeld(keys, "label", 6, neg=0, num_samples=3)
    for sample in once([mt.SpatialPadd(keys, 26), *rotate, crop])(case):
        assert sample["label"].max() == 5
        assert_true_affine(sample["pet"])
        np.testing.assert_allclose(sample["pet"], sample["image"], atol=2e-3)


@pytest.mark.parametrize("front", [[], [ours.ToVolumed(KEYS), WARPS["Spacingd"]()]], ids=["arrays", "volumes"])
def test_inversion_returns_a_patch_to_its_place(front):
    case = world_case((30, 31, 32))
    crop = mt.RandCropByPosNegLabeld(KEYS, "label", 20, neg=0)
    fast = once([mt.Flipd(KEYS, 0), *front, crop, WARPS["RandAffined"]()])
    (sample,) = fast(case)
    predicted = mt.Invertd("pred", fast, "image", nearest_interp=False)(sample | {"pred": sample["image"].clone()})
    for restored in (fast.inverse(sample)["image"], predicted["pred"]):
        assert (restored.shape, restored.applied_operations) == (case["image"].shape, [])
        np.testing.assert_allclose(restored.affine, AFFINE, atol=1e-6)
        np.testing.assert_allclose(restored[:, 14:17, 14:17, 15:18], case["image"][:, 14:17, 14:17, 15:18], atol=2e-3)


def test_a_fixed_step_on_arrays_stays_cached_and_exact():
    steps = [WARPS["Spacingd"](), mt.RandCropByPosNegLabeld(KEYS, "label", 8, num_samples=4)]
    case = world_case((20, 20, 20))
    found = md.CacheDataset([case], once(steps), progress=False)[0]
    for mine, theirs in zip(found, mt.Compose(steps).set_random_state(0)(case), strict=True):
        assert_same(
            [mine["image"].as_tensor(), mine["image"].affine], [theirs["image"].as_tensor(), theirs["image"].affine]
        )


def test_a_lazy_chain_keeps_its_overrides():
    steps = [mt.RandSpatialCropd(KEYS, 20), mt.RandRotated(KEYS, 0.5, prob=1)]
    fast = ours.accelerate(mt.Compose(steps, lazy=True, overrides={"label": {"mode": "nearest"}}), resample_once=True)
    assert fast(world_case((24, 24, 24)))["label"].unique().tolist() == [0, 5]


def test_without_numba_it_says_so(monkeypatch):
    steps = [mt.RandSpatialCropd(KEYS, 8, random_center=False), mt.Rotated(KEYS, 0.3)]
    monkeypatch.setitem(sys.modules, "numba", None)
    monkeypatch.setattr(ours._core.warnings, "_check_counts", {})
    with one_warning("monai_fgbg[numba]"):
        assert_true_affine(once(steps)(world_case((20, 20, 20)))["image"])


def test_parameters_that_are_not_finite():
    with pytest.raises(RuntimeError) as error:
        once([mt.RandSpatialCropd(KEYS, 8), mt.Rotated(KEYS, np.nan)])(world_case((9, 9)))
    assert "not finite" in str(error.value.__cause__)


def test_overrides_reach_a_resize():
    steps = [mt.RandSpatialCropd(KEYS, 8), mt.Resized(KEYS, (13, 13), mode="bilinear")]
    chain = mt.Compose(steps, lazy=True, overrides={"label": {"mode": "nearest"}}).set_random_state(0)
    case = dict(zip(KEYS, map(MetaTensor, blobs((12, 12)))))
    assert ours.accelerate(chain, resample_once=True)(case)["label"].unique().tolist() == [0, 1, 2]


def test_a_window_comes_before_the_warp_after_it():
    image = torch.full((1, 8, 8), -9.0)
    image[:, 4:] = 9
    steps = [mt.ScaleIntensityRanged("image", 0, 1, 0, 1, clip=True), mt.Affined("image", translate_params=(0.25, 0))]
    assert once([mt.RandSpatialCropd("image", 8), *steps])({"image": image})["image"][0, 3, 3] == 0.25


def test_a_zoom_with_constant_padding_keeps_its_border():
    steps = [mt.RandSpatialCropd("image", 6), mt.Zoomd("image", 2, "trilinear", "constant", keep_size=False)]
    np.testing.assert_allclose(once(steps)({"image": torch.ones(1, 6, 6, 6)})["image"], np.ones((1, 12, 12, 12)), 1e-6)


def test_an_image_key_on_another_grid():
    coarse = world_case((10, 10, 10), AFFINE @ np.diag([2, 2, 2, 1]))
    crop = mt.RandCropByPosNegLabeld(KEYS, "label", 4, num_samples=8, image_key="image")
    with warnings_are("error"):
        samples = once([crop])({"image": coarse["image"], "label": world_case((19, 19, 19))["label"]})
    for sample in samples:
        np.testing.assert_allclose(sample["image"], world_of(sample["label"].affine, (4, 4, 4)), atol=2e-3)


@pytest.mark.parametrize("value", [0, np.nan])
def test_an_affine_without_a_spacing(value):
    image = MetaTensor(torch.ones(1, 6, 6, 6), torch.diag(torch.tensor([1, value, 1, 1])), {"filename_or_obj": "a.nii"})
    with raises_inside_compose(ValueError, "a.nii is singular or not finite"):
        once([ours.ToVolumed("image"), mt.Spacingd("image", 2), mt.RandSpatialCropd("image", 2)])({"image": image})


@pytest.mark.filterwarnings("ignore:.*passes over whole volumes")
@pytest.mark.parametrize("before", [False, True])
def test_an_elastic_warp_reads_real_anatomy(before):
    crop = mt.RandSpatialCropd(KEYS, 10, random_center=False)

    def patch(magnitude):
        warp = mt.Rand3DElasticd(KEYS, (2, 2), (magnitude, magnitude), prob=1, padding_mode="zeros", **MODES)
        fast = ours.accelerate([warp, crop] if before else [crop, warp], resample_once=True).set_random_state(0)
        return fast(world_case((30, 30, 30)))["image"]

    bent, straight = patch(12), patch(0)
    assert_true_affine(straight)
    assert 0.2 < (bent - straight).abs().max() < 6


@pytest.mark.parametrize("front", ["volumes", "integer volumes", "files"])
def test_fixed_steps_that_lose_nothing_give_monai_s_values(front, tmp_path):
    """A window cannot be deferred on integers, so there the volumes are loaded, with what was noted on them."""
    tones = [mt.ScaleIntensityRanged("image", -1, 1, 0, 1), mt.ShiftIntensityd("image", 1)]
    steps = [mt.Flipd(KEYS, 0), *tones, mt.ScaleIntensityd("image", None, None, 0.5), mt.SpatialPadd(KEYS, 21)]
    (files,) = write_cases(tmp_path, 1)
    dtype = np.int16 if front == "integer volumes" else np.float32
    loading = mt.LoadImaged(KEYS, dtype=dtype, ensure_channel_first=True)
    first = loading if front == "files" else ours.ToVolumed(KEYS, dtype=dtype)
    crop = mt.RandCropByPosNegLabeld(KEYS, "label", 8, neg=0, num_samples=4)
    whole = mt.Compose([loading, *steps])(files)
    with one_warning("loads whole volumes", "ScaleIntensityRanged") if dtype is np.int16 else warnings_are("error"):
        samples = once([first, *steps, crop])(files)
    for sample in samples:
        starts = (whole["image"].affine.inverse() @ sample["image"].affine)[:3, 3].round().int().tolist()
        box = (slice(None), *(slice(start, start + 8) for start in starts))
        assert sample["label"].any()
        for key in KEYS:
            np.testing.assert_allclose(sample[key], whole[key][box], atol=1e-5)


@pytest.mark.parametrize("step", [mt.Orientationd(KEYS, "LP", labels=None), mt.Spacingd(KEYS, 0.5, mode="nearest")])
def test_centers_follow_a_step_that_has_to_run_as_it_is(step):
    fast = once([mt.RandFlipd(KEYS, 1, 0), step, mt.RandCropByPosNegLabeld(KEYS, "label", 3, neg=0, num_samples=4)])
    md.set_track_meta(False)
    with one_warning("runs as it is", "set_track_meta"):
        assert [sample["label"][0, 1, 1].item() for sample in fast(small_case("torch"))] == [1] * 4
