"""`VoxelIndex`. Caches store this module's path, so the class must stay here."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from ..geometry.grid import Grid, Shape
from .compact import CompactIndex, stored_grid, stored_shape
from .segments import Piece, Segments, stored_integers
from .stretch import Stretched


class VoxelIndex(CompactIndex):
    """The ascending flat positions of a set of voxels, in about one bit per voxel of the grid or far less.

    Indexers return it with ``compact=True``. It is immutable and exact: ``index[k]`` is the k-th entry of MONAI's
    array. It also takes slices and arrays of k, ``len`` and ``np.asarray``.

    Example:
        >>> index, _ = FgBgToIndices(compact=True)(np.eye(3)[None])
        >>> index[:].tolist()
        [0, 4, 8]
    """

    __slots__ = ("_patch_size",)
    _FORMAT_VERSION = 1

    def __repr__(self) -> str:
        patch = "" if self._patch_size is None else f", patch_size={self._patch_size}"
        return f"VoxelIndex(len={len(self)}, spatial_shape={self.spatial_shape}{patch}, nbytes={self.nbytes})"

    def _state(self) -> dict[str, Any]:
        state = {**self._grid_state(), "patch_size": self._patch_size}
        positions = self._positions
        if isinstance(positions, Stretched):
            state |= {"coarse_rows": positions.row_counts.shape, "row_counts": positions.row_counts.ravel()}
            positions = positions.segments
        return state | positions.state()

    def _restore(self, state: dict[str, Any]) -> None:
        grid = stored_grid(state)
        positions: Segments | Stretched
        if "row_counts" in state:
            row_counts = stored_integers(state, "row_counts").reshape(state["coarse_rows"])
            segments = Segments.from_state(state, row_counts.size * grid.shape[-1])
            if row_counts.ndim != len(grid.shape) - 1 or row_counts.sum() != segments.count or (row_counts < 0).any():
                raise ValueError("its row counts do not match its positions")
            positions = Stretched(segments, row_counts, grid.shape)
        else:
            positions = Segments.from_state(state, math.prod(grid.shape))
        patch_size = None if state["patch_size"] is None else stored_shape(state["patch_size"])
        self._assign(_grid=grid, _positions=positions, _patch_size=patch_size)


def voxel_index(positions: Segments | Stretched, grid: Grid, patch_size: Shape | None = None) -> VoxelIndex:
    """A `VoxelIndex` of `positions` on `grid`, which are taken on trust."""
    return object.__new__(VoxelIndex)._assign(_grid=grid, _positions=positions, _patch_size=patch_size)


def index_from_pieces(pieces: Sequence[Piece], grid: Grid, patch_size: Shape | None = None) -> VoxelIndex:
    """A `VoxelIndex` on `grid`, from the `pieces` that a scan has made of its blocks."""
    return voxel_index(Segments.join(pieces, math.prod(grid.shape)), grid, patch_size)


def indices_from_blocks(
    blocks: list[Any], grid: Grid, patch_size: Shape | None = None
) -> tuple[VoxelIndex, VoxelIndex]:
    """Two indices from a pair of pieces per block. It empties `blocks`, to free one set before joining the other."""
    first, second = map(list, zip(*blocks))
    blocks.clear()
    index = index_from_pieces(first, grid, patch_size)
    del first
    return index, index_from_pieces(second, grid, patch_size)


def is_coarse(index: Any) -> bool:
    """Whether `index` was made from a mask coarser than the grid it counts in."""
    return isinstance(index, VoxelIndex) and isinstance(index._positions, Stretched)
