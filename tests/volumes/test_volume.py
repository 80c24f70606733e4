import pickle
import tracemalloc

import blosc2
import monai.transforms as mt
import nibabel
import numpy as np
import pytest
import torch
from monai.data import CacheDataset

import monai_fgbg as ours
from tests.helpers import KEYS, raises_inside_compose, refused, small_case, warnings_are


def test_opening_and_cropping_read_only_the_patch(tmp_path):
    nibabel.save(nibabel.Nifti1Image(np.ones((200, 200, 100), np.int16), np.eye(4)), tmp_path / "a.nii")
    tracemalloc.start()
    (patch,) = ours.CropByROI([5, 5, 5, 15, 15, 15])(ours.Volume(tmp_path / "a.nii"))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (patch.sum(), peak < 1e6) == (1000, True)


@pytest.mark.parametrize(
    ("dtype", "expected"),
    [("auto", torch.float32), (None, torch.int32), (np.uint8, torch.uint8), (torch.bfloat16, torch.bfloat16)],
)
def test_dtype(tmp_path, dtype, expected):
    np.save(tmp_path / "a.npy", np.eye(3, dtype=np.uint16))
    volume = ours.Volume(tmp_path / "a.npy", dtype=dtype)
    assert volume.dtype == volume.load().dtype == expected
    assert ours.map_binary_to_indices(volume)[0].tolist() == [0, 4, 8]


def test_a_cache_is_neither_copied_nor_overwritten():
    case = small_case()
    steps = [
        ours.ToVolumed(KEYS),
        ours.RandCropByPosNegLabeld(KEYS, "label", 32),
        mt.NormalizeIntensityd("image", channel_wise=True),
    ]
    dataset = CacheDataset([case], mt.Compose(steps), progress=False)
    assert abs(dataset[0][0]["image"].mean()) < 1e-5
    assert torch.equal(dataset._cache[0]["image"].load(), small_case()["image"])


def test_is_immutable():
    volume = ours.Volume(small_case()["image"])
    volume.affine.zero_()
    volume.meta.clear()
    volume.load().zero_()
    assert volume.affine[0, 0] == volume.load()[0, 0, 0] == 1
    with pytest.raises(AttributeError):
        volume.shape = (1, 2, 2)


@pytest.mark.parametrize(
    "transform",
    [
        mt.Flipd("image"),
        mt.Spacingd("image", (2, 2)),
        mt.Orientationd("image", "RA"),
        mt.ScaleIntensityRanged("image", 0, 1, 0, 1),
        mt.NormalizeIntensityd("image"),
        mt.CropForegroundd("image", "image"),
        mt.SpatialPadd("image", 40),
        mt.RandCropByPosNegLabeld("image", "image", 8),
        mt.RandSpatialCropd("image", 8),
        mt.RandGaussianNoised("image", 1),
        mt.AsDiscreted("image", to_onehot=2),
        mt.EnsureChannelFirstd("image", channel_dim="no_channel"),
        mt.Resized("image", (4, 4), lazy=True),
        mt.LabelToMaskd("image", 1),
        mt.Lambdad("image", lambda image: image == 1),
    ],
    ids=lambda transform: type(transform).__name__,
)
def test_monai_transforms_say_what_to_do(transform):
    with raises_inside_compose(Exception, "after the crop"):
        transform({"image": ours.Volume(small_case()["image"])})


def test_npy_is_never_unpickled(tmp_path):
    np.save(tmp_path / "objects.npy", np.array([{}], dtype=object))
    (tmp_path / "pickle.npy").write_bytes(pickle.dumps(np.ones((2, 2))))
    for name in ("objects.npy", "pickle.npy"):
        with pytest.raises(OSError, match=name):
            ours.Volume(tmp_path / name)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"axes": "CZYX"}, "names 4 axes"),
        ({"axes": "CC"}, "distinct"),
        ({"axes": "YX", "channel_dim": 0}, "not both"),
        ({"channel_dim": 2}, "outside the shape"),
        ({"channel_dim": "first"}, "channel_dim"),
        ({"time": 0}, "no time axis"),
        ({"axes": "TX", "time": 3}, "3 time points"),
        ({"level": 1}, "no level 1"),
        ({"dataset": "a"}, "no dataset 'a'"),
        ({"dataset": 1.5}, "a name or a number"),
    ],
)
def test_bad_options(tmp_path, options, message):
    np.save(tmp_path / "a.npy", np.eye(3))
    with pytest.raises((ValueError, OSError), match=message):
        ours.Volume(tmp_path / "a.npy", **options)


def test_only_files_of_one_grid_are_stacked(tmp_path):
    for name, shape, spacing in (("a", (4, 4, 4), 1), ("b", (4, 4, 4), 2), ("c", (4, 4, 5), 1), ("d", (4, 4, 3, 2), 1)):
        image = nibabel.Nifti1Image(np.ones(shape, np.uint8), np.diag([spacing, 1, 1, 1]))
        nibabel.save(image, tmp_path / f"{name}.nii")
    for name in "bcd":
        with pytest.raises(ValueError, match=f"{name}.nii"):
            ours.Volume([tmp_path / "a.nii", tmp_path / f"{name}.nii"])


@pytest.mark.parametrize("dtype", [np.uint32, np.int64])
def test_ids_that_float32_would_merge(tmp_path, dtype):
    ids = np.array([[0, 2**24, 2**24 + 1]], dtype)
    np.save(tmp_path / "ids.npy", ids)
    volume = ours.Volume(tmp_path / "ids.npy")
    with warnings_are("error"):
        assert ours.region_table(volume)["label"].tolist() == ids[0, 1:].tolist()
        assert len(ours.region_table(volume, connected=True)["label"]) == 2
        assert ours.RegionsToIndices(connected=False)(volume)[0].region_ids.tolist() == ids[0, 1:].tolist()
        assert ours.Volume(tmp_path / "ids.npy", dtype=None).load().tolist() == [ids.tolist()]
    with refused("merged-ids", "ids.npy", "16,777,216", "dtype=None"):
        volume.load()
    merged = mt.LoadImage(ensure_channel_first=True)(tmp_path / "ids.npy")
    with refused("merged-ids", "float32", "16,777,216"):
        ours.region_table(merged)
    assert ours.region_table(merged, allow="merged-ids")["area"].tolist() == [2]


def test_an_image_of_large_integers_is_rounded_as_by_load_image():
    image = np.random.default_rng(0).integers(2**25, 2**25 + 999, (1, 16, 16), np.int32)
    with warnings_are("error"):
        np.testing.assert_array_equal(ours.Volume(image, dtype=np.float32).load(), image.astype(np.float32))


def test_a_narrow_dtype_does_not_wrap_in_silence():
    with refused(None, "300", "0 to 255"):
        ours.Volume(np.array([[1, 300]]), dtype=np.uint8).load()


@pytest.mark.parametrize(
    ("name", "message"),
    [("series", "DICOM series with LoadImaged"), ("mask.png", "reverse_indexing=False"), ("a.nii", "NIfTI header")],
)
def test_other_sources_get_the_real_cause(tmp_path, name, message):
    (tmp_path / "series").mkdir()
    for file in ("series/1.dcm", "mask.png", "a.nii"):
        (tmp_path / file).write_bytes(bytes(1000))
    with pytest.raises(OSError, match=f"{name}.*{message}"):
        ours.Volume(tmp_path / name)


@pytest.mark.parametrize("name", ["A.Nii.gz", "A.NII.GZ", "A.nIi", "~scan.nii"])
def test_any_spelling_of_a_name(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    plain = tmp_path / ("a.nii.gz" if name.lower().endswith("gz") else "a.nii")
    nibabel.save(nibabel.Nifti1Image(np.eye(3, dtype=np.uint8), np.eye(4)), plain)
    plain.rename(name)
    assert ours.Volume(name).load().tolist() == [np.eye(3).tolist()]


def test_nnunets_mark_for_the_outside(tmp_path):
    blosc2.asarray(np.array([[[[-1, 0, 1, 0]]]], np.int8), urlpath=str(tmp_path / "a_seg.b2nd"))
    label = ours.Volume(tmp_path / "a_seg.b2nd")
    with warnings_are("error"):
        for source in (label, label.load()):
            assert [index.tolist() for index in ours.FgBgToIndices()(source)] == [[2], [1, 3]]
            assert [index.tolist() for index in ours.ClassesToIndices(2)(source)] == [[1, 3], [2]]
            for indexer in (ours.RegionsToIndices(), ours.PatchContentToIndices(1)):
                assert [index[:].tolist() for index in indexer(source)] == [[2], [1, 3]]
            assert ours.region_table(source)["label"].tolist() == [1]
        crop = ours.RandCropByPosNegLabeld("label", "label", 1, neg=0, num_samples=16)
        for chain in (crop, ours.accelerate([crop])):
            assert {sample["label"].item() for sample in chain({"label": label})} == {1}
        assert [index.tolist() for index in ours.FgBgToIndices(ignore_values=[-1])(label)] == [[2], [1, 3]]
