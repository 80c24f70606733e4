"""MONAI's int64 indices: handing them out, and drawing from them with checks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor, get_track_meta

from .._core.arrays import Array, numpy_if_on_host, to_numpy
from .._core.copies import with_metadata_of
from .._core.names import describe
from ..geometry.grid import Grid, Shape
from ..volumes.sources import Source, affine_of, header_of
from ..volumes.volume import Volume

GRID_ATTRIBUTE = "monai_fgbg_grid"  # on index tensors; plain tuples, so that weights_only can load it


class MappedIndices:
    """Dense indices that are read in place from a cache, with the grid that their tensor remembered."""

    def __init__(self, positions: np.ndarray, grid: tuple[Any, ...]) -> None:
        self._positions = positions
        setattr(self, GRID_ATTRIBUTE, grid)

    def __len__(self) -> int:
        return len(self._positions)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return self._positions


def like_label(positions: np.ndarray, label: Source, grid: Grid, with_metadata: bool) -> Array:
    """`positions` on the backend of `label`, on the CPU."""
    if isinstance(label, np.ndarray):
        return positions
    tensor = torch.from_numpy(positions)
    if with_metadata and get_track_meta() and isinstance(label, (MetaTensor, Volume)):
        tensor = with_metadata_of(header_of(label), tensor)
    setattr(tensor, GRID_ATTRIBUTE, tuple(grid))
    return tensor


def unraveled(indices: Any, output_shape: Sequence[int]) -> Any:
    """Flat `indices` as an (N, D) array of coordinates, of the same type."""
    flat, shape = to_numpy(indices), tuple(map(int, output_shape))
    if len(flat) and flat[-1] >= math.prod(shape):
        raise ValueError(f"output_shape {shape} is too small for the {describe('label')}: it has voxel {flat[-1]}.")
    coordinates = np.stack(np.unravel_index(flat, shape), axis=1) if len(flat) else np.empty((0, len(shape)), np.int64)
    if isinstance(indices, np.ndarray):
        return coordinates
    tensor = torch.from_numpy(coordinates)
    return with_metadata_of(indices, tensor) if isinstance(indices, MetaTensor) else tensor


def remembered_grid(indices: Any, shape: Shape) -> Grid | None:
    """The grid that dense `indices` were made on, as far as they tell."""
    grid = getattr(indices, GRID_ATTRIBUTE, None)
    if grid is not None:
        return Grid(*grid)
    if isinstance(indices, MetaTensor):  # MONAI's own carry the label's affine, unless it is only the default
        affine = affine_of(indices)
        if not np.array_equal(affine, np.eye(len(affine))):
            return Grid(shape, tuple(affine.ravel().tolist()))
    return None


class DensePositions:
    """Flat positions in an array, tensor or list. Checking all would cost a scan, so the ends and each draw are."""

    def __init__(self, indices: Any, shape: Shape) -> None:
        values = numpy_if_on_host(indices) if isinstance(indices, torch.Tensor) else np.asarray(indices)
        if values.ndim != 1:
            raise ValueError(
                f"The indices for the {describe('label')} must be flat positions, but have shape "
                f"{tuple(values.shape)}. Indices made with output_shape are coordinates: leave that argument out."
            )
        self._values: Any = values
        self._shape, self._voxels = shape, math.prod(shape)
        self._integers = isinstance(values, np.ndarray) and values.dtype.kind in "iu"
        self.count = len(values)

    def at(self, rank: int) -> int:
        values = self._values
        if self._integers:
            picked = values.item(rank), values.item(0), values.item(-1)
            if min(picked) >= 0 and max(picked) < self._voxels:
                return picked[0]
        return int(self.take(np.array([rank]))[0])

    def take(self, ranks: np.ndarray) -> np.ndarray:
        picked = to_numpy(self._values[np.concatenate([ranks, (0, self.count - 1)])])
        voxels = self._voxels
        if picked.dtype.kind not in "iu":
            exact = picked.dtype.kind == "f" and voxels <= 2 ** (np.finfo(picked.dtype).nmant + 1)
            if not exact or self._values.dtype is torch.bfloat16 or (picked != np.floor(picked)).any():
                raise ValueError(
                    f"The indices for the {describe('label')} have dtype {self._values.dtype}, which does not hold "
                    f"exact positions in {self._shape}. Leave the index keys out of transforms that cast."
                )
        low, high = picked.min(), picked.max()
        if low < 0 or high >= voxels:
            raise ValueError(
                f"The indices for the {describe('label')} hold position {low if low < 0 else high}, outside the "
                f"{voxels} voxels of spatial shape {self._shape}. They were made for another shape: index again "
                "after the last spatial transform."
            )
        return picked[:-2]
