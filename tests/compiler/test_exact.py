"""By default, an accelerated chain gives what the original gives."""

import copy
import pickle
import subprocess
import sys

import monai.data as md
import monai.transforms as mt
import numpy as np
import pytest
import torch
from monai.bundle import ConfigParser
from monai.data import MetaTensor

import monai_fgbg as ours
from monai_fgbg.index import blocks, fgbg
from tests.helpers import (
    KEYS,
    ROOT,
    assert_close,
    assert_same,
    one_warning,
    preprocessing,
    raises_inside_compose,
    small_case,
    two_channel_case,
    warnings_are,
    write_cases,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class Double(mt.MapTransform):
    def __call__(self, data):
        data["image"] *= 2  # in place
        return data


def augmented(*front):
    crop = mt.RandCropByPosNegLabeld(KEYS, "label", 6, num_samples=3, image_key="image")
    tail = [
        mt.RandFlipd(KEYS, 0.5, 0),
        mt.Compose([mt.RandRotate90d(KEYS, 0.5)]),
        mt.RandShiftIntensityd("image", 1, prob=1),
    ]
    return mt.Compose([*front, mt.SpatialPadd(KEYS, 21), crop, *tail]).set_random_state(1)


def without_pixdim(samples):
    """MONAI's patches share one `pixdim`, so after a turn theirs is wrong. `PersistentDataset` converts arrays."""
    for sample in samples:
        del sample["foreground_start_coord"], sample["foreground_end_coord"]
        for key in KEYS:
            sample[key].meta.pop("pixdim", None)
    return samples


def test_the_original_is_left_as_it_is():
    chain = augmented()
    before = pickle.dumps(chain.transforms[1:])
    fast = ours.accelerate(chain).set_random_state(5)
    fast(small_case()), fast.report(small_case())
    assert pickle.dumps(chain.transforms[1:]) == before


def test_a_pickle_names_none_of_our_modules_and_goes_on_with_the_same_draws():
    fast = ours.accelerate(augmented(), fast_noise=True, allow="blended-classes").set_random_state(4)
    fast(small_case())
    twin = pickle.loads(pickled := pickle.dumps(fast))
    assert b"monai_fgbg." not in pickled and twin._options == fast._options
    for _ in range(3):
        assert_close(twin(small_case()), fast(small_case()))


@pytest.mark.parametrize(
    "twin", [lambda fast: fast, copy.deepcopy, lambda fast: pickle.loads(pickle.dumps(fast)), ours.accelerate]
)
def test_seeding_copying_and_nesting(twin):
    chain, fast = augmented(), twin(ours.accelerate(augmented()))
    assert_close(fast(small_case()), chain(small_case()))
    assert_close(*(each.set_random_state(9)(small_case()) for each in (fast, chain)))
    assert_close(*(mt.Compose([each, mt.RandFlipd(KEYS)]).set_random_state(2)(small_case()) for each in (fast, chain)))
    assert_close(
        ours.accelerate([fast]).set_random_state(3)(small_case()), mt.Compose([chain]).set_random_state(3)(small_case())
    )


def test_the_stages_can_be_seeded_in_a_chain_of_the_user():
    chain = mt.Compose(ours.accelerate(augmented()).transforms)
    first, again, other = (
        [each["image"].tolist() for each in chain.set_random_state(seed)(small_case())] for seed in (1, 1, 2)
    )
    assert first == again != other


@pytest.mark.parametrize("kind", ["CacheDataset", "PersistentDataset", "PatchCacheDataset"])
def test_the_front_is_cached(kind, tmp_path, monkeypatch):
    cases = write_cases(tmp_path, 2)
    fast = ours.accelerate(augmented(*preprocessing()))
    if kind == "CacheDataset":
        dataset = md.CacheDataset(cases, fast, progress=False)
    else:
        dataset = getattr(ours if "Patch" in kind else md, kind)(cases, fast, tmp_path / "cache")
    expected = augmented(*preprocessing()).set_random_state(4)(cases[1])
    with warnings_are("error"):
        dataset[1]
    for step in (mt.LoadImaged, mt.SpatialPadd, ours.FgBgToIndices, mt.RandFlipd, mt.RandShiftIntensityd):
        monkeypatch.setattr(step, "__call__", None)
    monkeypatch.setattr(ours.Volume, "load", None)
    fast.set_random_state(4)
    assert_close(without_pixdim(dataset[1]), without_pixdim(expected))


@pytest.mark.parametrize("context", [None, "fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_loaders(context):
    def batches(chain, start):
        torch.manual_seed(0)
        dataset = md.CacheDataset([small_case()] * 3, chain, progress=False)
        loader = md.DataLoader(dataset, num_workers=2 if start else 0, multiprocessing_context=start)
        return [sample for batch in loader for sample in md.decollate_batch(batch)]

    assert_close(batches(ours.accelerate(augmented()), context), batches(augmented(), context and "fork"))


def test_in_a_bundle():
    steps = [{"_target_": "RandSpatialCropd", "keys": KEYS, "roi_size": 4}, {"_target_": "RandFlipd", "keys": KEYS}]
    config = {
        "chain": {"_target_": "Compose", "transforms": steps},
        "fast": {"_target_": "monai_fgbg.accelerate", "chain": "@chain"},
    }
    parser = ConfigParser(config)
    assert_same(*(parser.get_parsed_content(name).set_random_state(0)(small_case()) for name in ("fast", "chain")))


def test_inversion():
    case = small_case(shape=(12, 32))
    fast = ours.accelerate([mt.Flipd(KEYS, 1), *augmented().transforms[:-1]])
    for sample in fast(case):
        predicted = mt.Invertd("pred", fast, orig_keys="image")(sample | {"pred": sample["image"].clone()})["pred"]
        for restored in (fast.inverse(sample)["image"], predicted):
            assert (restored.shape, restored.applied_operations) == ((1, 12, 32), [])
            assert torch.equal(restored[restored > 0], case["image"][restored > 0]) and restored.any()
            np.testing.assert_allclose(restored.affine, np.eye(4), atol=1e-9)


class MyCrop(mt.RandSpatialCropd):
    pass


@pytest.mark.parametrize(
    "steps",
    [
        [mt.RandSpatialCropd(KEYS, 32)],
        [mt.RandCropByPosNegLabeld(KEYS, "label", 8)],
        [MyCrop(KEYS, 8)],
        [mt.OneOf([mt.RandSpatialCropd(KEYS, 8)])],
        [ours.CropByROId(KEYS, [0, 0, 8, 8]), mt.RandFlipd(KEYS, 0)],
        [mt.RandFlipd(KEYS, 0)],
    ],
)
@pytest.mark.parametrize("lazy", [False, True])
def test_patches_never_alias_the_cache(steps, lazy):
    if lazy and len(steps) == 1 and isinstance(steps[0], mt.RandFlipd):
        return  # there is no patch
    fast = ours.accelerate(mt.Compose([*steps, Double(KEYS)], lazy=lazy))
    case = small_case()
    md.CacheDataset([case], fast, progress=False, copy_cache=False)[0]
    assert torch.equal(case["image"], small_case()["image"])


def test_array_chains():
    label = small_case()["label"]
    chain = mt.Compose([mt.RandCropByPosNegLabel(8, label, num_samples=4), mt.RandFlip(0.5)])
    fast = ours.accelerate(chain)
    assert type(fast.transforms[0]) is ours.RandCropByPosNegLabel
    assert_same(fast(small_case()["image"]), chain(small_case()["image"]))


@pytest.mark.parametrize(
    ("image", "phrase"),
    [
        (
            np.ones((1, 8, 8), np.int16),
            "ShiftIntensityd runs as it is, and is not folded, because its input is not float32",
        ),
        (
            np.ones((1, 8, 8, 8, 8), np.float32),
            "ShiftIntensityd runs as it is, and is not folded, because the kernels need two or three",
        ),
    ],
)
def test_input_that_cannot_be_folded_runs_as_it_is(image, phrase):
    chain = mt.Compose(
        [mt.RandSpatialCropd("image", 4), mt.ShiftIntensityd("image", 1.5), mt.RandGaussianNoised("image", 0)]
    )
    fast = ours.accelerate(chain)
    with one_warning(phrase):
        assert_same(fast({"image": image}), chain({"image": image}))


def test_a_patch_without_foreground_can_be_cut_to_nothing_and_padded():
    steps = [mt.RandSpatialCropd(KEYS, 4, random_center=False), mt.CropForegroundd(KEYS, "label")]
    chain = mt.Compose([*steps, mt.SpatialPadd(KEYS, 3)])
    with one_warning("SpatialPadd runs as it is", "its input is empty"):
        assert_same(ours.accelerate(chain, allow="empty-foreground")(small_case()), chain(small_case()))


def test_missing_keys():
    steps = [mt.RandCropByPosNegLabeld([*KEYS, "x"], "label", 4, image_key="ct", allow_missing_keys=True)]
    chain = mt.Compose([*steps, mt.RandFlipd(["x", "label"], 1, allow_missing_keys=True)])
    assert_same(ours.accelerate(chain, allow="separate-moves")(small_case()), chain(small_case()))
    with pytest.raises(RuntimeError) as error:
        ours.accelerate([*steps, mt.RandFlipd([*KEYS, "x"])])(small_case())
    assert "Key `x`" in str(error.value.__cause__)


def test_metadata_that_only_pickle_can_store():
    case = {"image": MetaTensor(torch.ones(1, 8, 8), meta={"reader": range(3)})}
    cached = md.CacheDataset([case], ours.accelerate([mt.RandSpatialCropd("image", 4)]), progress=False)
    assert pickle.loads(pickle.dumps(cached))[0]["image"].meta["reader"] == range(3)


def test_the_report(tmp_path):
    steps = [*augmented(*preprocessing()[:1]).transforms, mt.RandZoomd(KEYS, mode="bicubic"), Double("image")]
    fast = ours.accelerate(steps, strict=True)
    assert [(line.name, line.status) for line in fast.report.lines if line.name[0] != "("] == [
        ("LoadImaged", "cached"),
        *(
            (name, "folded")
            for name in ("SpatialPadd", "RandCropByPosNegLabeld", "RandFlipd", "RandRotate90d", "RandShiftIntensityd")
        ),
        ("RandZoomd", "run as it is"),
        ("Double", "run as it is"),
    ]
    assert "lack the mode 'bicubic'" in str(fast.report)
    steps[-2] = mt.Lambdad(KEYS, abs)
    fast = ours.accelerate(steps)
    timed = fast.report(write_cases(tmp_path, 1)[0])
    assert sum(line.milliseconds is not None for line in timed.lines) == len(fast.transforms)
    assert " ms" in str(timed)


@pytest.mark.parametrize(
    ("steps", "name"),
    [
        ([mt.RandGaussianNoised("image"), mt.RandSpatialCropd(KEYS, 4)], "RandGaussianNoised"),
        ([mt.RandAdjustContrastd("image"), mt.RandSpatialCropd(KEYS, 4)], "RandAdjustContrastd"),
        (
            [mt.RandRotated(KEYS, 1, mode="nearest"), mt.RandCropByPosNegLabeld(KEYS, "label", 4)],
            "RandCropByPosNegLabeld",
        ),
        ([dict, mt.RandSpatialCropd(KEYS, 4)], "dict"),
        ([mt.OneOf([mt.RandCropByPosNegLabeld(KEYS, "label", 4), MyCrop(KEYS, 4)])], "OneOf"),
    ],
)
def test_a_pass_over_the_whole_volume_is_named(steps, name):
    with one_warning("whole volumes", name):
        ours.accelerate(steps)
    with pytest.raises(ValueError, match=f"strict=True.*{name}: .*whole volume"):
        ours.accelerate(steps, strict=True)


def test_bad_input():
    with pytest.raises(TypeError, match="Compose or a list"):
        ours.accelerate("chain")


def test_a_window_gives_exact_ends():
    image = torch.tensor([-900.0, -175, 0, 41, 250, 900]).repeat(1, 6, 6, 1)
    steps = [mt.ScaleIntensityRanged("image", -175, 250, 0, 1, clip=True), mt.ScaleIntensityRanged("mask", 0, 41, 0, 1)]
    steps += [
        mt.CopyItemsd("image", names="normal"),
        mt.NormalizeIntensityd("normal", nonzero=True),
        mt.CastToTyped("mask", np.uint8),
    ]
    chain, case = (
        mt.Compose([mt.RandSpatialCropd(["image", "mask"], 6), *steps]),
        {"image": image, "mask": 41.0 * (image > 0)},
    )
    found, expected = ours.accelerate(chain)(case), chain(case)
    assert torch.equal(found["image"], expected["image"]) and found["mask"][0, 0, 0].tolist() == [0, 0, 0, 1, 1, 1]
    assert_close(found, expected)


def test_a_nested_step_that_works_in_place_leaves_the_source():
    inner = mt.Compose([mt.NormalizeIntensityd("image", channel_wise=True)])
    fast = ours.accelerate(mt.Compose([mt.RandSpatialCropSamplesd(KEYS, 8, 3), inner], map_items=False))
    case = small_case()
    assert [round(sample["image"].std(unbiased=False).item(), 3) for sample in fast(case)] == [1] * 3
    assert torch.equal(case["image"], small_case()["image"])


def test_a_pad_value_that_the_label_cannot_hold():
    fast = ours.accelerate([mt.SpatialPadd("label", 40, value=-1), mt.RandSpatialCropd("label", 36)])
    with raises_inside_compose(ValueError, "SpatialPadd"):
        fast({"label": small_case()["label"].to(torch.uint8)})


def test_the_report_says_what_runs_without_numba(monkeypatch):
    monkeypatch.setitem(sys.modules, "numba", None)
    report = str(ours.accelerate([mt.RandSpatialCropd(KEYS, 4), mt.RandGaussianSmoothd("image")]).report)
    assert "in plain torch" in report and "Numba kernel" not in report


@pytest.mark.parametrize(
    "step", [mt.RandFlipd(KEYS, 0.5), mt.RandAxisFlipd(KEYS, 0.5), mt.RandRotated(KEYS, 1, prob=0, mode="nearest")]
)
def test_a_label_is_scanned_once_unless_a_warp_fires(step, monkeypatch):
    crops = [mt.RandCropByPosNegLabeld(KEYS, "label", 4, pos, num_samples=16) for pos in (1, 3)]
    chain = mt.Compose([step, mt.OneOf(crops)]).set_random_state(0)
    dataset = md.CacheDataset([small_case()], ours.accelerate(chain), progress=False)
    monkeypatch.setattr(blocks, "BLOCK_VOXELS", None)
    monkeypatch.setattr(fgbg, "SMALL_VOXELS", None)
    for _ in range(6):
        assert_close(dataset[0], chain(small_case()))


@pytest.mark.slow
@pytest.mark.parametrize("cast", [mt.CastToTyped, mt.EnsureTyped])
def test_a_cast_that_costs_a_scan_is_named_and_its_ways_out_work(cast):
    def fetch(place, dtype):
        steps = [mt.RandFlipd(KEYS, 0.5, 0), label_crop()]
        steps.insert(place, cast("label", dtype=dtype))
        chain = mt.Compose(steps).set_random_state(0)
        dataset = md.CacheDataset([small_case()], ours.accelerate(chain, strict=True), progress=False)
        for _ in range(3):
            assert_close(dataset[0], chain(small_case()))

    with one_warning(f"{cast.__name__} changes the dtype of 'label'", "RandCropByPosNegLabeld scans", "after the crop"):
        fetch(1, torch.int64)
    with warnings_are("error"):
        for harmless in [(0, torch.int64), (2, torch.int64), (1, small_case()["label"].dtype)]:
            fetch(*harmless)


def label_crop(keys=KEYS, **options):
    return mt.RandCropByPosNegLabeld(keys, "label", 4, num_samples=8, **options)


@pytest.mark.parametrize(
    "steps",
    [
        # On integers, the first two run as they are.
        [mt.RandCoarseDropoutd(KEYS, 3, 6, fill_value=0, prob=1), label_crop()],
        [mt.RandShiftIntensityd("label", (1, 1), prob=1), label_crop()],
        [mt.RandFlipd(KEYS, 1), label_crop(image_key="mask")],
        [mt.RandFlipd("label", 1), label_crop("image", image_key="image")],
        [mt.RandFlipd("image", 0), mt.CastToTyped("mask", np.int16), label_crop(image_key="mask")],
        [mt.RandFlipd(KEYS, 1), mt.EnsureTyped(KEYS, track_meta=False), label_crop()],
    ],
)
def test_cached_indices_do_not_outlive_what_they_were_made_of(steps):
    case = two_channel_case((13, 11, 10), label_dtype="i2")
    case["mask"] = case["image"][:1].clone()
    chain = mt.Compose(steps).set_random_state(0)
    fast = ours.accelerate(chain, allow=["separate-moves", "misaligned-keys"])
    assert_close(fast(copy.deepcopy(case)), chain(case))


@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize(
    ("spoil", "mend", "options"),
    [
        (
            lambda label: label[:, :30],
            mt.SpatialPadd(KEYS, 32, "end"),
            {"num_classes": 2, "image_key": "image"},
        ),
        (lambda label: label, mt.AsDiscreted("label", to_onehot=2), {}),
        (lambda label: label * 255, mt.AsDiscreted("label", threshold=100), {"num_classes": 2}),
    ],
)
def test_a_label_need_not_suit_its_cropper_until_it_gets_there(spoil, mend, options, on_disk, tmp_path):
    chain = mt.Compose([mt.RandFlipd(KEYS, 1, 1), mend, mt.RandCropByLabelClassesd(KEYS, "label", 4, **options)])
    case = small_case()
    case["label"] = spoil(case["label"])
    fast = ours.accelerate(chain)
    dataset = ours.PatchCacheDataset([case], fast, tmp_path) if on_disk else md.Dataset([case], fast)
    with warnings_are("error"):
        assert_close(dataset[0], chain(copy.deepcopy(case)))


def test_a_label_that_is_not_cropped_is_scanned_once(monkeypatch):
    chain = mt.Compose([mt.RandShiftIntensityd("image", 1, prob=1), label_crop("image")]).set_random_state(0)
    dataset = md.CacheDataset([small_case()], ours.accelerate(chain, strict=True), progress=False)
    monkeypatch.setattr(blocks, "BLOCK_VOXELS", None)
    monkeypatch.setattr(fgbg, "SMALL_VOXELS", None)
    assert_close(dataset[0], chain(small_case()))


def test_a_zoom_with_aligned_corners_keeps_the_size_of_a_single_plane():
    """MONAI's affine becomes singular."""
    zoom = mt.Zoomd("image", 1.5, "bilinear", align_corners=True, keep_size=False)
    found = ours.accelerate([mt.RandSpatialCropd("image", (4, 1)), zoom])({"image": small_case()["image"]})["image"]
    assert found.shape == (1, 6, 1) and found.affine[1, 1] == 1


def test_an_affine_that_only_resizes_keeps_a_true_affine():
    """MONAI gives this patch the matrix of a draw that it does not use."""
    chain = mt.Compose([mt.RandAffined("image", (4, 4), prob=0, rotate_range=1)])
    found = ours.accelerate(chain)(small_case())["image"]
    np.testing.assert_allclose(found, chain(small_case())["image"], atol=1e-3)
    assert found.affine[:2, [0, 1, 3]].tolist() == [[1, 0, 14], [0, 1, 14]]


@pytest.mark.slow
def test_no_method_of_monai_is_wrapped(tmp_path):
    script = """
from tests.helpers import *
def methods():
    kinds = [kind for kind in vars(mt).values() if isinstance(kind, type)]
    return {(kind, name): value for kind in kinds for name, value in vars(kind).items() if callable(value)}
before, folder = methods(), Path(sys.argv[1])
for cache in (None, folder / "cache", folder / "cache"):
    assert len(list(loader(write_cases(folder, 2), [*preprocessing(), *light_chain()], cache_dir=cache))) == 1
assert methods() == before
"""
    subprocess.run([sys.executable, "-c", script, tmp_path], cwd=ROOT, check=True)


@pytest.mark.parametrize(
    ("crop", "phrase"),
    [
        (mt.RandCropByPosNegLabeld(KEYS, "label", 4, num_samples=0), "num_samples"),
        (mt.RandCropByLabelClassesd(KEYS, "label", 4, [0, 0], 2), "ratios"),
        (mt.RandCropByPosNegLabeld(KEYS, "label", 4, fg_indices_key="fg"), "bg_indices_key"),
    ],
)
def test_bad_arguments_of_monai_s_cropper_are_refused(crop, phrase):
    with pytest.raises(ValueError, match=phrase):
        ours.accelerate([crop])


@pytest.mark.parametrize("step", [mt.Resized("image", (50, 50, 50)), mt.RandGaussianSmoothd("image", prob=1)])
def test_inference_mode_on_several_threads_without_numba(step, monkeypatch):
    monkeypatch.setitem(sys.modules, "numba", None)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    chain = mt.Compose([mt.RandSpatialCropSamplesd("image", 48, 8), step]).set_random_state(0)
    with warnings_are("ignore"), torch.inference_mode():
        case = {"image": two_channel_case((50, 50, 50))["image"]}
        assert_close(ours.accelerate(chain)(case), chain(case), 1e-4)
