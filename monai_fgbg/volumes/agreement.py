"""Checks that two sources, or a source and its indices, lie on one grid."""

from __future__ import annotations

import operator
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from monai.utils import MetaKeys

from .._core.names import describe
from ..geometry.grid import TOLERANCE_IN_VOXELS, Grid, Shape, as_matrix, displacement
from ..rules.indices import REORDER
from ..rules.places import misaligned_keys
from ..rules.rule import RefusedError
from .sources import Source, affine_of, grid_of, header_of, spatial_shape
from .volume import Volume

_AFFINE = MetaKeys.AFFINE


def require_shape(data: Source, role: str, shape: Shape, other_role: str) -> None:
    """Refuse `data` unless it has the spatial `shape` of the input in `other_role`."""
    found = spatial_shape(data, role)
    if found != shape:
        hint = "Bring them to one grid first, for example with ResampleToMatchd."
        if len(found) != len(shape):
            hint = "If one lacks its channel axis, apply EnsureChannelFirstd to it."
        elif other_role == "label" and min(map(operator.floordiv, found, [max(n, 1) for n in shape])) > 1:
            hint += " A coarse mask needs FgBgToIndicesd(..., compact=True, reference_key=...) instead."
        raise ValueError(
            f"The {describe(role, data)} has spatial shape {found}, but the {describe(other_role)} has {shape}. {hint}"
        )


def require_current(indexed: Grid, current: Grid, data: Source | None, role: str) -> None:
    """Refuse indices that were made on the grid `indexed`, now that `data` lies on `current`."""
    if indexed.shape != current.shape:
        change = f"spatial shape {indexed.shape}, and it now has {current.shape}"
    elif data is not None and _has_moved(indexed, current, header_of(data)):
        before = "no affine" if indexed.affine is None else f"the affine {_rounded(indexed.affine)}"
        change = f"{before}, and it now has {_rounded(current.affine)}"
    else:
        return
    raise RefusedError(f"The indices for the {describe(role, data)} are stale: they were made for {change}. {REORDER}")


def _has_moved(indexed: Grid, current: Grid, header: MetaTensor) -> bool:
    if current.affine is None:
        return False
    now = as_matrix(current.affine)
    identity = np.eye(len(now))
    if indexed.affine is None:
        # A bare array starts at the identity. Without a trace, the affine was attached rather than changed.
        traced = bool(header.applied_operations or header.pending_operations)
        return traced and displacement(identity, now, current.shape) > TOLERANCE_IN_VOXELS
    if np.array_equal(now, identity) and MetaKeys.ORIGINAL_AFFINE not in header.meta:
        return False  # a cache dropped the metadata, and a later transform put the default in its place
    return displacement(as_matrix(indexed.affine), now, current.shape) > TOLERANCE_IN_VOXELS


def _rounded(affine: Any) -> list[list[float]]:
    return as_matrix(affine)[:-1].round(3).tolist()


def require_aligned(data: Source, role: str, shape: Shape, other: Any, other_role: str) -> None:
    """Refuse `data` unless it has `shape`, and puts each voxel at the same place in the world as `other`."""
    if type(data) is Volume is type(other) and data._shape[1:] == shape and _affine_key(data) == _affine_key(other):
        return
    require_shape(data, role, shape, other_role)
    if other is not data:
        require_same_place(data, role, other, other_role)


def _affine_key(volume: Volume) -> bytes:
    if "affine" not in volume._derived:
        volume._derived["affine"] = affine_of(volume._header).tobytes()
    return volume._derived["affine"]


def require_same_place(data: Any, role: str, other: Any, other_role: str) -> None:
    """Refuse `data` and `other`, which the roles name, if they have one shape and lie over half a voxel apart."""
    if not (isinstance(data, (MetaTensor, Volume)) and isinstance(other, (MetaTensor, Volume))):
        return
    first, second = header_of(data), header_of(other)
    pending = first.pending_operations or second.pending_operations
    if not pending and _are_equal(first.meta.get(_AFFINE), second.meta.get(_AFFINE)):
        return
    grids = grid_of(data, role), grid_of(other, other_role)
    if grids[0].shape != grids[1].shape:  # a coarse mask
        return
    if _distance(*grids) > TOLERANCE_IN_VOXELS and _are_comparable(first, second, *grids):
        misaligned_keys(*grids, lambda: f"the {describe(role, data)} and the {describe(other_role, other)}")


def lie_apart(data: Source, other: Source) -> bool:
    """Whether both have a place in the world, and their grids are not the same."""
    if not (isinstance(data, (MetaTensor, Volume)) and isinstance(other, (MetaTensor, Volume))):
        return False
    grids, headers = (grid_of(data, "input"), grid_of(other, "input")), (header_of(data), header_of(other))
    if grids[0].affine == grids[1].affine:  # two shapes at one default affine are more likely a mistake
        return grids[0] != grids[1] and all(MetaKeys.ORIGINAL_AFFINE in header.meta for header in headers)
    differ = grids[0].shape != grids[1].shape or _distance(*grids) > TOLERANCE_IN_VOXELS
    return differ and _are_comparable(*headers, *grids)


def _are_equal(first: Any, second: Any) -> bool:
    return type(first) is type(second) is torch.Tensor and first.is_cpu and second.is_cpu and first.equal(second)


@lru_cache(maxsize=1024)
def _distance(first: Grid, second: Grid) -> float:
    return displacement(as_matrix(second.affine), as_matrix(first.affine), first.shape)


def _are_comparable(first: MetaTensor, second: MetaTensor, *grids: Grid) -> bool:
    """A key without metadata gets the identity from MONAI, and flips and crops then move that."""
    matrices = [as_matrix(grid.affine) for grid in grids]
    unplaced = [
        MetaKeys.ORIGINAL_AFFINE not in header.meta and np.isin(matrix[:-1, :-1].round(6), (-1, 0, 1)).all()
        for header, matrix in zip((first, second), matrices)
    ]
    if unplaced[0] != unplaced[1]:
        return False
    for matrix, other, other_matrix in zip(matrices, (second, first), matrices[::-1]):
        if unplaced[0] and np.array_equal(matrix, np.eye(len(matrix))):  # possibly only the default
            turned = not np.allclose(other_matrix[:-1, :-1], np.eye(len(other_matrix) - 1))
            return turned and bool(other.applied_operations or other.pending_operations)
    return True
