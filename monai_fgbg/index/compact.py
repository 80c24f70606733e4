"""What the compact index types share."""

from __future__ import annotations

import math
import operator
import zlib
from typing import Any, overload

import numpy as np
import torch

from .._core.arrays import to_numpy
from .._core.sample_object import SampleObject, damage_error
from ..geometry.grid import Grid, Shape
from .segments import Segments
from .stretch import Stretched


class CompactIndex(SampleObject):
    """An immutable list of flat voxel positions that remembers its grid."""

    __slots__ = ("_grid", "_positions")

    _grid: Grid
    _positions: Segments | Stretched
    _patch_size: Shape | None = None  # set where the voxels were chosen by the content of their patch

    def __init__(self) -> None:
        raise TypeError(f"A {type(self).__name__} is made by an indexer, such as FgBgToIndicesd(..., compact=True).")

    @property
    def spatial_shape(self) -> Shape:
        """The shape that the positions count in."""
        return self._grid.shape

    @property
    def nbytes(self) -> int:
        """The size of the index in memory."""
        return self._positions.nbytes

    def __len__(self) -> int:
        return self._positions.count

    @overload
    def __getitem__(self, key: int | np.integer) -> int: ...
    @overload
    def __getitem__(self, key: slice | list[int] | np.ndarray | torch.Tensor) -> np.ndarray: ...
    def __getitem__(self, key: Any) -> Any:
        count = len(self)
        if isinstance(key, slice):
            return self._positions.take(np.arange(*key.indices(count)))
        ranks = to_numpy(key) if isinstance(key, torch.Tensor) else np.asarray(key)
        if isinstance(key, tuple) or (ranks.dtype.kind not in "iu" and ranks.size):
            raise IndexError(f"A {type(self).__name__} has one axis and takes integers below {count}, not {key!r}.")
        if ranks.size and not -count <= int(ranks.min()) <= int(ranks.max()) < count:
            raise IndexError(f"Entry {key} is out of range for an index of {count} voxels.")
        positions = self._positions.take(ranks.ravel().astype(np.int64) % max(count, 1))
        return positions.reshape(ranks.shape) if ranks.ndim else int(positions[0])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError(f"A {type(self).__name__} cannot become an array without a copy.")
        return self._positions.expand().astype(dtype or np.int64, copy=False)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "checksum": self._checksum()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A damaged index can still be consistent, and ``torch.load`` does not compare the checksums of its zip."""
        super().__setstate__(state)
        if "checksum" in state and not (type(state["checksum"]) is int and state["checksum"] == self._checksum()):
            raise damage_error(type(self), "it does not match its checksum")

    def _checksum(self) -> int:
        checksum = 0
        for _, value in sorted(self._state().items()):
            # By value, since loading may narrow an array, and a shape may hold NumPy's integers.
            values = np.asarray(() if value is None else value)
            wide = values if values.dtype == np.uint8 else values.astype("<f8")
            checksum = zlib.crc32(wide.tobytes(), checksum)
        return checksum

    def _grid_state(self) -> dict[str, Any]:
        return {"shape": self._grid.shape, "affine": self._grid.affine}


def stored_shape(value: Any) -> Shape:
    """The shape that was stored as `value`. One that no array can have raises a ValueError."""
    shape = tuple(map(operator.index, value))
    if not shape or min(shape) < 0 or math.prod(filter(None, shape)) >= 2**63:
        raise ValueError(f"it has the shape {shape}")
    return shape


def stored_grid(state: dict[str, Any]) -> Grid:
    """The `Grid` in the stored `state` of an index, checked."""
    affine = None if state["affine"] is None else tuple(map(float, state["affine"]))
    if affine is not None and (len(affine) < 4 or math.isqrt(len(affine)) ** 2 != len(affine)):
        raise ValueError("its affine is not square")
    return Grid(stored_shape(state["shape"]), affine)
