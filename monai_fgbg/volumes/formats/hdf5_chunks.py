"""Reading a dataset past h5py, which lets only one thread work. h5py says where the bytes are."""

from __future__ import annotations

import importlib
import importlib.util
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...geometry.plan import Window
from .mapped import MappedReader
from .reader import Stamp
from .tiles import CACHE_BYTES, decoded, pieces, stored_bytes

_DEFLATE, _SHUFFLE, _LZF = 1, 2, 32000
_MOST_CHUNKS = 200_000  # listing these takes about half a second
_SMALL_BYTES = CACHE_BYTES // 16


@dataclass(frozen=True, eq=False)
class _Chunks:
    """Where the chunks of an HDF5 dataset lie in their file, so that threads can decode them without HDF5's lock."""

    path: str
    stamp: Stamp
    shape: tuple[int, ...]
    chunk: tuple[int, ...]
    dtype: np.dtype
    fill: Any
    filters: tuple[int, ...]
    places: np.ndarray  # for each chunk: its offset, its length, and a bit for each filter that it has skipped

    def read(self, window: Window) -> np.ndarray:
        out = np.empty([axis.stop - axis.start for axis in window], self.dtype)
        size = math.prod(self.chunk) * self.dtype.itemsize
        for number, in_chunk, in_window in pieces(window, self.chunk, self.shape):
            is_stored = self.places.item(number, 1)
            out[in_window] = decoded(_decode, size, self, number)[in_chunk] if is_stored else self.fill
        return out

    def read_small(self, window: Window) -> np.ndarray:
        """Decoded chunks are kept side by side, since joining many small ones takes longer than copying a window."""
        voxels, missing = decoded(_undecoded, math.prod(self.shape) * self.dtype.itemsize, self)
        touched = tuple([slice(axis.start // size, -(-axis.stop // size)) for axis, size in zip(window, self.chunk)])
        if np.count_nonzero(missing[touched]):
            for at in map(tuple, np.argwhere(missing[touched]) + [axis.start for axis in touched]):
                own = voxels[tuple([slice(first * size, (first + 1) * size) for first, size in zip(at, self.chunk)])]
                number = int(np.ravel_multi_index(at, missing.shape))
                own[...] = _decode(self, number)[tuple(map(slice, own.shape))]
                missing[at] = False  # last, so that another thread at worst writes the same voxels again
        return voxels[window]


def _undecoded(chunks: _Chunks) -> tuple[np.ndarray, np.ndarray]:
    """Room for all voxels, and for each chunk whether it is still missing there."""
    return np.empty(chunks.shape, chunks.dtype), np.ones(_counts(chunks.shape, chunks.chunk), bool)


def _counts(shape: Sequence[int], chunk: Sequence[int]) -> list[int]:
    return [-(-length // size) for length, size in zip(shape, chunk)]


def _decode(chunks: _Chunks, number: int) -> np.ndarray:
    offset, length, skipped = chunks.places[number].tolist()
    if not length:
        return np.broadcast_to(np.asarray(chunks.fill, chunks.dtype), chunks.chunk)
    size = math.prod(chunks.chunk) * chunks.dtype.itemsize
    data: Any = stored_bytes(chunks.path, chunks.stamp, offset, length)
    for at, kind in reversed([*enumerate(chunks.filters)]):
        if skipped >> at & 1 or (kind == _SHUFFLE and chunks.dtype.itemsize == 1):
            continue
        codecs = importlib.import_module("imagecodecs")
        if kind == _SHUFFLE:
            data = codecs.byteshuffle_decode(np.frombuffer(data, f"u{chunks.dtype.itemsize}"))
        else:
            data = (codecs.deflate_decode if kind == _DEFLATE else codecs.lzf_decode)(data, out=size)
    return np.frombuffer(data, chunks.dtype).reshape(chunks.chunk)


def direct_reading(dataset: Any, path: str, stamp: Stamp) -> Callable[[Window], Any] | None:
    """A function that reads windows of `dataset` without HDF5. It is None for one that only HDF5 itself can read, such
    as a virtual one or one with another filter.
    """
    settings, dtype, h5t = dataset.id.get_create_plist(), dataset.dtype, importlib.import_module("h5py.h5t")
    is_plain = dtype.itemsize <= 8 and dataset.id.get_type() == h5t.py_create(dtype, logical=True)
    if not is_plain or dataset.file.userblock_size or dataset.is_virtual or dataset.external:
        return None
    if dataset.chunks is None:
        offset = dataset.id.get_offset()
        return None if offset is None else MappedReader(dataset.shape, path, stamp, offset, dtype.str, False).read
    filters = tuple(settings.get_filter(at)[0] for at in range(settings.get_nfilters()))
    counts = _counts(dataset.shape, dataset.chunks)
    if not set(filters) <= {_DEFLATE, _SHUFFLE, _LZF} or (filters and importlib.util.find_spec("imagecodecs") is None):
        return None
    if not 0 < math.prod(counts) <= _MOST_CHUNKS or not hasattr(dataset.id, "chunk_iter"):
        return None
    places = np.zeros((*counts, 3), np.int64)

    def note(own: Any) -> None:
        at = tuple([first // size for first, size in zip(own.chunk_offset, chunk)])
        places[at] = own.byte_offset, own.size, own.filter_mask

    chunk = dataset.chunks
    dataset.id.chunk_iter(note)
    chunks = _Chunks(path, stamp, dataset.shape, chunk, dtype, dataset.fillvalue, filters, places.reshape(-1, 3))
    return chunks.read_small if dataset.nbytes <= _SMALL_BYTES else chunks.read
