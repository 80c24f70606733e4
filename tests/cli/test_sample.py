import os
import subprocess
import sys

import monai.transforms as mt
import nibabel
import numpy as np
import pytest
from matplotlib.image import imread

from tests.helpers import AFFINE, KEYS
from tests.helpers.commands import rows, sample


def assert_patches_are_in_place(out, files):
    for key, path in files.items():
        source = nibabel.load(path)
        voxels = np.asarray(source.dataobj)
        for row in rows(out):
            patch = nibabel.load(out / f"patch_{int(row['patch']):03d}_{key}.nii.gz")
            start = np.rint(np.linalg.solve(source.affine, patch.affine[:, 3])[:3]).astype(int)
            np.testing.assert_array_equal(patch.dataobj, voxels[tuple(map(slice, start, start + patch.shape))])
            center = nibabel.affines.apply_affine(patch.affine, np.array(patch.shape) // 2)
            np.testing.assert_allclose([float(row[f"world_{axis}"]) for axis in "xyz"], center, atol=1e-3)


def test_centers_are_monais(files, tmp_path):
    flags = ["--size", 6, 7, 8, "--pos", 2, "--num-samples", 16, "--seed", 4, "--image-threshold", 0.5]
    assert sample(tmp_path / "out", *flags, **files) == 0
    assert_patches_are_in_place(tmp_path / "out", files)
    crop = mt.RandCropByPosNegLabeld(KEYS, "label", (6, 7, 8), 2, 1, 16, "image", 0.5).set_random_state(4)
    crop(mt.LoadImaged(KEYS, ensure_channel_first=True)(files))
    assert [tuple(int(row[f"center_{a}"]) for a in range(3)) for row in rows(tmp_path / "out")] == list(
        crop.cropper.centers
    )
    assert imread(tmp_path / "out/overview.png").std() > 0.1


@pytest.mark.slow
def test_the_default_size_fits_and_nothing_is_overwritten_unasked(files, tmp_path, capsys):
    out = tmp_path / "out"
    assert sample(out, "--num-samples", 3, **files) == 0
    (out / "notes.txt").write_text("mine")
    before = {path: path.read_bytes() for path in out.iterdir()}
    assert sample(out, **files) == sample(out, "--overwrite", "--size", 99, **files) == 2
    assert "--overwrite" in capsys.readouterr().err
    assert {path: path.read_bytes() for path in out.iterdir()} == before
    assert sample(out, "--overwrite", label=out / "patch_000_label.nii.gz") == 2
    assert sample(out, "--overwrite", "--num-samples", 1, label=files["label"]) == 0
    assert sorted(os.listdir(out)) == ["centers.csv", "notes.txt", "overview.png", "patch_000_label.nii.gz"]


@pytest.mark.parametrize("fault", ["missing", "truncated", "text", "shape", "affine"])
def test_bad_files_give_one_line(files, tmp_path, capsys, fault):
    label = files["label"]
    if fault == "missing":
        os.remove(label)
    elif fault in ("truncated", "text"):
        os.truncate(label, os.path.getsize(label) - 4 if fault == "truncated" else 0)
    else:
        voxels = np.ones((20, 22, 11 if fault == "shape" else 12), np.uint8)
        nibabel.save(nibabel.Nifti1Image(voxels, AFFINE if fault == "shape" else np.eye(4)), label)
    assert sample(tmp_path / "out", **files) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("error: ")
    assert label in line
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_regions_on_the_phantom(tmp_path, capsys):
    assert sample(tmp_path, "--by", "region", "--size", 8, "--exact-ratio", "--jitter", 1, "--num-samples", 6) == 0
    assert "phantom" in capsys.readouterr().out
    assert [int(row["foreground_voxels"]) > 0 for row in rows(tmp_path) if row["region"] != "0"] == [True] * 3


def test_content(tmp_path):
    assert (
        sample(tmp_path, "--by", "content", "--size", 10, "--min-fg-fraction", 0.5, "--exact-ratio", "--num-samples", 4)
        == 0
    )
    counts = sorted(int(row["foreground_voxels"]) for row in rows(tmp_path))
    assert (counts[1], counts[2] >= 500) == (0, True)
    assert sample(tmp_path, "--overwrite", "--min-size", 3) == 2


def test_padding_without_matplotlib(files, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    assert sample(tmp_path / "out", "--size", 30, "--pad-mode", "constant", "--pad-value", -7, **files) == 0
    assert "monai_fgbg[cli]" in capsys.readouterr().err
    assert [nibabel.load(tmp_path / f"out/patch_000_{key}.nii.gz").dataobj[0, 0, 0] for key in KEYS] == [-7, 0]


@pytest.mark.slow
@pytest.mark.parametrize(
    "names", [("abdomen_ct/image", "abdomen_ct/label"), ("ms_lesions/patient19_flair", "ms_lesions/patient19_label")]
)
def test_real_pairs(real_data, tmp_path, names):
    files = {key: real_data / f"{name}.nii.gz" for key, name in zip(KEYS, names)}
    flags = [f"--{key}={path}" for key, path in files.items()]
    subprocess.run([sys.executable, "-m", "monai_fgbg", "sample", "--out", tmp_path, *flags], check=True)
    assert_patches_are_in_place(tmp_path, files)
