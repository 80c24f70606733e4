"""The index of a flipped label, from that of the label itself and without a scan."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..geometry.grid import Grid, Shape
from .segments import Segments
from .voxel_index import VoxelIndex, voxel_index


class _Flipped:
    """Finds the k-th voxel axis by axis. Along a flipped one, it is as far from the end as it was from the start."""

    def __init__(self, segments: Segments, shape: Shape, flipped: Sequence[bool]) -> None:
        self._segments, self._shape, self._flipped, self.count = segments, shape, flipped, segments.count

    def at(self, rank: int) -> int:
        start, first, last, position = 0, 0, self.count, 0
        for axis, (length, flipped) in enumerate(zip(self._shape, self._flipped)):
            step = math.prod(self._shape[axis + 1 :])
            at = (self._segments.at(last - 1 - rank if flipped else first + rank) - start) // step
            start += at * step
            low, high = self._segments.count_before(start), self._segments.count_before(start + step)
            rank -= last - high if flipped else low - first
            first, last = low, high
            position += (length - 1 - at if flipped else at) * step
        return position

    def take(self, ranks: np.ndarray) -> np.ndarray:
        return np.array([self.at(rank) for rank in ranks.tolist()], np.int64)


def flipped_indices(indices: Sequence[VoxelIndex], flipped: Sequence[bool], grid: Grid) -> list[VoxelIndex]:
    """For drawing from. They must list all their voxels, in order."""
    positions: list[Any] = [index._positions for index in indices]
    return [voxel_index(_Flipped(own, grid.shape, flipped), grid) for own in positions]  # type: ignore[arg-type]
