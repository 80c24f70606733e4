"""Every reader keeps one contract: what it gives equals what is cut from the loaded image."""

import copy
import io
import os
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor

import blosc2
import h5py
import monai.transforms as mt
import nibabel
import numpy as np
import pytest
import tifffile
import torch
import zarr
from monai.data import DataLoader, Dataset, MetaTensor
from numcodecs import Blosc

import monai_fgbg as ours
from tests.helpers import AFFINE, KEYS, assert_same, blobs, dress

VALUES = blobs((13, 18, 11), classes=4)[1][0].astype(np.int16)
CHANNELS = np.stack([VALUES, VALUES[::-1]], axis=-1)
CHANNELS_FIRST = np.moveaxis(CHANNELS, -1, 0)
COLORS = blobs((40, 35, 3), classes=4)[1][0].astype(np.uint8)
ZARR_FORMATS = (2, 3) if int(zarr.__version__.split(".")[0]) > 2 else (2,)


def loaded(path, channel_dim=None, reader=None):
    return mt.EnsureChannelFirst(channel_dim=channel_dim)(mt.LoadImage(reader)(path))


def npy(array, **options):
    def make(folder):
        np.save(folder / "a.npy", array)
        return folder / "a.npy", options, loaded(folder / "a.npy", **options)

    return make


def nifti(name, array=VALUES, kind=nibabel.Nifti1Image, endianness="<", scaling=None):
    def make(folder):
        header = kind.header_class(endianness=endianness)
        header.set_data_dtype(array.dtype)
        image = kind(array, AFFINE, header)
        if scaling:
            image.header.set_slope_inter(*scaling)
        nibabel.save(image, folder / name)
        return folder / name, {}, loaded(folder / name, reader="NibabelReader")

    return make


def stacked(folder):
    paths = [nifti(name, array)(folder)[0] for name, array in (("a.nii", VALUES), ("b.nii.gz", VALUES[::-1]))]
    return paths, {}, loaded(paths)


def joined(*arrays):
    def make(folder):
        paths = [nifti(f"{name}.nii", array)(folder)[0] for name, array in zip("abc", arrays)]
        return paths, {}, loaded(paths)

    return make


def bare(voxels, *spacing):
    affine = torch.diag(torch.tensor([*spacing, *[1.0] * (4 - len(spacing))], dtype=torch.float64))
    return MetaTensor(voxels.astype(np.float32), affine=affine)


def tiff(array, expected, **how):
    def make(folder):
        tifffile.imwrite(folder / "a.tif", array, **how)
        return folder / "a.tif", {}, expected.clone()

    return make


def hdf5(**how):
    def make(folder):
        with h5py.File(folder / "a.h5", "w") as file:
            file["other"] = VALUES
            file.create_dataset("scans/raw", data=CHANNELS, **how)
        return folder / "a.h5", {"dataset": "scans/raw", "channel_dim": -1}, bare(CHANNELS_FIRST)

    return make


def b2nd(folder):
    """As nnU-Net saves a case."""
    cparams = {"codec": blosc2.Codec.LZ4HC, "clevel": 5}
    layout = {"chunks": (1, 8, 8, 8), "blocks": (1, 4, 4, 4)}
    blosc2.asarray(CHANNELS_FIRST.copy(), urlpath=str(folder / "a.b2nd"), cparams=cparams, **layout)
    return folder / "a.b2nd", {}, bare(CHANNELS_FIRST)


def open_zarr_array(folder):
    write_zarr(folder / "a.zarr", VALUES, ZARR_FORMATS[-1])
    return zarr.open(str(folder / "a.zarr"), mode="r"), {}, bare(VALUES[None])


def open_hdf5_dataset(folder):
    path, options, expected = hdf5(chunks=True)(folder)
    return h5py.File(path)[options.pop("dataset")], options, expected


def write_zarr(path, array, version):
    options = {"zarr_format": version} if len(ZARR_FORMATS) > 1 else {}
    zarr.open(str(path), mode="w", shape=array.shape, dtype=array.dtype, chunks=(5,) * array.ndim, **options)[...] = (
        array
    )


def plain_zarr(version):
    def make(folder):
        write_zarr(folder / "a.zarr", CHANNELS, version)
        return folder / "a.zarr", {"axes": "ZYXC"}, MetaTensor(np.moveaxis(CHANNELS, -1, 0).astype(np.float32))

    return make


def ome_zarr(version):
    def make(folder):
        movie = np.stack([np.zeros_like(VALUES), VALUES])[:, None]
        steps = [{"type": "scale", "scale": [1, 1, 3, 2, 4]}, {"type": "translation", "translation": [0, 0, 1, 2, 3]}]
        pyramid = {
            "axes": [{"name": n, "type": t} for n, t in zip("tczyx", ["time", "channel", "space", "space", "space"])],
            "datasets": [{"path": "fine"}, {"path": "coarse", "coordinateTransformations": steps}],
            "coordinateTransformations": [{"type": "scale", "scale": [1, 1, 10, 1, 1]}],
        }
        options = {"zarr_format": version} if len(ZARR_FORMATS) > 1 else {}
        group = zarr.open_group(str(folder / "a.zarr"), mode="w", **options)
        group.attrs.update({"multiscales": [pyramid]} if version == 2 else {"ome": {"multiscales": [pyramid]}})
        write_zarr(folder / "a.zarr/coarse", movie, version)
        affine = torch.tensor([[30, 0, 0, 10], [0, 2, 0, 2], [0, 0, 4, 3], [0, 0, 0, 1]])
        return folder / "a.zarr", {"level": 1, "time": 1}, MetaTensor(VALUES[None].astype(np.float32), affine=affine)

    return make


FILES = {
    "npy": npy(VALUES),
    "npy fortran big-endian": npy(np.asfortranarray(VALUES.astype(">f8"))),
    "npy channels": npy(CHANNELS, channel_dim=-1),
    "npy 2d uint16": npy(VALUES[0].astype(np.uint16), channel_dim="no_channel"),
    "nii": nifti("a.nii"),
    "nii.gz": nifti("a.nii.gz"),
    "nii scaled": nifti("a.nii", scaling=(2, 1)),
    "nii.gz scaled 4d": nifti("a.nii.gz", CHANNELS, scaling=(0.1, -0.1)),
    "nii big-endian": nifti("a.nii", endianness=">"),
    "nii 2d": nifti("a.nii", VALUES[0]),
    "nifti-2": nifti("a.nii", kind=nibabel.Nifti2Image),
    "pair": nifti("a.hdr", kind=nibabel.Nifti1Pair),
    "stack": stacked,
    "stack of 4d": joined(CHANNELS, VALUES[..., None], CHANNELS[::-1]),
    "tiff stack": tiff(VALUES, bare(VALUES[None])),
    "tiff strips": tiff(VALUES, bare(VALUES[None]), compression="lzw", rowsperstrip=5, byteorder=">", metadata=None),
    "bigtiff rgb tiles": tiff(COLORS, bare(np.moveaxis(COLORS, -1, 0)), tile=(16, 16), bigtiff=True),
    "ome-tiff": tiff(
        CHANNELS_FIRST,
        bare(CHANNELS_FIRST, 2, 1, 0.25),
        ome=True,
        compression="zlib",
        metadata={"axes": "CZYX", "PhysicalSizeZ": 2, "PhysicalSizeX": 250, "PhysicalSizeXUnit": "nm"},
    ),
    "imagej": tiff(
        np.moveaxis(CHANNELS, -1, 1),
        bare(CHANNELS_FIRST, 3, 0.25, 0.5),
        imagej=True,
        resolution=(2, 4),
        metadata={"axes": "ZCYX", "spacing": 3, "unit": "um"},
    ),
    "hdf5": hdf5(),
    "hdf5 chunks": hdf5(chunks=(5, 5, 5, 1), compression="gzip"),
    "b2nd": b2nd,
    **{f"zarr {version}": plain_zarr(version) for version in ZARR_FORMATS},
    **{f"ome-zarr on {version}": ome_zarr(version) for version in ZARR_FORMATS},
}
OBJECTS = {
    "open zarr": open_zarr_array,
    "open hdf5": open_hdf5_dataset,
    "array": lambda _: (VALUES[None, ::-1], {}, MetaTensor(VALUES[None, ::-1].copy())),
    "metatensor": lambda _: (dress(VALUES[None], "meta", "fortran"), {}, dress(VALUES[None], "meta")),
    "tensor channels": lambda _: (torch.tensor(CHANNELS), {"channel_dim": 3}, MetaTensor(CHANNELS).permute(3, 0, 1, 2)),
}


def assert_conforms(source, options, expected):
    volume = ours.ToVolume(**options)(source)
    if "filename_or_obj" in volume.meta and "filename_or_obj" not in expected.meta:
        expected.meta = volume.meta | {"affine": expected.affine}  # MONAI has no Zarr reader to compare the rest with
    assert (volume.shape, volume.dtype) == (expected.shape, expected.dtype)
    assert_same(volume.affine, expected.affine)
    assert_same(volume.load(), expected)

    file = io.BytesIO()
    torch.save(volume, file)
    file.seek(0)
    for twin in (pickle.loads(pickle.dumps(volume)), torch.load(file, weights_only=True)):
        assert_same(twin.load(), expected)
    assert copy.deepcopy(volume) is volume

    label = expected[:1] > expected[:1].float().nanmean()
    crop = mt.RandCropByPosNegLabel(3, label, num_samples=16, allow_smaller=True).set_random_state(0)
    mine = ours.RandCropByPosNegLabel(3, label, num_samples=16, allow_smaller=True).set_random_state(0)
    assert 0 < label.sum() < label.numel()
    assert_same(mine(volume), crop(expected))
    assert_same(ours.map_binary_to_indices(label, volume, 0.5), mt.utils.map_binary_to_indices(label, expected, 0.5))
    return volume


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
