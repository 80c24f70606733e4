import monai.data as md
import monai.transforms as mt
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import monai_fgbg as ours
from tests.helpers import (
    KEYS,
    assert_distributed,
    assert_same,
    assert_same_state,
    backends,
    layouts,
    preprocessing,
    seeds,
    shapes,
    small_case,
    unless_old_monai,
    write_cases,
)
from tests.helpers.croppers import make_case, modes

NAMES = ["RandSpatialCrop", "RandSpatialCropd", "RandSpatialCropSamples", "RandSpatialCropSamplesd"]


def build(module, name, size, **options):
    keys = [KEYS] if name.endswith("d") else []
    return getattr(module, name)(*keys, size, *([5] if "Samples" in name else []), **options)


@pytest.mark.parametrize("name", NAMES)
@given(shapes(2, 3), backends, layouts, modes, st.booleans(), st.sampled_from([False, None, -1, 14]), seeds)
def test_equals_monai(name, shape, backend, layout, mode, random_center, largest, seed):
    case, size = make_case(shape, seed, backend, layout)
    size = size if largest in (False, 14) else list(map(min, size, shape))
    options = {"random_center": random_center, "random_size": largest is not False, "max_roi_size": largest or None}
    mine, theirs = (build(module, name, size, **options).set_random_state(seed) for module in (ours, mt))
    source = case if name.endswith("d") else case["image"]
    md.set_track_meta(mode != "untracked")
    try:
        for _ in range(2):
            assert_same(mine(source, lazy=mode == "lazy"), theirs(source, lazy=mode == "lazy"))
    finally:
        md.set_track_meta(True)
    inner = name in ("RandSpatialCropd", "RandSpatialCropSamples")
    assert_same_state(*(each.cropper.R if inner else each.R for each in (mine, theirs)))


@pytest.mark.parametrize("lazy", [False, True])
def test_in_a_chain_and_back(lazy):
    def chain(module):
        steps = [mt.Flipd(KEYS, 0), module.RandSpatialCropd(KEYS, (9, 12)), mt.RandRotate90d(KEYS, 1)]
        return mt.Compose(steps, lazy=lazy).set_random_state(3)

    mine, theirs = chain(ours), chain(mt)
    found, expected = mine(small_case()), theirs(small_case())
    assert_same(found, expected)
    if not lazy:
        assert_same(mine.inverse(found), theirs.inverse(expected))


def test_samples_go_back_to_their_places():
    crop, image = ours.RandSpatialCropSamples(8, 3), small_case()["image"]
    for restored in crop.inverse(crop(image)):
        assert restored.count_nonzero() == 64
        assert torch.equal(restored[restored > 0], image[restored > 0])


def test_a_draw_can_be_repeated():
    image, label = small_case().values()
    mine, theirs = (module.RandSpatialCrop(8).set_random_state(0) for module in (ours, mt))
    with pytest.raises(RuntimeError, match="randomize"):
        mine(image, randomize=False)
    assert_same(*([crop(image), crop(label, randomize=False)] for crop in (mine, theirs)))


@pytest.mark.parametrize("mode", ["constant", "reflect", "edge"])
def test_padding_equals_a_pad_before_the_crop(mode):
    found = ours.RandSpatialCropSamplesd(KEYS, (41, 8), 6, pad_mode=mode).set_random_state(0)(small_case())
    expected = mt.RandSpatialCropSamplesd(KEYS, (41, 8), 6).set_random_state(0)(
        mt.SpatialPadd(KEYS, (41, 8), mode=mode)(small_case())
    )
    for mine, theirs in zip(found, expected, strict=True):
        assert torch.equal(mine["image"], theirs["image"])
        assert torch.equal(mine["image"].affine, theirs["image"].affine)


def test_keep_center_covers_every_voxel_alike():
    crop = ours.RandSpatialCropSamples(5, 3000, keep_center=True).set_random_state(0)
    middles = [int(patch[0, 2, 2]) for patch in crop(np.arange(36).reshape(1, 6, 6))]
    assert_distributed(np.bincount(middles), np.ones(36))


@pytest.mark.parametrize("copy", [False, True])
def test_copy(copy):
    case = small_case()
    ours.RandSpatialCropd(KEYS, 8, copy=copy)(case)["image"].zero_()
    assert case["image"].all() == copy


@pytest.mark.parametrize("name", NAMES[1::2])
@unless_old_monai("leaves pixdim as it was before Spacing")
def test_the_patch_cache_reads_only_the_patch(name, tmp_path, monkeypatch):
    def chain(module):
        return mt.Compose([*preprocessing(), build(module, name, 5)]).set_random_state(0)

    cases = write_cases(tmp_path, 1)
    dataset = ours.PatchCacheDataset(cases, chain(ours), tmp_path / "cache")
    dataset.prepare(progress=False)
    windows, read = [], ours.Volume._read
    monkeypatch.setattr(ours.Volume, "_read", lambda self, own, *out: windows.extend(own) or read(self, own, *out))
    assert_same(dataset[0], chain(mt)(cases[0]))
    assert {axis.stop - axis.start for window in windows for axis in window} == {5}


def test_bad_input():
    with pytest.raises(ValueError, match="larger than max ROI"):
        ours.RandSpatialCrop(9, 8, random_size=True)(small_case()["image"])
    with pytest.raises(ValueError, match="roi_size"):
        ours.RandSpatialCrop(2.5)
    with pytest.raises(ValueError, match=r"'label' has spatial shape \(8, 8\).*'image'"):
        ours.RandSpatialCropd(KEYS, 4)(small_case() | {"label": torch.ones(1, 8, 8)})
    assert ours.RandSpatialCropSamplesd("absent", 4, 2, allow_missing_keys=True)({"a": 1}) == [{"a": 1}] * 2
