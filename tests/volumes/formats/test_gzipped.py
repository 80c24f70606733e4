import gzip
import sys

import nibabel
import numpy as np
import pytest

import monai_fgbg as ours
from monai_fgbg.volumes.formats import gzipped
from tests.helpers import warnings_are

NOISE = np.random.default_rng(0).integers(0, 40, (128, 128, 200), np.uint8)
PLAIN = nibabel.Nifti1Image(NOISE, np.eye(4)).to_bytes()
PACKED = gzip.compress(PLAIN, 1)
BOXES = [[0, 5, 190, 9, 20, 200], [50, 60, 0, 70, 80, 12], [100, 0, 8, 128, 30, 20], [3, 3, 100, 9, 9, 104]]


@pytest.fixture(params=["indexed", "plain"])
def path(request, tmp_path, monkeypatch):
    if request.param == "plain":
        monkeypatch.setitem(sys.modules, "indexed_gzip", None)
    with warnings_are("ignore"):
        yield tmp_path / "a.nii.gz"


@pytest.mark.parametrize("members", [1, 2])
def test_patches(path, members):
    path.write_bytes(PACKED if members == 1 else gzip.compress(PLAIN[:99_999], 1) + gzip.compress(PLAIN[99_999:], 1))
    for box, patch in zip(BOXES, ours.CropByROI(BOXES)(ours.Volume(path))):
        np.testing.assert_array_equal(patch[0], NOISE[tuple(map(slice, box[:3], box[3:]))])


@pytest.mark.parametrize("damage", ["bit", "checksum", 4, 8, 9, 500_000])
def test_damage_far_from_the_patch_is_found(path, damage):
    data = bytearray(PACKED if isinstance(damage, str) else PACKED[:-damage])
    if isinstance(damage, str):
        data[-6 if damage == "checksum" else -20_000] ^= 1
    path.write_bytes(data)
    for _ in range(2):
        with pytest.raises(OSError, match="a.nii.gz"):
            ours.CropByROI([0, 0, 0, 4, 4, 4])(ours.Volume(path))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_later_patches_inflate_only_their_slices(tmp_path):
    def bytes_read():
        with open("/proc/self/io") as file:
            return int(file.readline().split()[1])

    (tmp_path / "a.nii.gz").write_bytes(PACKED)
    volume, crop = ours.Volume(tmp_path / "a.nii.gz"), ours.CropByROI([BOXES[1], BOXES[3]])
    crop(volume)
    before = bytes_read()
    with warnings_are("error"):
        crop(volume)
    assert bytes_read() - before < 0.6 * len(PACKED)


def test_without_the_extra_it_is_said_to_be_slow_once(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "indexed_gzip", None)
    (tmp_path / "a.nii.gz").write_bytes(PACKED)
    gzipped._say_once_that_gzip_is_slow.cache_clear()
    with pytest.warns(UserWarning, match=r"monai_fgbg\[gzip\].*PatchCacheDataset"):
        ours.CropByROI(BOXES)(ours.Volume(tmp_path / "a.nii.gz"))
    with warnings_are("error"):
        ours.CropByROI(BOXES)(ours.Volume(tmp_path / "a.nii.gz"))
