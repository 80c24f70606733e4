"""NIfTI-1 and NIfTI-2, as one file or a header and image pair."""

from __future__ import annotations

import gzip
import os
from dataclasses import dataclass
from typing import Any

import nibabel
import numpy as np
from monai.transforms.io.array import switch_endianness
from monai.utils import MetaKeys
from nibabel.volumeutils import apply_read_scaling

from ..._core.interop import nifti_metadata
from ...geometry.plan import Window
from .gzipped import read_window, require_plausible
from .mapped import MappedReader
from .reader import Opened, Reader, Stamp, errors_naming, require_numeric, require_unchanged, stamp_of

SUFFIXES = (".nii", ".nii.gz", ".hdr", ".img", ".hdr.gz", ".img.gz")
VECTOR_AXES = "XYZTC"  # as ITK stores channels, with one time point


@dataclass(frozen=True, eq=False)
class NiftiReader(Reader):
    """Reads a NIfTI file, plain or gzipped, and applies its `slope` and `intercept`."""

    path: str
    stamp: Stamp
    header_path: str
    header_stamp: Stamp
    offset: int
    dtype: str
    slope: float
    intercept: float

    kind = "nifti"

    @property
    def seekable(self) -> bool:
        return not self.path.lower().endswith(".gz")

    @property
    def grain(self) -> tuple[int, ...]:
        return self.mapped().grain if self.seekable else self.shape

    def mapped(self) -> MappedReader:
        return MappedReader(self.shape, self.path, self.stamp, self.offset, self.dtype, fortran=True)

    def read(self, window: Window) -> np.ndarray:
        if self.header_path != self.path:
            require_unchanged(self.header_path, self.header_stamp)
        return self.scaled(self.mapped().read(window) if self.seekable else self._inflate(window))

    def scaled(self, raw: np.ndarray) -> np.ndarray:
        return apply_read_scaling(raw, np.float64(self.slope), np.float64(self.intercept))

    def _inflate(self, window: Window) -> np.ndarray:
        with errors_naming(self.path):
            return read_window(self.path, self.stamp, window, self.shape, np.dtype(self.dtype), self.offset)


def nibabel_image(path: str) -> Any:
    """The image with its header as stored. nibabel's `load` would look for ``A.nii.gz`` when given ``A.Nii.gz``."""
    if not path.lower().endswith((".nii", ".nii.gz")):
        return nibabel.load(path)
    with gzip.open(path) if path.lower().endswith(".gz") else open(path, "rb") as file:
        start = file.read(nibabel.Nifti2Header.sizeof_hdr)
        for kind in (nibabel.Nifti1Image, nibabel.Nifti2Image):
            if kind.header_class.may_contain_header(start):
                return kind.from_file_map({"image": nibabel.FileHolder(path, file)})
    hint = "; it is gzipped, so its name must end in .gz" if start.startswith(b"\x1f\x8b") else ""
    raise ValueError(f"it does not start with a NIfTI header{hint}")


def open_nifti(path: str) -> Opened:
    """Open a NIfTI file, with the metadata that `LoadImage` would give it."""
    stamps = {path: stamp_of(os.stat(path))}  # taken first, so that a file replaced meanwhile is noticed
    image = nibabel_image(path)
    meta = switch_endianness(nifti_metadata(image, path), "<")
    proxy = image.dataobj
    require_numeric(proxy.dtype)

    data_path = image.file_map["image"].filename
    header_path = image.file_map.get("header", image.file_map["image"]).filename
    stamps = {name: stamp_of(os.stat(name)) for name in (data_path, header_path)} | stamps
    reader = NiftiReader(
        shape=tuple(map(int, proxy.shape)),
        path=data_path,
        stamp=stamps[data_path],
        header_path=header_path,
        header_stamp=stamps[header_path],
        offset=int(proxy.offset),
        dtype=proxy.dtype.str,
        slope=float(proxy.slope),
        intercept=float(proxy.inter),
    )
    if reader.seekable:
        reader.mapped()  # refuses a truncated file
    else:
        require_plausible(data_path, reader.stamp, reader.shape, proxy.dtype)
    channel_axis = -1 if meta[MetaKeys.ORIGINAL_CHANNEL_DIM] == -1 else None
    axes = VECTOR_AXES if len(reader.shape) == 5 and reader.shape[3] == 1 else None
    return Opened(reader, reader.scaled(np.zeros(1, proxy.dtype)).dtype, meta, channel_axis, axes)
