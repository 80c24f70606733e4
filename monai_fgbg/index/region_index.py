"""`RegionIndex`. Caches store this module's path, so the class must stay here."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ..geometry.grid import Grid
from .compact import CompactIndex, stored_grid
from .segments import Segments, stored_integers


class RegionIndex(CompactIndex):
    """The foreground voxels of a label, grouped by region. `RegionsToIndices` makes it for `RandCropByRegions`.

    It reads like a `VoxelIndex` whose entries are sorted by region first, and it caches in the same way.

    Example:
        >>> index, _ = RegionsToIndices()(np.array([[[1, 0, 2, 2]]]))
        >>> index.region_classes.tolist(), index.region_sizes.tolist()
        ([1, 2], [1, 2])
    """

    __slots__ = ("_bounds", "_classes", "_ids", "_tables")
    _FORMAT_VERSION = 1

    _positions: Segments
    _ids: np.ndarray
    _classes: np.ndarray
    _bounds: np.ndarray  # region r owns the entries from _bounds[r] up to _bounds[r + 1]
    _tables: dict[Any, Any]  # what croppers derive from the regions, so that a draw need not visit them all

    @property
    def region_ids(self) -> np.ndarray:
        """The id of each region, ascending."""
        return self._ids

    @property
    def region_classes(self) -> np.ndarray:
        """The label value of each region; for a label of several channels, its channel."""
        return self._classes

    @property
    def region_sizes(self) -> np.ndarray:
        """The number of voxels in each region."""
        return np.diff(self._bounds)

    @property
    def nbytes(self) -> int:
        """The size of the index in memory."""
        return self._positions.nbytes + self._ids.nbytes + self._classes.nbytes + self._bounds.nbytes

    def __repr__(self) -> str:
        return (
            f"RegionIndex(regions={len(self._ids)}, len={len(self)}, spatial_shape={self.spatial_shape}, "
            f"nbytes={self.nbytes})"
        )

    def _set(self, grid: Grid, positions: Segments, *columns: np.ndarray) -> RegionIndex:
        ids, classes, bounds = columns
        for column in columns:
            column.setflags(write=False)
        return self._assign(_grid=grid, _positions=positions, _ids=ids, _classes=classes, _bounds=bounds, _tables={})

    def _state(self) -> dict[str, Any]:
        columns = {"ids": self._ids, "classes": self._classes, "bounds": self._bounds}
        return self._grid_state() | self._positions.state() | columns

    def _restore(self, state: dict[str, Any]) -> None:
        grid = stored_grid(state)
        positions = Segments.from_state(state, math.prod(grid.shape), ascending=False)
        ids, classes, bounds = (stored_integers(state, name) for name in ("ids", "classes", "bounds"))
        if not len(ids) == len(classes) == len(bounds) - 1:
            raise ValueError("its region columns differ in length")
        if bounds[0] != 0 or bounds[-1] != positions.count or (np.diff(bounds) <= 0).any():
            raise ValueError("its regions do not match its positions")
        self._set(grid, positions, ids, classes, bounds)


def region_index(
    grid: Grid, starts: np.ndarray, lengths: np.ndarray, ids: np.ndarray, classes: np.ndarray
) -> RegionIndex:
    """Group runs, each with the id and class of its region."""
    order = ids.argsort(kind="stable")
    ids = ids[order]
    first = np.diff(ids, prepend=0).nonzero()[0]
    # Regions of several channels may overlap, so there can be more entries than voxels.
    positions = Segments.from_runs(starts[order], lengths[order], max(math.prod(grid.shape), int(lengths.sum())))
    bounds = positions.ranks[np.append(first, len(ids))]
    return object.__new__(RegionIndex)._set(
        grid, positions, _narrow(ids[first]), _narrow(classes[order[first]]), bounds
    )


def _narrow(values: np.ndarray) -> np.ndarray:
    return values.astype(np.int32 if values.max(initial=0) < 2**31 else np.int64)
