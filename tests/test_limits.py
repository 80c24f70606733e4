"""Past a limit, the refusal names it and takes little memory. Without the refusal, these would run for hours."""

import gzip
import json
import re
import tracemalloc
from pathlib import Path

import monai.transforms as mt
import nibabel
import numpy as np
import pytest
import zarr
from monai.transforms import Lambdad

import monai_fgbg as ours
from monai_fgbg._core import limits
from monai_fgbg._core.names import root_cause
from monai_fgbg.cli import main
from tests.helpers import KEYS, raises_inside_compose, two_channel_case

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


@pytest.mark.parametrize(
    ("step", "argument", "limit"),
    [
        (mt.RandGaussianSmoothd("image", (1, 1e6)), "sigma_x", limits.MAX_SIGMA),
        (mt.GaussianSmoothd("image", 1e6), "sigma", limits.MAX_SIGMA),
        (mt.RandGaussianSharpend("image", sigma2_z=1e6), "sigma2_z", limits.MAX_SIGMA),
        (mt.OneOf([mt.Rand3DElasticd("image", (1e6, 1e6), (1, 2))]), "sigma_range", limits.MAX_SIGMA),
        (mt.RandCoarseDropoutd("image", 10**9, 2), "holes", limits.MAX_HOLES),
        (mt.RandCoarseShuffled("image", 1, 2, max_holes=10**9), "max_holes", limits.MAX_HOLES),
        (mt.RandBiasFieldd("image", 1000), "degree", limits.MAX_DEGREE),
        (mt.RandHistogramShiftd("image", 10**9), "num_control_points", limits.MAX_CONTROL_POINTS),
        (mt.AsDiscreted("label", to_onehot=10**9), "to_onehot", limits.MAX_CLASSES),
        *(
            (kind("image", size), "spatial_size", limits.MAX_PADDED_VOXELS)
            for kind in (mt.SpatialPadd, mt.ResizeWithPadOrCropd, mt.Resized, mt.RandAffined)
            for size in (100_000, (100_000,) * 3)
            if (kind, size) not in [(mt.Resized, 100_000), (mt.RandAffined, (100_000,) * 3)]  # which MONAI refuses
        ),
        (mt.Resized("image", 100_000, "longest"), "spatial_size", limits.MAX_PADDED_VOXELS),
        (mt.Rand3DElasticd("image", (1, 2), (1, 2), 100_000), "spatial_size", limits.MAX_PADDED_VOXELS),
        (mt.BorderPadd("image", 100_000), "spatial_border", limits.MAX_PADDED_VOXELS),
        (mt.Zoomd("image", 1e5, keep_size=False), "zoom", limits.MAX_PADDED_VOXELS),
        (mt.RandCropByPosNegLabeld(KEYS, "label", 2, num_samples=10**9), "num_samples", limits.MAX_SAMPLES),
    ],
)
def test_an_argument_of_a_step(step, argument, limit):
    with pytest.raises((ValueError, RuntimeError)) as caught:
        ours.accelerate([mt.RandSpatialCropd(KEYS, 4), step], allow="separate-moves")(two_channel_case((6, 6, 6)))
    cause = root_cause(caught.value)
    assert type(cause) is ValueError and argument in str(cause) and f"limit of {limit:,}" in str(cause)
