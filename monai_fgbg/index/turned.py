"""The index of a flipped or turned label, from that of the label itself and without a scan."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from functools import reduce
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from ..geometry.grid import Grid, Shape
from .segments import ROW_BITS, Segments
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


class _Turned:
    """Finds the plane of the k-th voxel from the count of each, and then looks at that plane alone."""

    def __init__(self, segments: Segments, shape: Shape, axes: Sequence[int], flipped: Sequence[bool]) -> None:
        self._segments, self.count = segments, segments.count
        ways = [slice(None, None, -1 if own else 1) for own in flipped]
        steps = [np.arange(shape[axis])[way] * math.prod(shape[axis + 1 :]) for axis, way in zip(axes, ways)]
        self._planes, self._in_plane = steps[0], reduce(np.add.outer, steps[1:]).reshape(-1)
        self._ends = _plane_counts(segments, shape, axes[0])[ways[0]].cumsum()

    def at(self, rank: int) -> int:
        plane = int(self._ends.searchsorted(rank, "right"))
        found = np.flatnonzero(_holds(self._segments, self._in_plane + self._planes[plane]))
        return plane * len(self._in_plane) + int(found[rank - self._ends[plane]])  # counted from the end

    def take(self, ranks: np.ndarray) -> np.ndarray:
        return np.array([self.at(rank) for rank in ranks.tolist()], np.int64)


_counted: WeakKeyDictionary[Segments, dict[int, np.ndarray]] = WeakKeyDictionary()


def _plane_counts(segments: Segments, shape: Shape, axis: int) -> np.ndarray:
    known = _counted.setdefault(segments, {})
    if axis not in known:
        mask = np.zeros(math.prod(shape) + ROW_BITS, bool)
        slots = segments.slots.tolist() or itertools.repeat(-1)
        for start, count, slot in zip(segments.starts.tolist(), np.diff(segments.ranks).tolist(), slots):
            if slot < 0:
                mask[start : start + count] = True
            else:
                mask[start : start + ROW_BITS] = np.unpackbits(segments.rows[slot])
        others = tuple(other for other in range(len(shape)) if other != axis)
        known[axis] = np.count_nonzero(mask[:-ROW_BITS].reshape(shape), others)
    return known[axis]


def _holds(segments: Segments, positions: np.ndarray) -> np.ndarray:
    at = (segments.starts.searchsorted(positions.astype(segments.starts.dtype), "right") - 1).clip(0)
    offsets = positions - segments.starts[at]
    held = (offsets >= 0) & (offsets < np.diff(segments.ranks)[at])
    if len(segments.slots):
        mixed = np.flatnonzero((segments.slots[at] >= 0) & (offsets >= 0) & (offsets < ROW_BITS))
        held[mixed] = segments.rows[segments.slots[at[mixed]], offsets[mixed] >> 3] & (128 >> (offsets[mixed] & 7))
    return np.asarray(held)


def turned_indices(
    indices: Sequence[VoxelIndex], axes: Sequence[int], flipped: Sequence[bool], grid: Grid
) -> list[VoxelIndex]:
    """Indices as they would be on `grid`, whose axes run along `axes` of theirs.

    They serve only for drawing, and must list all their voxels in order.
    """
    shape = tuple(grid.shape[axes.index(axis)] for axis in range(len(axes)))
    positions: list[Any] = [index._positions for index in indices]
    if list(axes) == sorted(axes):
        positions = [_Flipped(own, shape, flipped) for own in positions]
    else:
        positions = [_Turned(own, shape, axes, flipped) if own.count else own for own in positions]
    return [voxel_index(own, grid) for own in positions]
