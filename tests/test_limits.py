"""Past a limit, the refusal names it and takes little memory. Without the refusal, these would run for hours."""

import gzip
import json
import re
import tracemalloc
from pathlib import Path

import nibabel
import numpy as np
import pytest
import zarr
from monai.transforms import Lambdad

import monai_fgbg as ours
from monai_fgbg._core import limits
from monai_fgbg.cli import main
from tests.helpers import raises_inside_compose

LOADED, SCANNED = f"{limits.MAX_LOADED_VOXELS:,}", f"{limits.MAX_SCANNED_VOXELS:,}"


@pytest.fixture
def vast(tmp_path):
    zarr.open(str(tmp_path / "vast.zarr"), mode="w", shape=(10**6,) * 3, chunks=(64,) * 3, dtype="u1")
    return tmp_path / "vast.zarr"


@pytest.fixture
def liar(tmp_path):
    header = nibabel.Nifti1Header()
    header.set_data_shape((30_000,) * 3)
    (tmp_path / "liar.nii.gz").write_bytes(gzip.compress(header.binaryblock + bytes(99)))
    return tmp_path / "liar.nii.gz"


@pytest.mark.parametrize(
    ("use", "limit"),
    [
        (ours.Volume.load, LOADED),
        (ours.RandSpatialCrop(-1), LOADED),
        (lambda volume: ours.accelerate([ours.RandSpatialCropd("a", -1)])({"a": volume}), LOADED),
        (ours.FgBgToIndices(), LOADED),
        (ours.ClassesToIndices(2), LOADED),
        (ours.PatchContentToIndices(8), LOADED),
        (ours.RegionTable(connected=True), LOADED),
        (lambda volume: ours.FgBgToIndices(compact=True)(volume, reference=volume), LOADED),
        (ours.FgBgToIndices(compact=True), SCANNED),
        (ours.ClassesToIndices(2, compact=True), SCANNED),
        (ours.RegionsToIndices(), SCANNED),
        (ours.RegionTable(), SCANNED),
        (lambda volume: ours.RandWeightedCrop(8)(volume, volume), SCANNED),
    ],
)
def test_a_vast_zarr(vast, use, limit):
    volume = ours.Volume(vast)
    assert ours.CropByROI([5, 5, 5, 9, 9, 9])(volume)[0].shape == (1, 4, 4, 4)
    tracemalloc.start()
    with raises_inside_compose(ValueError, limit):
        use(volume)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1e8


def test_a_small_gzip_that_claims_much(liar):
    with pytest.raises(OSError, match=f"liar.nii.gz.*{LOADED}"):
        ours.Volume(liar)
    header = nibabel.Nifti1Header()
    header.set_data_shape((2000,) * 3)
    liar.write_bytes(gzip.compress(header.binaryblock + bytes(99)))
    with pytest.raises(OSError, match="liar.nii.gz is truncated"):
        ours.Volume(liar)


@pytest.mark.parametrize("command", ["sample", "check"])
def test_the_commands(vast, liar, tmp_path, capsys, command):
    for path, limit in ((vast, SCANNED), (liar, LOADED)):
        (tmp_path / "list.json").write_text(json.dumps([{"image": str(path), "label": str(path)}]))
        flags = ["--label", path, "--out", tmp_path / "out"] if command == "sample" else [tmp_path / "list.json"]
        assert main([command, *map(str, flags)]) == (2 if command == "sample" else 1)
        assert limit in "".join(capsys.readouterr())


@pytest.mark.parametrize("depth", [limits.MAX_JSON_DEPTH + 1, 200_000])
def test_deep_json(tmp_path, capsys, depth):
    deep, message = '{"a": ' + "[" * depth + "]" * depth + "}", f"limit of {limits.MAX_JSON_DEPTH} levels"
    (tmp_path / "list.json").write_text(deep)
    assert main(["check", str(tmp_path / "list.json")]) == 2
    assert message in capsys.readouterr().err
    (tmp_path / ".zgroup").write_text('{"zarr_format": 2}')
    (tmp_path / ".zattrs").write_text(deep)
    with pytest.raises(OSError, match=message):
        ours.Volume(tmp_path)


@pytest.mark.parametrize("depth", [limits.MAX_JSON_DEPTH + 1, 5000])
def test_a_deep_sample_is_not_stored(tmp_path, depth):
    def nest(_):
        value = np.eye(2)
        for _ in range(depth):
            value = [value]
        return value

    dataset = ours.PatchCacheDataset([{"a": 1}], Lambdad("a", nest), tmp_path)
    with pytest.raises(ValueError, match=f"limit of {limits.MAX_JSON_DEPTH} levels"):
        dataset[0]


def test_the_manual_states_each_limit():
    stated = set(re.findall(r"\| ([\d,]+) \|", (Path(__file__).parents[1] / "docs/limits.md").read_text()))
    assert stated == {f"{value:,}" for name, value in vars(limits).items() if name.startswith("MAX_")}
