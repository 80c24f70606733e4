"""Blosc2 arrays: nnU-Net's .b2nd files, and those inside the entries of a compressed patch cache."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from ..._core.optional import import_extra
from ...geometry.plan import Window, all_channels
from .mapped import MAX_OPEN_FILES
from .reader import Opened, Reader, Stamp, bare_meta, errors_naming, require_unchanged, stamp_of


def block_edge(rank: int) -> int:
    """A block is the least that is decompressed. In 3D, 16 read faster than 24 or 32."""
    return {1: 1 << 13, 2: 64, 3: 16}.get(rank, 8)


def blosc1_length(header: bytes) -> int:
    """The length that the header of a Blosc buffer states.

    Blosc trusts it, so a truncated Zarr chunk would decode to wrong voxels.
    """
    return max(int.from_bytes(header[12:16], "little"), 16)


def blosc2_module() -> Any:
    """The module `blosc2`, or an error that names the extra which brings it."""
    return import_extra("blosc2", "blosc2", "A .b2nd file or a compressed patch cache")


def compress(shape: tuple[int, ...], dtype: np.dtype, blocks: Iterable[tuple[Window, np.ndarray]]) -> bytes:
    """The frame of a channel-first array that arrives as spatial windows."""
    blosc2 = blosc2_module()
    edge = block_edge(len(shape) - 1)
    block = (1, *(min(edge, length) for length in shape[1:]))
    chunk = (1, block[1], *(min(16 * side, -(-length // side) * side) for side, length in zip(block[2:], shape[2:])))
    # LZ4HC reads two to three times as fast as Zstandard, for a tenth more space.
    # Blosc2's own threads would not survive the fork that starts a DataLoader worker.
    array = blosc2.zeros(
        shape,
        dtype,
        chunks=chunk,
        blocks=block,
        cparams={"codec": blosc2.Codec.LZ4HC, "clevel": 5, "nthreads": 1},
        dparams={"nthreads": 1},
    )
    for window, values in blocks:
        array[all_channels(window)] = np.ascontiguousarray(values, dtype)
    return array.to_cframe()


@dataclass(frozen=True, eq=False)
class BloscReader(Reader):
    """Reads a Blosc2 frame that begins at `offset` in a file."""

    path: str
    stamp: Stamp
    offset: int

    kind = "blosc2"

    @property
    def grain(self) -> tuple[int, ...]:
        return (1,) + (block_edge(len(self.shape) - 1),) * (len(self.shape) - 1)

    def read(self, window: Window) -> np.ndarray:
        with errors_naming(self.path):
            require_unchanged(self.path, self.stamp)
            idle = _idle_arrays(self.path, self.stamp, self.offset)
            try:
                array = idle.pop()
            except IndexError:
                array = _array(self.path, self.offset)
            values = array[window]
            require_unchanged(self.path, self.stamp)
            if os.name != "nt":  # where an open file could not be replaced
                idle.append(array)
        return values


@dataclass(frozen=True, eq=False)
class B2ndReader(BloscReader):
    """Reads a .b2nd file, as nnU-Net stores its preprocessed cases."""

    blocks: tuple[int, ...]

    kind = "b2nd"

    @property
    def grain(self) -> tuple[int, ...]:
        return self.blocks


@lru_cache(maxsize=MAX_OPEN_FILES // 4)
def _idle_arrays(path: str, stamp: Stamp, offset: int) -> deque[Any]:
    """Open ones, each for one thread at a time. A map has no position, so a forked worker can go on with them."""
    return deque(maxlen=4)


def _array(path: str, offset: int) -> Any:
    mapping = {} if os.name == "nt" else {"mmap_mode": "r"}
    return blosc2_module().open(path, mode="r", offset=offset, dparams={"nthreads": 1}, **mapping)


def open_b2nd(path: str) -> Opened:
    """Open a .b2nd file. nnU-Net stores images and labels with four axes, channels first, even if they are 2D."""
    stamp, array = stamp_of(os.stat(path)), _array(path, 0)
    if not isinstance(array, blosc2_module().NDArray):
        raise ValueError(f"it holds a {type(array).__name__}, not an array")
    reader = B2ndReader(tuple(array.shape), path, stamp, 0, tuple(array.blocks))
    return Opened(reader, array.dtype, bare_meta(), channel_axis=0 if array.ndim == 4 else None)
