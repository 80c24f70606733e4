"""Stand-ins for the libraries with which nnU-Net reads scans and writes probabilities. They use ISA-L for zlib."""

from __future__ import annotations

import io
import os
import zipfile
from typing import Any

import nibabel
import numpy as np
from isal import igzip, isal_zlib

from ..volumes.formats.gzipped import GZIP_ERRORS
from .overrides import Overridden

_HEADER_BYTES = 348
_PIECE_BYTES = 1 << 19  # each is copied once more, while it is in the cache


def simple_itk(sitk: Any) -> Overridden:
    """For `SimpleITKIO.read_images`. The geometry is always SimpleITK's, and so are the voxels of an unusual file."""

    def read(path: Any) -> Any:
        if (voxels := _plain_voxels(os.fspath(path))) is not None:
            reader = sitk.ImageFileReader()
            reader.SetFileName(os.fspath(path))
            reader.ReadImageInformation()
            if reader.GetSize() == voxels.shape[::-1] and min(reader.GetSpacing()) > 0:
                image = sitk.Image([1, 1, 1], sitk.sitkUInt8)  # whose setters treat -0.0 as in `ReadImage`
                for name in ("Spacing", "Origin", "Direction"):
                    getattr(image, f"Set{name}")(getattr(reader, f"Get{name}")())
                return Overridden(image, voxels=voxels)
        return sitk.ReadImage(path)

    def array_of(image: Any) -> np.ndarray:
        return image.voxels if isinstance(image, Overridden) else sitk.GetArrayFromImage(image)

    return Overridden(sitk, ReadImage=read, GetArrayFromImage=array_of)


def _plain_voxels(path: str) -> np.ndarray | None:
    """Those of a .nii.gz with three axes and unscaled, finite numbers. None for any other file."""
    if not path.endswith(".nii.gz"):
        return None
    with open(path, "rb") as compressed:
        if compressed.read(2) != b"\x1f\x8b":
            return None
    try:
        with igzip.open(path) as file:
            if (start := file.read(_HEADER_BYTES))[344:] != b"n+1\0":
                return None
            header = nibabel.Nifti1Header.from_fileobj(io.BytesIO(start), check=False)
            shape, offset = header.get_data_shape(), header.get_data_offset()
            is_scaled = header["scl_inter"] != 0 or header["scl_slope"] not in (0, 1)
            if (
                len(shape) != 3
                or min(shape) < 2
                or header.get_data_dtype().kind not in "iuf"
                or is_scaled
                or offset < _HEADER_BYTES + 4
            ):
                return None
            file.seek(offset)
            voxels = np.empty(shape[::-1], header.get_data_dtype())
            pieces = np.array_split(voxels.reshape(-1).view(np.uint8), voxels.nbytes // _PIECE_BYTES + 1)
            if sum(map(file.readinto, pieces)) != voxels.nbytes:
                raise EOFError("it has too few voxels")
            file.read(1)  # which reaches the checksum
    except GZIP_ERRORS as error:
        raise ValueError(f"{path} is damaged: {error}") from error
    return voxels if voxels.dtype.kind != "f" or np.isfinite(voxels).all() else None  # SimpleITK reads NaN as 0


def numpy_for_export(numpy: Any) -> Overridden:
    """For `export_prediction_from_logits`, which spends half of its time on compressing the probabilities."""
    return Overridden(numpy, savez_compressed=_save_compressed)


def _save_compressed(path: str, **arrays: np.ndarray) -> None:
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                # zipfile has no public way to choose a library. If it ignores this one, it is only slower.
                member._compressor = isal_zlib.compressobj(1, wbits=-15)  # type: ignore[attr-defined]
                np.lib.format.write_array(member, array)
