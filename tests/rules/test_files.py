"""A file loads right or is refused, however its chain is run."""

import gzip
import json
import os

import h5py
import monai.transforms as mt
import nibabel
import numpy as np
import pydicom
import pytest
import SimpleITK
from monai.data import Dataset, NibabelReader

import monai_fgbg as ours
from monai_fgbg.arrays import whole
from monai_fgbg.rules.rule import RefusedError
from tests.helpers import AFFINE, assert_same
from tests.helpers.commands import VERSION_2, check, check_one, sample

VOXELS = np.random.default_rng(0).integers(0, 99, (20, 22, 24), np.int16)
CONTENT = nibabel.Nifti1Image(VOXELS, AFFINE).to_bytes()


def first_of(loader):
    return next(iter(loader))["image"][0]


def load(**options):
    return mt.LoadImaged("image", ensure_channel_first=True, **options)


def fast(steps, path, **options):
    return ours.accelerate(steps, **options)({"image": path})["image"]


WAYS = {
    "dictionary": lambda path: fast([load()], path),
    "two steps": lambda path: fast([mt.LoadImaged("image"), mt.EnsureChannelFirstd("image")], path),
    "array": lambda path: ours.accelerate([mt.LoadImage(), mt.EnsureChannelFirst()])(path),
    "named reader": lambda path: fast([load(reader="NibabelReader", image_only=False, dtype=None)], path),
    "reader options": lambda path: fast([load(mmap=False)], path),
    "nested": lambda path: fast([mt.OneOf([mt.Compose([load()])])], path),
    "after a function": lambda path: fast([dict, load()], path),
    "log_stats": lambda path: fast([load()], path, log_stats=True),
    "loader": lambda path: first_of(ours.PatchLoader([{"image": path}], [load()], progress=False)),
    "loader, uncached": lambda path: first_of(ours.PatchLoader(Dataset([{"image": path}], mt.Compose([dict, load()])))),
    "cache": lambda path: ours.PatchCacheDataset([{"image": path}], ours.accelerate([load()]), path.parent / "c")[0][
        "image"
    ],
}
every_way = pytest.mark.parametrize("way", WAYS.values(), ids=list(WAYS))


@pytest.fixture(params=["small", "large"])
def size(request, monkeypatch):
    if request.param != "small":
        monkeypatch.setattr(whole, "SMALLEST", 1)


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 4]) + data[at + 1 :]


@every_way
@pytest.mark.usefixtures("size")
def test_a_flipped_bit_is_refused(way, tmp_path):
    stored = gzip.compress(CONTENT, 0)  # every bit of it is a bit of the image, so only the checksum tells
    for damaged in (flipped(stored, 9000), flipped(stored, 15 + 43), flipped(stored, 15 + 344), stored[:-5]):
        (tmp_path / "a.nii.gz").write_bytes(damaged)
        with pytest.raises(RefusedError, match=r"a.nii.gz( \(key 'image'\))? is damaged"):
            way(tmp_path / "a.nii.gz")


@pytest.mark.parametrize("name", ["a.img.gz", "a.mgz"])
def test_other_gzip_files_are_checked_too(name, tmp_path):
    nibabel.save(nibabel.Nifti1Image(VOXELS, AFFINE), path := tmp_path / name)
    step = load(reader=NibabelReader(as_closest_canonical=True))
    assert_same(fast([step], path), step({"image": path})["image"])
    path.write_bytes(flipped(gzip.compress(gzip.decompress(path.read_bytes()), 0), 9000))
    with pytest.raises(RefusedError, match="is damaged"):
        fast([step], path)


@pytest.mark.parametrize("end", [b"", bytes(7), b"signed", b"signed by its sender"])
@pytest.mark.usefixtures("size")
def test_members_and_what_follows_them(end, tmp_path):
    members = [gzip.compress(CONTENT[at : at + 5000]) for at in range(0, len(CONTENT) + 5000, 5000)]
    (path := tmp_path / "a.nii.gz").write_bytes(b"".join(members) + end)
    chain = ours.accelerate([load()])
    np.testing.assert_array_equal(chain({"image": path})["image"][0], VOXELS)
    assert any(line.fallbacks for line in chain.report.lines) == (whole.SMALLEST > 1)


@every_way
@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz"])
@pytest.mark.usefixtures("size")
def test_a_file_that_is_replaced_while_it_loads(way, name, tmp_path, monkeypatch):
    nibabel.save(nibabel.Nifti1Image(VOXELS, AFFINE), path := tmp_path / name)
    nibabel.save(nibabel.Nifti1Image(VOXELS + 1, np.eye(4)), new := tmp_path / f"new_{name}")
    read_header = nibabel.load

    def then_replace(*given, **options):
        image = read_header(*given, **options)
        if new.exists():
            os.replace(new, path)
        return image

    monkeypatch.setattr(nibabel, "load", then_replace)
    found = way(path)
    np.testing.assert_array_equal(found[0], VOXELS + 1)
    np.testing.assert_array_equal(found.affine, np.eye(4))


def test_a_file_that_keeps_changing_is_refused(tmp_path, monkeypatch):
    (path := tmp_path / "a.nii").write_bytes(CONTENT)
    read_header = nibabel.load
    monkeypatch.setattr(
        nibabel, "load", lambda name: (path.write_bytes(path.read_bytes() + b"0"), read_header(name))[1]
    )
    with pytest.raises(RefusedError, match="a.nii.*changed each"):
        fast([load()], path)


@pytest.fixture
def vectors(tmp_path):
    image = SimpleITK.GetImageFromArray(np.stack([VOXELS.T, -VOXELS.T], -1), isVector=True)
    SimpleITK.WriteImage(image, path := tmp_path / "a.nii.gz")
    assert nibabel.load(path).shape == (*VOXELS.shape, 1, 2)
    return path


@every_way
@pytest.mark.usefixtures("size")
def test_channels_as_itk_writes_them(way, vectors):
    np.testing.assert_array_equal(way(vectors), [VOXELS, -VOXELS])


@pytest.mark.usefixtures("size")
def test_later_steps_and_volumes_take_those_channels(vectors, capsys):
    later = [mt.Orientationd("image", "RAS"), mt.Spacingd("image", 2)]
    expected = mt.Compose([load(squeeze_non_spatial_dims=True), *later])({"image": vectors})["image"]
    for first in ([load()], [load(channel_dim=-1)], [load(), mt.SqueezeDimd("image", -1)]):
        found = fast([*first, *later], vectors)
        np.testing.assert_array_equal(found, expected)
        np.testing.assert_array_equal(found.affine, expected.affine)
    np.testing.assert_array_equal(fast([load()], [vectors] * 2), [VOXELS, -VOXELS] * 2)
    for options in ({}, {"channel_dim": -1}):
        np.testing.assert_array_equal(ours.Volume([vectors] * 2, **options).load(), [VOXELS, -VOXELS] * 2)
    case = check_one(capsys, vectors.parent, vectors.name, None)
    assert (case["channels"], case["shape"]) == (2, list(VOXELS.shape))


def write_series(folder, heights):
    folder.mkdir()
    series = pydicom.uid.generate_uid()
    for number, height in enumerate(heights):
        slab = pydicom.Dataset()
        slab.SOPClassUID, slab.SOPInstanceUID = pydicom.uid.CTImageStorage, pydicom.uid.generate_uid()
        slab.SeriesInstanceUID, slab.InstanceNumber, slab.Modality, slab.PixelSpacing = series, number, "CT", [1, 1]
        slab.ImagePositionPatient, slab.ImageOrientationPatient = [0, 0, height], [1, 0, 0, 0, 1, 0]
        slab.set_pixel_data(VOXELS[number], "MONOCHROME2", 16)
        slab.save_as(folder / f"{number * 7 % 20}.dcm", enforce_file_format=True)
    return folder


@pytest.mark.parametrize("heights", [[0, 2, 4, 6, 13, 20, 27], [0, 2, 4, 8, 10, 12], [0, 4, 2, 6]])
def test_uneven_slices_are_refused(heights, tmp_path, capsys):
    series = write_series(tmp_path / "series", heights)
    for way in (WAYS["dictionary"], WAYS["array"], WAYS["loader"], WAYS["cache"]):
        with pytest.raises(RefusedError, match='series.*not evenly spaced.*allow="uneven-slices"'):
            way(series)
    assert_same(fast([load()], series, allow="uneven-slices"), load()({"image": series})["image"])
    (error,) = check_one(capsys, tmp_path, "series", None)["errors"]
    assert "not evenly spaced" in error and "--allow uneven-slices" in error
    assert not check_one(capsys, tmp_path, "series", None, "--allow", "uneven-slices")["errors"]
    assert sample(tmp_path / "out", label=series) == 2


@pytest.mark.parametrize("heights", [[9, 6, 3, 0], [0, 0.6, 1.3, 1.9, 2.5, 3.1, 3.8], [5, 5, 5], [0, 9]])
def test_even_rounded_or_equal_positions_load(heights, tmp_path):
    series = write_series(tmp_path / "series", heights)
    assert_same(fast([load()], series), load()({"image": series})["image"])


@pytest.mark.parametrize(("shear", "qform"), [(0, 0), (5e-5, 0), (2e-4, 0), (0.2, 0), (0.2, 1)])
def test_check_refuses_the_shears_that_simpleitk_refuses(shear, qform, tmp_path, capsys):
    image = nibabel.Nifti1Image(VOXELS % 3, AFFINE @ (np.eye(4) + shear * np.eye(4, k=1)))
    image.set_qform(AFFINE, qform, update_affine=False)
    for name in ("imagesTr/a_0000.nii.gz", "labelsTr/a.nii.gz"):
        (tmp_path / name).parent.mkdir()
        nibabel.save(image, tmp_path / name)
    try:
        is_read = bool(SimpleITK.ReadImage(tmp_path / name))
    except RuntimeError:
        is_read = False
    description = VERSION_2 | {"channel_names": {"0": "CT"}}
    for reader, is_sound in (({}, is_read), ({"overwrite_image_reader_writer": "NibabelIO"}, True)):
        (tmp_path / "dataset.json").write_text(json.dumps(description | reader))
        errors = check(capsys, tmp_path)[1]["a_0000"]["errors"]
        assert ["is sheared" in error for error in errors] == [True] * (0 if is_sound else 2)
    assert is_read == (shear < 1e-4 or qform)


def write_virtual(path, sources, shape):
    layout = h5py.VirtualLayout((len(sources), *shape), VOXELS.dtype)
    for at, name in enumerate(sources):
        layout[at] = h5py.VirtualSource(name, "a", shape)
    with h5py.File(path, "w") as file:
        file.create_virtual_dataset("a", layout)
    return path


@pytest.mark.parametrize(
    "loss", [os.remove, lambda path: h5py.File(path, "w").close(), lambda path: os.truncate(path, 9)]
)
def test_a_virtual_dataset_needs_its_sources(loss, tmp_path, capsys):
    for at in range(2):
        with h5py.File(tmp_path / f"{at}.h5", "w") as file:
            file["a"] = VOXELS[at]
    path = write_virtual(tmp_path / "all.h5", ["/moved/from/0.h5", "1.h5"], VOXELS.shape[1:])
    outer = write_virtual(tmp_path / "outer.h5", ["all.h5"], VOXELS[:2].shape)
    volume = ours.Volume(path)
    np.testing.assert_array_equal(volume.load()[0], VOXELS[:2])
    loss(tmp_path / "1.h5")
    for use in (volume.load, lambda: ours.Volume(path), lambda: ours.Volume(outer)):
        with pytest.raises(RefusedError, match="source a in 1.h5"):
            use()
    assert "source a in 1.h5" in check_one(capsys, tmp_path, "all.h5", None)["errors"][0]
