"""Patches are copies by default: a step that works in place changes each once, and nothing else."""

import monai.transforms as mt
import numpy as np
import pytest
import torch
from monai.data import CacheDataset, DataLoader

import monai_fgbg as ours
from tests.helpers import KEYS, assert_same, small_case
from tests.helpers.croppers import pos_neg

NORMALIZE = mt.NormalizeIntensityd("image", channel_wise=True)
LARGE, SIZE = (200, 200), 150  # its patches go into reused memory
ARGUMENTS = {
    "RandCropByPosNegLabeld": (KEYS, "label", SIZE, 1, 1, 16),
    "RandCropByLabelClassesd": (KEYS, "label", SIZE, None, 2, 16),
    "RandWeightedCropd": (KEYS, "image", (SIZE, SIZE), 16),
    "RandSpatialCropSamplesd": (KEYS, SIZE, 16),
    "RandSpatialCropd": (KEYS, SIZE),
}


@pytest.mark.parametrize("compose", [mt.Compose, ours.accelerate])
@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("between", [[], [mt.SpatialPadd(KEYS, 4)], [mt.Rotated(KEYS, 0.3)]], ids=len)
@pytest.mark.parametrize("name", ARGUMENTS)
def test_a_step_in_place_changes_each_patch_once(name, between, lazy, compose):
    if compose is ours.accelerate and between and isinstance(between[0], mt.Rotated):
        between = [mt.Flipd(KEYS, 0)]  # a folded warp rounds in its own way
    on_a_copy = [mt.Lambdad("image", torch.clone, track_meta=True), NORMALIZE]
    case = small_case(shape=LARGE)
    found = compose([getattr(ours, name)(*ARGUMENTS[name]), *between, NORMALIZE], lazy=lazy).set_random_state(0)(case)
    oracle = mt.Compose([getattr(mt, name)(*ARGUMENTS[name]), *between, *on_a_copy], lazy=lazy).set_random_state(0)
    expected = oracle(small_case(shape=LARGE))
    assert_same(case, small_case(shape=LARGE))
    for mine, theirs in zip(*(each if isinstance(each, list) else [each] for each in (found, expected)), strict=True):
        np.testing.assert_allclose(mine["image"], theirs["image"], atol=1e-5)


def test_a_lazy_crop_stays_pending_and_copies_no_volume():
    case = small_case()
    patch = pos_neg(lazy=True)(case)[0]["image"]
    assert len(patch.pending_operations) == 1 and np.shares_memory(patch.numpy(), case["image"].numpy())
    assert not np.shares_memory(mt.apply_pending(patch)[0].numpy(), case["image"].numpy())
    view = mt.apply_pending(pos_neg(lazy=True, copy=False)(case)[0]["image"])[0]
    assert np.shares_memory(view.numpy(), case["image"].numpy())


@pytest.mark.parametrize("keep", [lambda patch: patch, lambda patch: patch[0, 3:], lambda patch: patch.numpy()[:, ::2]])
def test_memory_is_reused_only_when_no_view_of_it_is_left(keep):
    image, crop = small_case(shape=LARGE)["image"], ours.RandSpatialCrop(SIZE).set_random_state(0)
    kept = keep(first := crop(image))
    values, address = np.asarray(kept).copy(), first.data_ptr()
    del first
    assert address not in [crop(-image).data_ptr() for _ in range(100)]
    np.testing.assert_array_equal(kept, values)
    del kept
    assert crop(image).data_ptr() == address


@pytest.mark.slow
def test_forked_workers_keep_their_patches_apart():
    case = small_case(shape=LARGE)
    chain = mt.Compose([ours.RandSpatialCropSamplesd(KEYS, SIZE, 2)])
    held = chain(case)  # the workers inherit both these and idle memory
    chain(case)
    dataset = CacheDataset([case] * 8, chain, progress=False, copy_cache=False)
    batches = list(DataLoader(dataset, batch_size=None, collate_fn=list, num_workers=2, multiprocessing_context="fork"))
    for sample in [*held, *(sample for batch in batches for sample in batch)]:
        row, column = divmod(int(sample["image"][0, 0, 0]) - 1, LARGE[1])
        assert torch.equal(sample["image"], case["image"][:, row : row + SIZE, column : column + SIZE])


def test_an_accelerated_chain_copies_a_patch_once():
    def added(cropper):
        return [line.name for line in ours.accelerate([cropper]).report.lines if line.name == "(copy)"]

    assert not added(ours.RandSpatialCrop(4))
    assert added(ours.RandSpatialCrop(4, copy=False)) and added(mt.RandSpatialCrop(4))
