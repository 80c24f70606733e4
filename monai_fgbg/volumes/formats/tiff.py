"""TIFF and its kin. tifffile parses and decodes; this picks the tiles or strips that a window touches."""

from __future__ import annotations

import math
import os
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from ..._core.limits import require_loadable
from ..._core.optional import import_extra
from ...geometry.plan import Window
from ...rules.files import partial_set
from .jpeg import shortened
from .mapped import MappedReader
from .reader import Opened, Reader, Stamp, bare_meta, errors_naming, require_level, require_unchanged, stamp_of
from .tiff_tags import axes_of, calibration_of, series_number, why_not_the_set
from .tiles import CACHE_BYTES, decoded, pieces, stored_bytes

SUFFIXES = (".tif", ".tiff", ".btf", ".tf8", ".tf2", ".svs")
_JPEG = (6, 7, 33007, 34892)
_NEW_JPEG = 7
_RGB, _YCBCR = 2, 6


@dataclass(frozen=True, eq=False)
class _Page:
    """Where the tiles or strips of one page lie in their file, and how to decode them."""

    path: str
    stamp: Stamp
    offsets: np.ndarray
    lengths: np.ndarray
    decode: Callable[[bytes, int], Any]
    decode_colors: Callable[[bytes], np.ndarray] | None  # for plain color JPEG, of any height


class _Layout(NamedTuple):
    """Where the segments of one level are. Shapes have tifffile's axes: samples, depth, height, width, samples."""

    pages: Sequence[_Page]
    page_shape: tuple[int, ...]
    segment_shape: tuple[int, ...]
    page_axes: tuple[int | None, ...]  # the axis of the level that each is, unless its length is 1
    dtype: np.dtype
    fill: Any


@dataclass(frozen=True, eq=False)
class TiffReader(Reader):
    """Reads one `level` of one `series` of a TIFF file."""

    path: str
    stamp: Stamp
    series: int
    level: int
    segments: tuple[int, ...]

    kind = "tiff"

    @property
    def grain(self) -> tuple[int, ...]:
        return self.segments

    def read(self, window: Window) -> np.ndarray:
        with errors_naming(self.path):
            require_unchanged(self.path, self.stamp)
            layout = _layout(self.path, self.stamp, self.series, self.level)
            inside = [slice(0, 1) if axis is None else window[axis] for axis in layout.page_axes]
            outer = [axis for axis in range(len(window)) if axis not in layout.page_axes]
            pages = _flat_numbers([window[axis] for axis in outer], [self.shape[axis] for axis in outer])
            voxels = np.empty((len(pages), *(axis.stop - axis.start for axis in inside)), layout.dtype)
            for number, out in zip(pages, voxels):
                if (page := layout.pages[number]).path != self.path:
                    require_unchanged(page.path, page.stamp)
                _read_page(layout, page, inside, out)
        return voxels.reshape([axis.stop - axis.start for axis in window])


def _flat_numbers(window: Sequence[slice], shape: Sequence[int]) -> list[int]:
    numbers = [0]
    for axis, length in zip(window, shape):
        numbers = [number * length + at for number in numbers for at in range(axis.start, axis.stop)]
    return numbers


def _read_page(layout: _Layout, page: _Page, window: Sequence[slice], out: np.ndarray) -> None:
    size = math.prod(layout.segment_shape) * layout.dtype.itemsize
    # The tiles of a large slide seldom come again, so there it pays more to decode only the rows that are needed.
    in_part = page.decode_colors is not None and size * len(page.offsets) > 8 * CACHE_BYTES
    for number, in_tile, in_window in pieces(window, layout.segment_shape, layout.page_shape):
        if not (page.offsets.item(number) and page.lengths.item(number)):  # sparse files leave out empty tiles
            out[in_window] = layout.fill
        else:
            segment = _segment(page, number, in_tile[2].stop) if in_part else decoded(_segment, size, page, number)
            out[in_window] = segment[in_tile]


def _segment(page: _Page, number: int, rows: int | None = None) -> np.ndarray:
    data = stored_bytes(page.path, page.stamp, page.offsets.item(number), page.lengths.item(number))
    if rows and page.decode_colors and (top := shortened(data, rows)):
        return page.decode_colors(top)[None, None]
    return page.decode(data, number)[0][None]


@contextmanager
def _tiff_file(path: str) -> Iterator[Any]:
    tifffile = import_extra("tifffile", "tiff", "Reading TIFF")
    # By default it compares only three pages of a plain stack, and takes the others to be alike.
    with tifffile.TiffFile(path, is_uniform=False) as file:
        _require_all_pages(file)
        # A stack that was written page by page describes each page as an image of its own.
        forms = {(each.kind, each.shape, each.dtype) for each in file.series}
        if len(file.series) == 1 or len(forms) > 1 or file.series[0].kind != "shaped" or len(file.series[0]) > 1:
            yield file
            return
    with tifffile.TiffFile(path, is_uniform=False, is_shaped=False) as file:
        yield file


def _require_all_pages(file: Any) -> None:
    """tifffile only logs a lost tag or page, and then gives other axes or a shorter stack."""
    if not len(file.pages):
        raise ValueError("it has no pages, so it is truncated or damaged")
    file.filehandle.seek(file.pages.first.offset)
    if struct.unpack(file.tiff.tagnoformat, file.filehandle.read(file.tiff.tagnosize))[0] > len(file.pages.first.tags):
        raise ValueError("some tags of its first page cannot be read, so it is truncated or damaged")
    file.filehandle.seek(file.pages.next_page_offset)
    if file.filehandle.read(file.tiff.offsetsize) != bytes(file.tiff.offsetsize):
        raise ValueError(f"its pages break off after {len(file.pages)}, so it is truncated or damaged")
    if file.is_imagej and not file.is_ome and file.series[0].kind != "imagej":
        raise ValueError("its pages do not match its ImageJ description, so it is truncated or damaged")


@lru_cache(maxsize=1024)
def _layout(path: str, stamp: Stamp, series: int, level: int) -> _Layout:
    """It holds no open file, so threads and forked workers share it."""
    with _tiff_file(path) as file:
        image = file.series[series].levels[level]
        first = image.keyframe
        if first.compression != 1:
            import_extra("imagecodecs", "tiff", "Reading compressed TIFF")
        if first.photometric == _YCBCR and first.compression in (1, 5, 8):
            raise ValueError("its colors are YCbCr without JPEG compression; convert it to RGB")
        rows = (first.tiledepth, first.tilelength, first.tilewidth)
        segment_shape = (1, *(rows if first.is_tiled else (1, first.rowsperstrip, first.imagewidth)), first.shaped[-1])
        require_loadable(segment_shape, "a tile or strip")
        count = math.prod(-(-length // size) for length, size in zip(first.shaped, segment_shape))
        pages = [_page(page, number, count) for number, page in enumerate(image)]
        if len(pages) * first.size != image.size:
            raise ValueError(f"its {len(pages)} pages do not fill the shape {image.shape}")
        return _Layout(pages, first.shaped, segment_shape, _page_axes(image), first.dtype, first.nodata)


def _page(page: Any, number: int, segments: int) -> _Page:
    if page is None:
        raise ValueError(f"its page {number} is missing; an OME-TIFF needs all its files in one folder")
    path, first = page.parent.filehandle.path, page.keyframe
    stamp = stamp_of(os.stat(path))
    offsets, lengths = np.array(page.dataoffsets, np.int64), np.array(page.databytecounts, np.int64)
    if min(len(offsets), len(lengths)) < segments or (offsets + lengths).max() > stamp[0]:
        raise OSError(f"{path} is truncated: some of its tiles or strips are missing.")
    tables = {"jpegtables": page.jpegtables, "jpegheader": first.jpegheader} if first.compression in _JPEG else {}
    return _Page(path, stamp, offsets, lengths, partial(first.decode, **tables), _color_decoder(page))


def _color_decoder(page: Any) -> Callable[[bytes], np.ndarray] | None:
    """Aperio stores RGB in streams that do not say so, and that a decoder would take for YCbCr."""
    first = page.keyframe
    is_plain = first.compression == _NEW_JPEG and first.jpegheader is None and first.shaped[-1] == 3
    if not is_plain or first.photometric not in (_RGB, _YCBCR):
        return None
    stored = "RGB" if first.photometric == _RGB and not first.is_jfif else None
    decode = import_extra("imagecodecs", "tiff", "Reading compressed TIFF").jpeg8_decode
    return partial(decode, tables=page.jpegtables, colorspace=stored, outcolorspace="RGB")


def _page_axes(image: Any) -> tuple[int | None, ...]:
    """The axes of a page are the last of its series, apart from those of length 1."""
    longer = [axis for axis, length in enumerate(image.shape) if length > 1]
    found = [longer.pop() if length > 1 and longer else None for length in reversed(image.keyframe.shaped)][::-1]
    if tuple(1 if axis is None else image.shape[axis] for axis in found) != image.keyframe.shaped:
        raise ValueError(f"its pages of shape {image.keyframe.shape} are not slices of its shape {image.shape}")
    return tuple(found)


def begins_as_tiff(start: bytes) -> bool:
    """Whether the first bytes of a file are those of a TIFF. A DICOM file may begin as one too."""
    return start[:4] in (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+") and start[128:132] != b"DICM"


def open_tiff(path: str, level: int, dataset: str | int | None) -> Opened:
    """Open a TIFF file. `dataset` picks its series."""
    opened, fault = _described(path, stamp_of(os.stat(path)), level, dataset)
    partial_set(path, fault)
    return opened._replace(meta=bare_meta())


@lru_cache(maxsize=1024)
def _described(path: str, stamp: Stamp, level: int, dataset: str | int | None) -> tuple[Opened, str | None]:
    """The image, and why it is only a part of its set of files, if it is."""
    with _tiff_file(path) as file:
        series = series_number(file.series, dataset)
        require_level(level, len(file.series[series].levels))
        image = file.series[series].levels[level]
        reader: Reader
        if image.dataoffset is not None and not image.is_multifile and image.keyframe.photometric != _YCBCR:
            dtype = image.dtype.newbyteorder(file.byteorder).str
            reader = MappedReader(image.shape, path, stamp, image.dataoffset, dtype, fortran=False)
        else:
            layout = _layout(path, stamp, series, level)
            sizes = dict(zip(layout.page_axes, layout.segment_shape))
            segments = tuple(sizes.get(axis, 1) for axis in range(image.ndim))
            reader = TiffReader(image.shape, path, stamp, series, level, segments)
        axes, calibration = axes_of(file, image), calibration_of(file, series, level)
        return Opened(reader, image.dtype, {}, axes=axes, calibration=calibration), why_not_the_set(file, image)
