"""The indices of many classes in five arrays, from which only the classes that are drawn are ever unpacked."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..geometry.grid import Grid
from .segments import Segments
from .voxel_index import VoxelIndex, voxel_index

_ARRAYS = ("starts", "ranks", "slots", "rows")


def can_pack(values: Any) -> bool:
    """Whether `values` is a list of more than two plain `VoxelIndex` objects on one grid, for `packed_arrays`."""
    return (
        type(values) is list
        and len(values) > 2
        and all(type(index) is VoxelIndex and type(index._positions) is Segments for index in values)
        and all(index._grid == values[0]._grid and index._patch_size is None for index in values)
    )


def packed_arrays(indices: Sequence[Any]) -> list[np.ndarray]:
    """A table, and the joined arrays of the segments. A row holds a count, and where its part of each array ends."""
    parts = [[getattr(index._positions, name) for index in indices] for name in _ARRAYS]
    table = np.column_stack([list(map(len, indices)), *(np.cumsum(list(map(len, own))) for own in parts)])
    return [table.astype(np.int64), *map(np.concatenate, parts)]


class PackedIndices:
    """Reads like the list of `VoxelIndex` objects that `packed_arrays` was given. The arrays are taken on trust."""

    def __init__(self, grid: Grid, table: np.ndarray, *arrays: np.ndarray) -> None:
        self._grid, self._table, self._arrays = grid, table, arrays

    def __len__(self) -> int:
        return len(self._table)

    def __getitem__(self, number: int) -> VoxelIndex:
        return voxel_index(self.segments(range(len(self))[number]), self._grid)

    def segments(self, number: int) -> Segments:
        firsts = self._table[number - 1, 1:].tolist() if number else [0] * len(_ARRAYS)
        return Segments(*(array[a:b] for array, a, b in zip(self._arrays, firsts, self._table[number, 1:].tolist())))

    def candidates(self) -> list[Any]:
        return [_Class(self, number, count) for number, count in enumerate(self._table[:, 0].tolist())]


class _Class:
    """The candidates of one class of `PackedIndices`. Its segments are looked up only when it is drawn from."""

    __slots__ = ("_indices", "_number", "count")

    def __init__(self, indices: PackedIndices, number: int, count: int) -> None:
        self._indices, self._number, self.count = indices, number, count

    def at(self, rank: int) -> int:
        return self._indices.segments(self._number).at(rank)

    def take(self, ranks: np.ndarray) -> np.ndarray:
        return self._indices.segments(self._number).take(ranks)
