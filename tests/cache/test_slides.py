"""From a slide and its tissue mask to batches."""

import shutil

import monai.transforms as mt
import numpy as np
import pytest
import tifffile
import torch

import monai_fgbg as ours
from monai_fgbg.cache.entry_writer import write_entry
from monai_fgbg.volumes.formats.tiff import TiffReader
from tests.helpers import entries, needs_cuda, warnings_are
from tests.helpers.croppers import INDEXER, MASK_KEYS, enlarged

KEYS = ["image", "mask"]
SLIDE = np.random.default_rng(0).integers(0, 255, (400, 530, 3), np.uint8)
MASK = (np.random.default_rng(0).random((25, 33)) < 0.1).astype(np.uint8)
CHAIN = [
    ours.ToVolumed(KEYS),
    INDEXER,
    ours.RandCropByPosNegLabeld(KEYS, "mask", 32, neg=0, num_samples=4, **MASK_KEYS),
    mt.ScaleIntensityRanged("image", 0, 256, 0, 1),
]


def case_in(folder):
    return {"image": str(folder / "slide.tif"), "mask": str(folder / "mask.tif")}


@pytest.fixture
def case(tmp_path):
    (tmp_path / "data").mkdir()
    case = case_in(tmp_path / "data")
    tifffile.imwrite(case["image"], SLIDE, tile=(32, 32), resolution=(4e4, 4e4), resolutionunit="centimeter")
    tifffile.imwrite(case["mask"], MASK)
    return case


@pytest.fixture
def largest_read(monkeypatch):
    sizes, read = [], TiffReader.read
    monkeypatch.setattr(TiffReader, "read", lambda *given: sizes.append((block := read(*given)).size) or block)
    return lambda: max(sizes)


def assert_is_of_the_slide(image, mask, slide=SLIDE):
    window = tuple(slice(start, start + 32) for start in (image.affine[:2, 3] * 4).long().tolist())
    np.testing.assert_array_equal(image * 256, np.moveaxis(slide[window], -1, 0))
    np.testing.assert_array_equal(mask[0], enlarged(MASK[None], SLIDE.shape[:2])[0][window])
    assert mask.any() and torch.equal(mask.affine, image.affine)


@pytest.mark.parametrize("cached", [False, True])
def test_only_patches_are_read(case, tmp_path, largest_read, cached):
    for _ in range(2):
        with warnings_are("error"):
            cache_dir = tmp_path / "cache" if cached else None
            (batch,) = ours.PatchLoader([case] * 2, CHAIN, 2, cache_dir=cache_dir, progress=False)
        for patches in zip(batch["image"], batch["mask"], strict=True):
            assert_is_of_the_slide(*patches)
    assert largest_read() == 32 * 32 * 3
    assert [path.stat().st_size < SLIDE.size / 20 for path in entries(tmp_path / "cache")] == [True] * cached


@needs_cuda
def test_a_slide_is_not_moved_to_the_device(case, largest_read):
    loader = ours.PatchLoader([case], CHAIN, progress=False, device="cuda")
    (batch,) = loader
    assert "The volumes of 1 are on cuda:0" in loader.summary()  # its mask
    assert_is_of_the_slide(batch["image"][0].cpu(), batch["mask"][0].cpu())
    assert largest_read() == 32 * 32 * 3


@pytest.mark.parametrize("how", ["moved", "copied", "rewritten"])
def test_a_cache_follows_its_slide(case, tmp_path, how):
    def fetch(folder):
        return ours.PatchCacheDataset([case_in(folder)], CHAIN, tmp_path / "cache", data_root=folder)[0][0]

    fetch(folder := tmp_path / "data")
    slide = SLIDE[::-1] if how == "rewritten" else SLIDE
    if how == "rewritten":
        tifffile.imwrite(case["image"], slide, tile=(16, 16), resolution=(4e4, 4e4), resolutionunit="centimeter")
    else:
        copy = shutil.copy2 if how == "moved" else shutil.copyfile
        folder = shutil.copytree(folder, tmp_path / "elsewhere", copy_function=copy)
        shutil.rmtree(tmp_path / "data")
    with warnings_are("ignore"):
        sample = fetch(folder)
    assert_is_of_the_slide(sample["image"], sample["mask"], slide)


def test_a_copy_in_format_2_stays_in_use(case, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("monai_fgbg.cache.entry_writer.VERSION", 2)
        patch.setattr(write_entry, "__defaults__", (False, None))
        ours.PatchCacheDataset([case], CHAIN, tmp_path / "cache").prepare(progress=False)
    with warnings_are("error"):
        assert ours.PatchCacheDataset([case], CHAIN, tmp_path / "cache").prepare(progress=False) == 0
    assert entries(tmp_path / "cache")[0].stat().st_size > SLIDE.size
