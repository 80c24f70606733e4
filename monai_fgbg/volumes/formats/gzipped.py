"""Windows of an array in a gzip file. With indexed_gzip, only the first read inflates all of it."""

from __future__ import annotations

import gzip
import importlib
import importlib.util
import io
import math
import os
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np
from isal import igzip, isal_zlib
from nibabel.fileslice import calc_slicedefs, read_segments, threshold_heuristic

from ..._core.limits import require_loadable
from ..._core.warnings import warn
from ...geometry.plan import Window
from .reader import Stamp, require_unchanged

MAX_RATIO = 1032  # deflate cannot compress further
SEEK_POINTS = 64  # each keeps 32 KiB
MIN_SPACING = 1 << 18
BLOCK_BYTES = 1 << 20
GZIP_ERRORS: Any = gzip.BadGzipFile, EOFError, zlib.error, isal_zlib.error


def has_seek_index() -> bool:
    """Whether indexed_gzip is installed, which lets a read begin in the middle of a gzip file."""
    return importlib.util.find_spec("indexed_gzip") is not None


def require_plausible(path: str, stamp: Stamp, shape: tuple[int, ...], dtype: np.dtype) -> None:
    """Refuse a gzip file whose header states more voxels than its size can hold, or than can be loaded."""
    require_loadable(shape, "a gzip file")
    if math.prod(shape) * dtype.itemsize > MAX_RATIO * stamp[0]:
        raise OSError(f"{path} is truncated: its {stamp[0]} bytes cannot hold the shape {shape}.")


def read_window(
    path: str, stamp: Stamp, window: Window, shape: tuple[int, ...], dtype: np.dtype, offset: int
) -> np.ndarray:
    """Read a window of a gzipped array that is stored in Fortran order."""
    spacing = max(math.prod(shape) * dtype.itemsize // SEEK_POINTS, MIN_SPACING)
    # Each seek inflates from a seek point, so shorter gaps are read through. `fileslice` itself ignores the heuristic.
    heuristic = partial(threshold_heuristic, skip_thresh=spacing)
    segments, read_shape, rest = calc_slicedefs(window, shape, dtype.itemsize, offset, "F", heuristic)

    def cut(stream: Any) -> np.ndarray:
        data = read_segments(stream, segments, math.prod(read_shape) * dtype.itemsize)
        return np.ndarray(read_shape, dtype, data, order="F")[rest]

    is_whole = all(axis.stop - axis.start == length for axis, length in zip(window, shape))
    with open(path, "rb") as file:
        require_unchanged(path, stamp, os.fstat(file.fileno()))
        if is_whole or not has_seek_index():
            if not is_whole:
                _say_once_that_gzip_is_slow()
            with igzip.open(file) as stream:
                values = cut(stream)
                stream.seek(0, os.SEEK_END)  # only the checksum at the end shows that the voxels are right
            return values
        with _indexed(file, spacing) as stream:
            stream.import_index(fileobj=io.BytesIO(_seek_points(path, stamp, spacing)))
            return cut(stream)


def inflate_into(path: str, content: Any) -> int:
    """Fill the bytes `content` with the start of what the gzip file at `path` holds, and return the whole length.

    All members are read to their ends, so a wrong checksum or length raises one of `GZIP_ERRORS`.
    """
    with suppress(gzip.BadGzipFile, EOFError):
        return _inflate(igzip.open, path, memoryview(content))
    return _inflate(gzip.open, path, memoryview(content))  # ISA-L cannot tell damage from bytes after the last member


def _inflate(opened: Callable[[str], Any], path: str, memory: memoryview) -> int:
    length, rest = 0, bytearray(BLOCK_BYTES)
    with opened(path) as stream:
        try:
            while count := stream.readinto1(memory[length : length + BLOCK_BYTES] or rest):
                length += count
        except gzip.BadGzipFile as error:  # other bytes may follow the last member, as gzip itself allows
            if opened is not gzip.open or length < max(len(memory), 1) or not str(error).startswith("Not a gzipped"):
                raise
    return length


def _indexed(file: Any, spacing: int) -> Any:
    return importlib.import_module("indexed_gzip").IndexedGzipFile(
        fileobj=file, spacing=spacing, readbuf_size=1 << 17, buffer_size=1 << 12
    )


@lru_cache(maxsize=256)
def _seek_points(path: str, stamp: Stamp, spacing: int) -> bytes:
    """Building them checks the whole file. As bytes, they are shared by threads and forked workers."""
    points = io.BytesIO()
    with open(path, "rb") as file:
        with _indexed(file, spacing) as stream:
            stream.build_full_index()
            stream.export_index(fileobj=points)
            length = stream.seek(0, os.SEEK_END)
        # indexed_gzip takes a missing trailer for the end. A file of several members has another length there too.
        file.seek(-4, os.SEEK_END)
        if int.from_bytes(file.read(), "little") != length % 2**32:
            inflate_into(path, bytearray())
    return points.getvalue()


@cache
def _say_once_that_gzip_is_slow() -> None:
    warn(
        "Gzip cannot seek, so each read from a .nii.gz Volume inflates the whole file. Install the extra "
        "monai_fgbg[gzip], or have PatchCacheDataset store it once in a form that is fast to crop.",
        stacklevel=2,
    )
