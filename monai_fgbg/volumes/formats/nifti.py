"""NIfTI-1 and NIfTI-2, as one file or a header and image pair."""

from __future__ import annotations

import gzip
import os
import warnings
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from monai.transforms.io.array import switch_endianness
from monai.utils import MetaKeys
from nibabel.fileslice import fileslice
from nibabel.volumeutils import apply_read_scaling

from ..._core.interop import NiftiHeaderReader
from ...geometry.plan import Window
from .mapped import MappedReader
from .reader import Opened, Reader, Stamp, errors_naming, require_numeric, require_unchanged, stamp_of

SUFFIXES = (".nii", ".nii.gz", ".hdr", ".img", ".hdr.gz", ".img.gz")


@dataclass(frozen=True, eq=False)
class NiftiReader(Reader):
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
        _say_once_that_gzip_is_slow()
        with errors_naming(self.path), gzip.open(self.path) as file:
            require_unchanged(self.path, self.stamp, os.fstat(file.fileno()))
            raw = fileslice(file, window, self.shape, np.dtype(self.dtype), self.offset, order="F")
            while file.read(1 << 20):  # only the checksum at the end shows that the voxels are right
                pass
        return raw


@cache
def _say_once_that_gzip_is_slow() -> None:
    warnings.warn(
        "Gzip cannot seek, so each read from a .nii.gz Volume inflates the whole file. "
        "PatchCacheDataset stores it once in a form that is fast to crop.",
        stacklevel=2,
    )


def open_nifti(path: str) -> Opened:
    stamps = {path: stamp_of(os.stat(path))}  # taken first, so that a file replaced meanwhile is noticed
    header_reader = NiftiHeaderReader()
    image: Any = header_reader.read(path)
    meta = switch_endianness(header_reader.get_data(image)[1], "<")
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
    channel_axis = -1 if meta[MetaKeys.ORIGINAL_CHANNEL_DIM] == -1 else None
    return Opened(reader, reader.scaled(np.zeros(1, proxy.dtype)).dtype, meta, channel_axis)
