"""The voxel grid of a volume."""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

import numpy as np
from monai.utils import issequenceiterable

from .._core.names import describe

Shape = tuple[int, ...]
Affine = tuple[float, ...]  # a matrix, row by row

TOLERANCE_IN_VOXELS = 0.1


class Grid(NamedTuple):
    """A spatial shape, and its place in the world where metadata tells it."""

    shape: Shape
    affine: Affine | None = None


def resolve_size(spatial_size: Any, shape: Shape, role: str = "label", name: str = "spatial_size") -> Shape:
    """One patch length per axis of `shape`. As in MONAI, None and lengths below 1 stand for the whole axis."""
    sizes = (
        spatial_size
        if type(spatial_size) is tuple or issequenceiterable(spatial_size)
        else (spatial_size,) * len(shape)
    )
    if len(sizes) != len(shape):
        raise ValueError(
            f"{name} {tuple(sizes)} has {len(sizes)} axes, but the {describe(role)} has spatial shape "
            f"{shape} after its first axis is taken as channels. If it has no channel axis, apply EnsureChannelFirstd."
        )
    return tuple([int(size) if size and size > 0 else length for size, length in zip(sizes, shape)])


def displacement(first: np.ndarray, second: np.ndarray, shape: Shape) -> float:
    """How far apart two affines put a corner of the grid, in voxels of the first."""
    rank = min(len(first) - 1, len(second) - 1, len(shape))
    world = min(len(first), len(second)) - 1
    corners = np.array(list(itertools.product(*((0, length) for length in shape[:rank]))), dtype=float).T
    ends = [affine[:world, :rank] @ corners + affine[:world, -1:] for affine in (first, second)]
    voxel = np.linalg.norm(first[:world, :rank], axis=0).min()
    return float(np.linalg.norm(ends[0] - ends[1], axis=0).max() / (voxel or 1.0))


def as_matrix(affine: Any) -> np.ndarray:
    """The square matrix of the flat `affine` that a `Grid` holds."""
    return np.reshape(affine, (round(len(affine) ** 0.5), -1))
