"""A Blosc2 array inside a file, as the patch cache stores it when asked to compress."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._optional import require
from .reader import Reader, Stamp, Window, all_channels, errors_naming, require_unchanged

_BLOCK_EDGES = {1: 1 << 15, 2: 128}  # by number of spatial axes; a block is the least that is decompressed


def blosc2_module() -> Any:
    return require("blosc2", "blosc2", "A compressed patch cache")


def compress(shape: tuple[int, ...], dtype: np.dtype, blocks: Iterable[tuple[Window, np.ndarray]]) -> bytes:
    """The frame of a channel-first array that arrives as spatial windows."""
    blosc2 = blosc2_module()
    edge = _BLOCK_EDGES.get(len(shape) - 1, 24 if len(shape) == 4 else 12)
    block = (1, *(min(edge, length) for length in shape[1:]))
    chunk = (1, block[1], *(min(16 * side, -(-length // side) * side) for side, length in zip(block[2:], shape[2:])))
    # Blosc2's own threads would not survive the fork that starts a DataLoader worker.
    array = blosc2.zeros(
        shape,
        dtype,
        chunks=chunk,
        blocks=block,
        cparams={"codec": blosc2.Codec.ZSTD, "clevel": 1, "nthreads": 1},
        dparams={"nthreads": 1},
    )
    for window, values in blocks:
        array[all_channels(window)] = np.ascontiguousarray(values, dtype)
    return array.to_cframe()


@dataclass(frozen=True, eq=False)
class BloscReader(Reader):
    path: str
    stamp: Stamp
    offset: int

    kind = "blosc2"

    @property
    def grain(self) -> tuple[int, ...]:
        return (1,) + (_BLOCK_EDGES.get(len(self.shape) - 1, 24),) * (len(self.shape) - 1)

    def read(self, window: Window) -> np.ndarray:
        with errors_naming(self.path):
            require_unchanged(self.path, self.stamp)
            array = blosc2_module().open(self.path, mode="r", offset=self.offset, dparams={"nthreads": 1})
            values = array[window]
            require_unchanged(self.path, self.stamp)  # Blosc2 opens the file by name as it goes
        return values
