"""Both commands read the files and the names that people have."""

import os
import unicodedata

import h5py
import nibabel
import nrrd
import numpy as np
import pydicom
import pytest
import tifffile
from PIL import Image

import monai_fgbg as ours
from monai_fgbg.cli import main, picture
from tests.helpers.commands import check, check_one, rows, sample

STACK = np.zeros((20, 32, 30), np.uint8)
STACK[12:15, 4:9, 20:26] = 1
COUNTS = {"0": STACK.size - 90, "1": 90}


def write_nifti(path, voxels=STACK, endianness="<"):
    header = nibabel.Nifti1Header(endianness=endianness)
    header.set_data_dtype(voxels.dtype)
    plain = path.with_name("plain.nii.gz")
    nibabel.save(nibabel.Nifti1Image(voxels, np.eye(4), header), plain)
    return plain.rename(path)


def write_dicom(folder):
    folder.mkdir()
    series = pydicom.uid.generate_uid()
    for number, plane in enumerate(STACK.transpose(2, 1, 0)):
        file = pydicom.Dataset()
        file.SOPClassUID, file.SeriesInstanceUID, file.InstanceNumber = pydicom.uid.CTImageStorage, series, number
        file.ImagePositionPatient, file.ImageOrientationPatient = [0, 0, number], [1, 0, 0, 0, 1, 0]
        file.PixelSpacing = [1, 1]
        file.set_pixel_data(np.ascontiguousarray(plane), "MONOCHROME2", 8)
        file.save_as(folder / f"{number}.dcm", enforce_file_format=True)


def write_hdf5(path):
    with h5py.File(path, "w") as file:
        file["only"] = STACK


WRITERS = {
    "a.tif": lambda path: tifffile.imwrite(path, STACK, compression="zlib"),
    "a.h5": write_hdf5,
    "big-endian.nii.gz": lambda path: write_nifti(path, STACK.astype(np.int16), ">"),
    "A.Nii.gz": write_nifti,
    "x$_$y.nii.gz": write_nifti,
    "~scan.nii.gz": write_nifti,
    os.fsdecode(b"caf\xe9.nii.gz"): write_nifti,
    "a.nrrd": lambda path: nrrd.write(
        str(path), STACK, {"space directions": np.eye(3), "space origin": [0, 0, 0], "space": "RAS"}
    ),
    "1.2.840": write_dicom,
}


@pytest.mark.parametrize("name", WRITERS, ids=ascii)
def test_check(tmp_path, capsys, name):
    WRITERS[name](tmp_path / name)
    case = check_one(capsys, tmp_path, name, name)
    assert (case["errors"], case["shape"], case["class_counts"]) == ([], list(STACK.shape), COUNTS)
    assert main(["check", str(tmp_path / "list.json")]) == 0


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name != "a.tif")) for name in WRITERS], ids=ascii
)
def test_sample(tmp_path, name):
    WRITERS[name](tmp_path / name)
    assert sample(tmp_path / "out", "--size", 1, "--neg", 0, "--num-samples", 4, label=tmp_path / name) == 0
    assert [STACK[tuple(int(row[f"center_{at}"]) for at in range(3))] for row in rows(tmp_path / "out")] == [1] * 4
    assert (tmp_path / "out/overview.png").exists()


def test_real_big_endian_nifti(real_data, tmp_path, capsys):
    path = str(real_data / "formats/anatomical.nii")
    case = check_one(capsys, tmp_path, path, path)
    assert (case["errors"], case["shape"]) == ([], list(nibabel.load(path).shape))


def test_a_missing_reader_is_named(tmp_path, capsys):
    (tmp_path / "a.mha").write_text("ObjectType = Image")
    assert "with itk" in check_one(capsys, tmp_path, "a.mha", "a.mha")["errors"][0]


@pytest.mark.slow
def test_a_picture_as_the_mask_of_a_thinned_tiff(tmp_path, monkeypatch, capsys):
    """The mask has no pixel size, and MONAI would transpose it."""
    monkeypatch.setitem(picture.MAX_OVERVIEW_VOXELS, 2, 120)
    mask = STACK[13, :30]
    tifffile.imwrite(tmp_path / "a.tif", 7 * mask, resolution=(2e4, 2e4), resolutionunit="centimeter")
    Image.fromarray(mask).save(tmp_path / "a.png")
    report = check_one(capsys, tmp_path, "a.tif", "a.png")
    assert report["errors"] == [] and "reverse_indexing=False" in " ".join(report["warnings"])
    assert sample(tmp_path / "out", "--size", 4, "--neg", 0, image=tmp_path / "a.tif", label=tmp_path / "a.png") == 0
    image, label = (nibabel.load(tmp_path / f"out/patch_000_{key}.nii.gz") for key in ("image", "label"))
    np.testing.assert_array_equal(image.dataobj, 7 * np.asarray(label.dataobj))
    assert label.header.get_zooms() == image.header.get_zooms() == (0.5, 0.5)


def test_flags_choose_inside_a_file(tmp_path, capsys):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["raw"], file["ids"] = np.ones((3, *STACK.shape, 2)), STACK
    assert "set dataset" in check_one(capsys, tmp_path, "a.h5", "a.h5")["errors"][0]
    flags = ["--dataset", "raw", "ids", "--axes", "TZYXC", "-", "--time", 2, "-"]
    case = check_one(capsys, tmp_path, "a.h5", "a.h5", *flags)
    assert (case["errors"], case["channels"], case["class_counts"]) == ([], 2, COUNTS)


@pytest.mark.parametrize("flags", [["--size", "-5"], ["--size", "0"], ["--level", "x"], ["--axes", "AB"]])
@pytest.mark.parametrize("command", ["check", "sample"])
def test_a_bad_flag_gives_one_line(tmp_path, monkeypatch, capsys, command, flags):
    monkeypatch.chdir(tmp_path)  # the checkout may hold the patches of the README's first command
    files = ["--images", tmp_path, "--labels", tmp_path] if command == "check" else ["--label", tmp_path / "a.nii.gz"]
    write_nifti(tmp_path / "a.nii.gz")
    assert main([command, *map(str, files), *flags]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert flags[0][2:] in line


def test_two_spellings_of_one_name(tmp_path, capsys):
    one, two = (unicodedata.normalize(form, "café.nii.gz") for form in ("NFC", "NFD"))
    for folder, name in (("images", one), ("labels", two)):
        (tmp_path / folder).mkdir()
        write_nifti(tmp_path / folder / name)
    status, cases = check(capsys, "--images", tmp_path / "images", "--labels", tmp_path / "labels")
    assert (status, len(cases)) == (0, 1)
    assert check_one(capsys, tmp_path, f"images/{two}", f"labels/{one}")["errors"] == []
    assert ours.CropByROI({one: [0, 0, 0, 2, 2, 2]})(ours.Volume(tmp_path / "labels" / two))[0].shape == (1, 2, 2, 2)


def test_label_values_keep_their_digits(tmp_path, capsys):
    np.save(tmp_path / "ids.npy", np.array([[0, 2**53, 2**53 + 1]]))
    assert list(check_one(capsys, tmp_path, "ids.npy", "ids.npy")["class_counts"]) == ["0", str(2**53), str(2**53 + 1)]
    np.save(tmp_path / "near.npy", np.array([[0, 0.99999994]], np.float32))
    assert "such as 0.99999994;" in check_one(capsys, tmp_path, "near.npy", "near.npy")["errors"][0]
    with pytest.raises(ValueError, match=r"such as 0\.99999994"):
        ours.map_classes_to_indices(ours.Volume(tmp_path / "near.npy"), 2)
