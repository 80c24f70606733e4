"""Writing one volume in each format."""

import copy
import io
import pickle

import blosc2
import h5py
import monai.transforms as mt
import nibabel
import numpy as np
import tifffile
import torch
import zarr
from monai.data import MetaTensor

import monai_fgbg as ours
from tests.helpers import AFFINE, assert_same, blobs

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
