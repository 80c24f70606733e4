"""A Blosc2 array inside a file, as the patch cache stores it when asked to compress."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..._core.optional import require
from ...geometry.plan import Window, all_channels
from .reader import Reader, Stamp, errors_naming, require_unchanged


def block_edge(rank: int) -> int:
    """A block is the least that is decompressed. In 3D, 16 read faster than 24 or 32."""
    return {1: 1 << 13, 2: 64, 3: 16}.get(rank, 8)


def blosc2_module() -> Any:
    return require("blosc2", "blosc2", "A compressed patch cache")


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
            array = blosc2_module().open(self.path, mode="r", offset=self.offset, dparams={"nthreads": 1})
            values = array[window]
            require_unchanged(self.path, self.stamp)  # Blosc2 opens the file by name as it goes
        return values
