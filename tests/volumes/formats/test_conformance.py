"""Every reader keeps one contract: what it gives equals what is cut from the loaded image."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import h5py
import monai.transforms as mt
import numpy as np
import pytest
import torch
import zarr
from monai.data import DataLoader, Dataset, MetaTensor
from numcodecs import Blosc

import monai_fgbg as ours
from tests.helpers import KEYS, assert_same, dress
from tests.helpers.files import CHANNELS, FILES, VALUES, ZARR_FORMATS, assert_conforms, bare, hdf5, loaded, write_zarr


def open_zarr_array(folder):
    write_zarr(folder / "a.zarr", VALUES, ZARR_FORMATS[-1])
    return zarr.open(str(folder / "a.zarr"), mode="r"), {}, bare(VALUES[None])


def open_hdf5_dataset(folder):
    path, options, expected = hdf5(chunks=True)(folder)
    return h5py.File(path)[options.pop("dataset")], options, expected


OBJECTS = {
    "open zarr": open_zarr_array,
    "open hdf5": open_hdf5_dataset,
    "array": lambda _: (VALUES[None, ::-1], {}, MetaTensor(VALUES[None, ::-1].copy())),
    "metatensor": lambda _: (dress(VALUES[None], "meta", "fortran"), {}, dress(VALUES[None], "meta")),
    "tensor channels": lambda _: (torch.tensor(CHANNELS), {"channel_dim": 3}, MetaTensor(CHANNELS).permute(3, 0, 1, 2)),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", [*FILES, *OBJECTS])
def test_reader(name, tmp_path, any_block_size):
    source, options, expected = (FILES | OBJECTS)[name](tmp_path)
    volume = assert_conforms(source, options, expected)
    assert_same(ours.map_binary_to_indices(volume), mt.utils.map_binary_to_indices(expected))
    assert_same(ours.map_classes_to_indices(volume, 8), mt.utils.map_classes_to_indices(expected, 8))
    if len(expected) == 1:
        assert_same(
            ours.region_table(volume, volume, connected=True), ours.region_table(expected, expected, connected=True)
        )
        mine, theirs = (
            module.RandWeightedCrop((3,) * (expected.ndim - 1), 16).set_random_state(0) for module in (ours, mt)
        )
        assert_same(mine(volume, volume), theirs(expected, expected))


@pytest.mark.parametrize(
    "name", ["anatomical.nii", "example_nifti2.nii.gz", "functional.nii", "resampled_anat_moved.nii"]
)
def test_real_nifti(name, real_data):
    assert_conforms(real_data / "formats" / name, {}, loaded(real_data / "formats" / name))


def test_real_ome_zarr(real_data):
    root = real_data / "formats/tubhiswt4D_sub.zarr"
    for path, add_channel in ((root, slice(None)), (root / "labels/embryo", None)):
        voxels = zarr.open(str(path / "2"), mode="r")[1][add_channel].astype(np.float32)
        expected = MetaTensor(voxels, affine=torch.diag(torch.tensor([1.0, 4, 4, 1])))
        assert_conforms(path, {"level": 2, "time": 1}, expected)
    case = ours.ToVolumed(KEYS, level={"label": 2}, time=1)({"image": root, "label": root / "labels/embryo"})
    indices = ours.FgBgToIndicesd("label", compact=True, reference_key="image")(case)
    assert len(indices["label_fg_indices"]) == 16 * int(case["label"].load().count_nonzero())
    with pytest.raises(ValueError, match="3 time points"):
        ours.Volume(root)
    with pytest.raises(OSError, match="embryo"):
        ours.Volume(root / "labels")


@pytest.mark.parametrize("name", ["npy", "nii", "nii.gz", "zarr 2", "tiff strips", "hdf5 chunks", "b2nd", "open hdf5"])
@pytest.mark.slow
def test_forked_workers_after_the_parent_has_read(name, tmp_path):
    source, options, expected = (FILES | OBJECTS)[name](tmp_path)
    volume = ours.Volume(source, **options)
    ours.CropByROI([0, 0, 0, 4, 4, 4])(volume)
    items = [{"image": volume, "roi": [at % 9, at % 7, 0, at % 9 + 4, at % 7 + 4, 4]} for at in range(60)]
    loader = DataLoader(Dataset(items, ours.CropByROId("image", roi_key="roi")), num_workers=2, timeout=60)
    for batch, item in zip(loader, items, strict=True):
        assert torch.equal(batch["image"][0], expected[(slice(None), *map(slice, item["roi"][:3], item["roi"][3:]))])


@pytest.mark.slow
@pytest.mark.parametrize("name", FILES)
def test_threads_share_a_volume(name, tmp_path):
    source, options, expected = FILES[name](tmp_path)
    volume = ours.Volume(source, **options)
    windows = [[slice(at % 7, at % 7 + 4)] * (volume.ndim - 1) for at in range(16)]
    with ThreadPoolExecutor(4) as pool:
        for window, (patch,) in zip(windows, pool.map(lambda window: ours.CropByROI(window)(volume), windows)):
            assert torch.equal(patch, expected[(slice(None), *window)])


def data_file(source):
    source = source[0] if isinstance(source, list) else source
    if source.is_dir():
        chunks = [path for path in source.rglob("*") if path.is_file() and path.name[0].isdigit()]
        return max(chunks, key=lambda path: path.stat().st_size)
    return source.with_suffix(".img") if source.suffix == ".hdr" else source


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("fault", ["missing", "truncated", "replaced"])
def test_faults_name_the_file(name, fault, tmp_path):
    source, options, _ = FILES[name](tmp_path)
    volume = ours.Volume(source, **options)
    volume.load()
    if fault == "truncated":
        lost = 200 if "tif" in name or name == "imagej" else 9  # the last bytes of a TIFF can be unused
        os.truncate(data_file(source), data_file(source).stat().st_size - lost)
    else:
        shutil.move(tmp_path, f"{tmp_path}.old")
        tmp_path.mkdir()
        if fault == "replaced":
            FILES[name](tmp_path)
    with pytest.raises(OSError, match=r"a\.(npy|nii|hdr|img|zarr|tif|h5|b2nd)"):
        volume.load()
    if fault != "replaced":
        with pytest.raises(OSError, match=r"a\.(npy|nii|hdr|img|zarr|tif|h5|b2nd)"):
            ours.Volume(source, **options).load()


@pytest.mark.parametrize("layout", ["2", "2 nested", "3", "3 sharded"])
def test_a_truncated_blosc_chunk_is_found(layout, tmp_path):
    """Noise is stored as it is, so Blosc would copy whatever follows the buffer."""
    if int(layout[0]) not in ZARR_FORMATS:
        pytest.skip("this zarr-python has no format 3")
    noise = np.random.default_rng(0).integers(0, 255, (64, 64), np.uint8)
    path, options = tmp_path / "a.zarr", {"chunks": (32, 32), "dtype": "u1"}
    if layout[0] == "2":
        separator = "/" if "nested" in layout else "."
        array = zarr.create(
            noise.shape, store=str(path), zarr_format=2, compressor=Blosc(), dimension_separator=separator, **options
        )
    else:
        shards = (64, 64) if "sharded" in layout else None
        array = zarr.create_array(
            path, shape=noise.shape, shards=shards, compressors=zarr.codecs.BloscCodec(), **options
        )
    array[...] = noise
    np.testing.assert_array_equal(ours.Volume(path).load()[0], noise)
    os.truncate(data_file(path), data_file(path).stat().st_size - 5)
    with pytest.raises(OSError, match="a.zarr"):
        ours.Volume(path).load()
