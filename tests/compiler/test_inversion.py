"""Inversion does not depend on the thread, the copy or the cache that made a batch."""

import monai.data as md
import monai.transforms as mt
import numpy as np
import pytest
import torch

import monai_fgbg as ours
from tests.helpers import (
    AFFINE,
    KEYS,
    OLD_MONAI,
    assert_close,
    assert_same,
    two_channel_case,
    unfolded,
    unless_old_monai,
    write_cases,
)

pytestmark = pytest.mark.filterwarnings(
    "ignore::UserWarning", "error:.*(is not folded|loads whole volumes):monai_fgbg.FgBgWarning"
)
SHAPE = (20, 22, 12)
TAILS = {
    "fixed": list,
    "flip": lambda: [mt.RandFlipd(KEYS, 0.7, 0), mt.RandRotate90d(KEYS, 1, 1, (0, 1))],
    "crop": lambda: [mt.RandCropByPosNegLabeld(KEYS, "label", 8, num_samples=2), mt.RandFlipd(KEYS, 0.7, 1)],
    "opaque": lambda: [mt.RandFlipd(KEYS, 1, 0), mt.Transposed(KEYS, (0, 2, 1, 3)), mt.RandAxisFlipd(KEYS, 1)],
}


def folded_in(report):
    return [words[0] for words in map(str.split, str(report).splitlines()) if words[1:2] == ["folded"]]


@pytest.mark.parametrize("tail", TAILS)
@pytest.mark.parametrize("inverter", ["own", "accelerated"])
@pytest.mark.parametrize("cached", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_invertd_after_a_loader(tmp_path, tail, inverter, cached):
    if OLD_MONAI and (tail, inverter) == ("crop", "own"):
        pytest.skip("MONAI 1.5 cannot invert past its own cropper")
    cases = write_cases(tmp_path, 3, SHAPE)

    def make_chain():
        spacing = mt.Spacingd(KEYS, (1, 0.75, 1.5), mode="nearest", padding_mode="zeros")
        return mt.Compose([mt.LoadImaged(KEYS, ensure_channel_first=True), spacing, *TAILS[tail]()])

    options = {"cache_dir": tmp_path / "cache" if cached else None, "num_threads": 2, "progress": False}
    if cached:  # the entries are written by another copy of the chain
        list(ours.PatchLoader(cases, make_chain(), **options))
    chain = make_chain() if inverter == "own" else ours.accelerate(make_chain())
    invert = mt.Invertd("pred", chain, orig_keys="image")
    loader = ours.PatchLoader(cases, chain, **options)
    samples = [each for batch in loader for each in md.decollate_batch(batch)]
    expected = [type(step).__name__ for step in TAILS[tail]() if not isinstance(step, mt.Transposed)]
    assert folded_in(loader.summary()) == expected
    assert len(samples) == 3 * (1 + (tail == "crop"))
    for sample in samples:
        restored = invert(sample | {"pred": sample["image"].clone()})["pred"]
        original = mt.LoadImage(ensure_channel_first=True)(sample["image"].meta["filename_or_obj"])
        shown = restored != 0
        assert restored.shape == (1, *SHAPE) and shown.any() and (tail == "crop" or shown.all())
        assert torch.equal(restored[shown], original[shown])
        np.testing.assert_allclose(restored.affine, AFFINE, atol=1e-6)


@pytest.mark.parametrize("accelerated", [False, True])
def test_test_time_augmentation(accelerated):
    chain = mt.Compose([mt.RandFlipd("image", 0.5, 0), mt.RandRotate90d("image", 0.5)])
    image = two_channel_case((8, 8, 6))["image"]
    if accelerated:
        chain = ours.accelerate(chain)
        assert folded_in(chain.report) == ["RandFlipd", "RandRotate90d"]
    augmentation = md.TestTimeAugmentation(chain, 3, orig_key="image", nearest_interp=False, progress=False)
    _, mean, deviation, _ = augmentation({"image": image}, 6)
    np.testing.assert_allclose(mean, image, atol=1e-6)
    assert deviation.max() < 1e-6


def test_resampling_once_across_noise():
    steps = [
        mt.RandSpatialCropd(KEYS, 10),
        mt.RandRotated(KEYS, 0.3, prob=1, mode="nearest"),
        mt.RandGaussianNoised("image", 1),
        mt.RandShiftIntensityd("image", 0.1, prob=1),
        mt.RandFlipd(KEYS, 1, 0),
    ]
    fast, case = ours.accelerate(steps, resample_once=True).set_random_state(0), two_channel_case(SHAPE)
    assert folded_in(fast.report) == [type(step).__name__ for step in steps]
    case["label"] += 1
    label = fast.inverse(fast(case))["label"]
    assert (label.shape, label.applied_operations) == ((1, *SHAPE), [])
    assert (label > 0).sum() > 700 and (label == case["label"])[label > 0].float().mean() > 0.9


@pytest.mark.parametrize("in_container", [False, True])
@pytest.mark.parametrize(
    "crop", [mt.RandCropByPosNegLabeld(KEYS, "label", 6), mt.RandWeightedCropd(KEYS, "label", (6, 6, 6))]
)
@unless_old_monai("cannot invert past its own cropper")
def test_a_crop_whose_record_was_dropped_is_skipped_as_in_monai(crop, in_container):
    chain = mt.Compose([mt.OneOf([crop]) if in_container else crop, mt.ToTensord(KEYS)])
    fast = ours.accelerate(chain)
    assert not unfolded(fast)
    (sample,) = fast(two_channel_case(SHAPE))
    found, expected = (mt.Invertd("pred", each, "image")(sample | {"pred": sample["image"]}) for each in (fast, chain))
    assert_same(found["pred"], expected["pred"])


@unless_old_monai("takes the latest record of every key for that of a container")
def test_a_container_finds_its_record_below_others():
    order = mt.RandomOrder([mt.RandShiftIntensityd("image", 1, prob=1), mt.Lambdad("image", abs)])
    inner = mt.Compose([mt.EnsureTyped(KEYS), order, mt.SpatialPadd(KEYS, 24)])
    chain = mt.Compose([inner, mt.CopyItemsd("image", names="copy")])
    fast = ours.accelerate(chain)
    assert folded_in(fast.report) == ["SpatialPadd", "CopyItemsd"]
    found, expected = (each.inverse(each(two_channel_case(SHAPE, backend="torch"))) for each in (fast, chain))
    assert_close(found, expected)
