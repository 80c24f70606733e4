import os
import subprocess
import sys
from collections import OrderedDict
from pathlib import Path

import monai.data as md
import monai.transforms as mt
import nibabel
import numpy as np
import psutil
import pytest
import torch

import monai_fgbg as ours
from monai_fgbg.cache.fingerprint import digest
from monai_fgbg.volumes.narrow_dtypes import smallest_dtype
from tests.helpers import (
    AFFINE,
    INDEX_KEYS,
    KEYS,
    assert_same,
    entries,
    indexed_crop,
    preprocessing,
    raises_inside_compose,
    warnings_are,
    write_cases,
)


@pytest.fixture
def cases(tmp_path):
    return write_cases(tmp_path)


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


CLASS_CROP = {"num_classes": 3, "num_samples": 16, "indices_key": "label_cls_indices"}
TAILS = {
    "compact": lambda: indexed_crop(compact=True),
    "dense": indexed_crop,
    "monai's indices": lambda: [mt.FgBgToIndicesd("label"), indexed_crop()[1]],
    "indices left over": lambda: [ours.FgBgToIndicesd("label"), ours.RandCropByPosNegLabeld("image", "label", 6)],
    "classes": lambda: [
        ours.ClassesToIndicesd("label", num_classes=3, compact=True),
        ours.RandCropByLabelClassesd(KEYS, "label", 6, **CLASS_CROP),
    ],
    "dense classes": lambda: [
        ours.ClassesToIndicesd("label", num_classes=3),
        ours.RandCropByLabelClassesd(KEYS, "label", 6, **CLASS_CROP),
    ],
    "regions": lambda: [ours.RegionsToIndicesd("label"), ours.RandCropByRegionsd(KEYS, "label", 6, **INDEX_KEYS)],
    "weighted padded": lambda: [ours.RandWeightedCropd(KEYS, "label", 15, 16, pad_mode="reflect")],
    "roi": lambda: [ours.CropByROId(KEYS, [1, 1, 1, 5, 5, 5]), mt.RandFlipd(KEYS, 0.5)],
    "numpy": lambda: [mt.ToNumpyd(KEYS), *indexed_crop()],
    "volumes": lambda: [ours.ToVolumed(KEYS), *indexed_crop(compact=True)],
    "foreign next": lambda: [mt.RandFlipd(KEYS, 0.5), ours.RandCropByPosNegLabeld(KEYS, "label", 6)],
    "monai's cropper": lambda: [
        indexed_crop(compact=True)[0],
        mt.RandCropByPosNegLabeld(KEYS, "label", 6, **INDEX_KEYS),
    ],
    "nothing random": lambda: [ours.RegionTabled("label")],
}


@pytest.mark.parametrize("compression", [None, pytest.param("blosc2", marks=pytest.mark.slow)])
@pytest.mark.parametrize("tail", TAILS)
def test_miss_and_hit_equal_no_cache(cases, cache, tail, compression):
    def fetch(kind, *arguments, **options):
        return kind(cases, mt.Compose(preprocessing() + TAILS[tail]()).set_random_state(0), *arguments, **options)[1]

    expected = fetch(md.Dataset)
    assert_same(fetch(ours.PatchCacheDataset, cache, compression=compression), expected)
    stamp = entries(cache)[0].stat().st_mtime_ns
    assert_same(fetch(ours.PatchCacheDataset, cache, compression=compression), expected)
    assert [entry.stat().st_mtime_ns for entry in entries(cache)] == [stamp]


def test_lazy_chains_and_inversion(cases, cache):
    def chain():
        steps = [*preprocessing()[:2], *indexed_crop(compact=True), mt.RandRotated(KEYS, 0.4, prob=1)]
        return mt.Compose(steps, lazy=True, overrides={"label": {"mode": "nearest"}}).set_random_state(0)

    assert_same(ours.PatchCacheDataset(cases, chain(), cache)[0], md.Dataset(cases, chain())[0])
    for _ in range(2):
        dataset = ours.PatchCacheDataset(cases, preprocessing() + indexed_crop(), cache)
        restored = dataset.transform.inverse(dataset[0][0])["image"]
        assert restored.shape == (1, 20, 22, 12)
        np.testing.assert_allclose(restored.affine, AFFINE, atol=1e-6)


def test_croppers_get_volumes_and_any_size_shares_the_cache(cases, cache):
    seen = []

    class Spy(ours.RandCropByPosNegLabeld):
        def __call__(self, data, lazy=None):
            seen.append((type(data["image"]), type(data["label_fg_indices"])))
            return super().__call__(data, lazy)

    for size in (4, 7):
        steps = [mt.Compose(preprocessing()), indexed_crop(compact=True)[0], Spy(KEYS, "label", size, **INDEX_KEYS)]
        assert ours.PatchCacheDataset(cases, steps, cache)[0][0]["image"].shape == (1, size, size, size)
    assert (seen, len(entries(cache))) == ([(ours.Volume, ours.VoxelIndex)] * 2, 1)


def test_array_chains_and_volumes_from_files(tmp_path, cache):
    voxels = np.random.default_rng(0).integers(-5, 300, (2, 40, 300, 400)).astype(np.float64)
    np.save(tmp_path / "a.npy", voxels)
    for compression in (None, "blosc2"):
        steps = [ours.ToVolume(0, dtype=None), ours.CropByROI([30, 5, 5, 40, 9, 9])]
        (patch,) = ours.PatchCacheDataset([tmp_path / "a.npy"], steps, cache, compression=compression)[0]
        assert_same(patch.numpy(), voxels[:, 30:, 5:9, 5:9])
    assert max(entry.stat().st_size for entry in entries(cache)) < 2.01 * voxels.size


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([0.0, 255.0], "u1"),
        ([-1.0, 3.0], "i1"),
        ([0, 256], "u2"),
        ([-1, 40_000], "i4"),
        ([0, 2**40], "i8"),
        ([0.5, 1], "f8"),
        ([-0.0, 1], "f8"),
        ([np.nan, 1], "f8"),
        ([np.inf, 1], "f8"),
        ([True, False], "?"),
    ],
)
def test_smallest_dtype(values, expected):
    values = np.array(values)
    assert smallest_dtype([values[:1], values[1:]], values.dtype) == np.dtype(expected)


def test_all_kinds_of_values_come_back(cache):
    item = {
        "text": "é",
        7: (1, None, [2.5, float("nan"), b"\x00"], {"k": slice(1, 2)}, torch.Size([2])),
        "path": Path("x/y"),
        "numpy": [np.float32(1), np.arange(900).astype(">i2"), np.array(["a"]), np.dtype("u2"), np.empty((0, 3))],
        "torch": [torch.tensor(3), torch.float16, torch.device("cpu")],
        "big": np.asfortranarray(np.random.default_rng(0).random((3, 40))),
        "tiny": torch.ones(1, 1, dtype=torch.bool),
        "empty": torch.empty(0, 4),
    }
    assert_same(ours.PatchCacheDataset([item], mt.Identityd("text"), cache)[0], item)
    half = torch.tensor([[0.5, 3e30]], dtype=torch.bfloat16)
    assert torch.equal(ours.PatchCacheDataset([half], [], cache)[0], half)
    with pytest.raises(TypeError, match="key 'odd'.*range"):
        ours.PatchCacheDataset([{"odd": range(3)}], [], cache)[0]
    assert not list(cache.rglob("*.part"))


def test_changed_sources_and_arguments_rebuild(cases, cache, tmp_path):
    def built(steps):
        return ours.PatchCacheDataset(cases, steps, cache).prepare(2, progress=False)

    steps = preprocessing() + indexed_crop()
    assert (built(steps), built(steps), built(preprocessing() + indexed_crop(size=3))) == (3, 0, 0)
    assert built(preprocessing(1.9) + indexed_crop()) == built(preprocessing() + indexed_crop(image_threshold=0.1)) == 3
    dataset = ours.PatchCacheDataset(cases, preprocessing(), cache)
    dataset[0]
    write_cases(tmp_path, 1, seed=9)
    assert_same(dataset[0], mt.Compose(preprocessing())(cases[0]))
    assert built(steps) == 1


def test_a_changed_companion_or_folder_rebuilds(tmp_path, cache):
    def first_voxel(item, steps):
        return int(ours.PatchCacheDataset([item], steps, cache)[0]["image"][0, 0, 0, 0])

    nibabel.save(nibabel.Nifti1Pair(np.ones((4, 4, 4), np.uint8), AFFINE), tmp_path / "a.hdr")
    assert first_voxel({"image": tmp_path / "a.hdr"}, ours.ToVolumed("image")) == 1
    (tmp_path / "a.img").write_bytes(bytes([2]) * 64)
    assert first_voxel({"image": tmp_path / "a.hdr"}, ours.ToVolumed("image")) == 2

    array = pytest.importorskip("zarr").open(str(tmp_path / "a.zarr"), mode="w", shape=(4, 4, 4), dtype="u1")
    for value in (3, 4):
        array[...] = value
        assert first_voxel({"image": tmp_path / "a.zarr"}, ours.ToVolumed("image")) == value


def test_functions_count_by_what_they_do():
    def scaled(factor):
        return mt.Lambdad("image", lambda image: image * factor)

    assert digest(scaled(2)) == digest(scaled(2)) != digest(scaled(3))
    assert digest(lambda x: x + 1) != digest(lambda x: x + 2)
    assert digest(lambda x: x.sin()) != digest(lambda x: x.cos())
    assert digest(np.sin) != digest(np.cos)
    assert digest(OrderedDict(a=1, b=2)) == digest({"b": 2, "a": 1}) != digest({"a": 2, "b": 1})


@pytest.mark.parametrize(
    "step",
    [
        *preprocessing()[1:],
        mt.Resized(KEYS, (8, 8, 8)),
        mt.ResizeWithPadOrCropd(KEYS, 9),
        mt.Affined(KEYS, rotate_params=0.1),
        mt.Zoomd(KEYS, 0.5),
        mt.ResampleToMatchd("label", "image"),
        mt.NormalizeIntensityd("image"),
        mt.ScaleIntensityRangePercentilesd("image", 1, 99, 0, 1),
        mt.GaussianSmoothd("image", 1),
        mt.AsDiscreted("label", to_onehot=3),
        mt.EnsureTyped(KEYS),
    ],
    ids=lambda step: type(step).__name__,
)
def test_running_a_transform_does_not_change_its_key(cases, step):
    steps = [preprocessing()[0], step]
    before = digest(steps)
    mt.Compose(steps)(cases[0])
    assert digest(steps) == before


@pytest.mark.slow
def test_keys_are_stable_across_processes():
    code = "from tests.helpers import *; from monai_fgbg.cache.fingerprint import digest\n"
    code += "print(digest([preprocessing(), indexed_crop()[0], {'a', 'b', 'c'}]))"
    environment = os.environ | {"PYTHONHASHSEED": "7"}
    found = subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parents[2], env=environment)
    assert found.decode().strip() == digest([preprocessing(), indexed_crop()[0], {"a", "b", "c"}])


def test_prepare_shows_progress_survives_a_bad_case_and_resumes(cases, cache, capsys):
    os.rename(cases[1]["label"], cases[1]["label"] + ".away")
    dataset = ours.PatchCacheDataset(cases, preprocessing() + indexed_crop(), cache)
    with pytest.raises(RuntimeError, match="1 of 3 cases.*label1.nii.gz"):
        dataset.prepare(num_workers=2)
    assert "3/3" in capsys.readouterr().err
    os.rename(cases[1]["label"] + ".away", cases[1]["label"])
    assert dataset.prepare(progress=False) == 1


@pytest.mark.parametrize("compression", [None, "blosc2"])
@pytest.mark.parametrize("context", ["fork", "spawn"])
@pytest.mark.slow
def test_workers(cases, cache, context, compression):
    def batches(dataset, context):
        dataset[0]
        torch.manual_seed(0)
        loader = md.DataLoader(dataset, num_workers=1, multiprocessing_context=context, timeout=120)
        return [md.decollate_batch(batch) for batch in loader]

    dataset = ours.PatchCacheDataset(
        cases, preprocessing() + indexed_crop(compact=True), cache, compression=compression
    )
    assert_same(batches(dataset, context), batches(md.Dataset(cases, preprocessing() + indexed_crop()), "fork"))


@pytest.mark.slow
@pytest.mark.parametrize("count", [300, pytest.param(2000, marks=pytest.mark.slow)])
def test_open_files_stay_bounded(cache, count, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    items = [{"image": np.full((1, 2, 2), number)} for number in range(count)]
    dataset = ours.PatchCacheDataset(items, ours.CropByROId("image", [0, 0, 1, 1]), cache)
    before = psutil.Process().num_fds()
    with warnings_are("error"):
        kept = [dataset[number] for number in range(count)]
    assert [int(samples[0]["image"]) for samples in kept] == list(range(count))
    assert psutil.Process().num_fds() - before <= 64


def test_turning_metadata_off_later_does_not_change_the_preprocessing(cases, cache):
    dataset = ours.PatchCacheDataset(cases, preprocessing(), cache)
    expected = dataset[0]["image"].as_tensor()
    md.set_track_meta(False)
    assert torch.equal(dataset[0]["image"], expected)
    with pytest.raises(RuntimeError, match="prepare"):
        dataset[1]


def test_a_missing_source_is_an_error(cases, cache):
    dataset = ours.PatchCacheDataset(cases, preprocessing(), cache)
    dataset[0]
    os.remove(cases[0]["image"])
    with raises_inside_compose(FileNotFoundError, "image0.nii.gz"):
        dataset[0]
    assert len(entries(cache)) == 1
