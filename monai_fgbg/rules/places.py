"""Keys that are read voxel by voxel together, but do not show the same place."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from functools import lru_cache

import numpy as np

from ..geometry.grid import Grid, as_matrix
from .rule import rule

HALF_A_VOXEL = 0.501  # the affines of files are rounded to float32


@rule("misaligned-keys")
def misaligned_keys(grid: Grid, other: Grid, names: Callable[[], str]) -> str | None:
    """Two grids of one shape whose affines put a voxel over half a voxel apart. `names` says whose they are."""
    if (distance := voxels_apart(grid, other)) <= HALF_A_VOXEL:
        return None
    first, second = (as_matrix(each.affine)[:-1].round(3).tolist() for each in (grid, other))
    return (
        f"The affines of {names()} differ by up to {distance:.3g} voxels, so their voxels do not line up: {first} "
        f"against {second}. Give every spatial transform, such as Orientationd, the same keys, or bring one to the "
        "grid of the other with ResampleToMatchd."
    )


@lru_cache(maxsize=1024)
def voxels_apart(grid: Grid, other: Grid) -> float:
    """The largest shift of a corner voxel along an axis of `other`, in the voxel size of that axis."""
    first, second = as_matrix(grid.affine), as_matrix(other.affine)
    world = min(len(first), len(second)) - 1
    rank = min(world, len(grid.shape))
    corners = np.array(list(itertools.product(*((0, length - 1) for length in grid.shape[:rank]))), float).T
    shifts = (first[:world, :rank] - second[:world, :rank]) @ corners + first[:world, -1:] - second[:world, -1:]
    if not np.isfinite(shifts).all():  # such an affine states no place
        return 0.0
    return float(np.abs(np.linalg.pinv(second[:world, :world]) @ shifts).max())
