"""Affine maps from the voxels of a result to those of its source, as homogeneous float64 matrices."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from .grid import Shape
from .plan import translations

EXACT_WITHIN = 1e-7


@lru_cache(maxsize=256)
def flip_map(shape: Shape, axes: tuple[int, ...]) -> np.ndarray:
    matrix = np.eye(len(shape) + 1)
    for axis in axes:
        matrix[axis, axis], matrix[axis, -1] = -1, shape[axis] - 1
    return matrix


@lru_cache(maxsize=256)
def turn_map(shape: Shape, plane: tuple[int, int], turns: int) -> tuple[np.ndarray, Shape]:
    """The map and the new shape after quarter `turns`, as by ``np.rot90``."""
    order = list(range(len(shape) + 1))
    order[plane[0]], order[plane[1]] = plane[1], plane[0]
    matrix = np.eye(len(shape) + 1)
    for _ in range(turns):
        matrix = matrix @ flip_map(shape, plane[1:])[:, order]
        shape = tuple(shape[axis] for axis in order[:-1])
    return matrix, shape


def identity_map(rank: int) -> np.ndarray:
    return flip_map((1,) * rank, ())


def shift_map(offset: Sequence[float]) -> np.ndarray:
    return translations([offset], len(offset))[0]  # type: ignore[list-item]


def about_centers(matrix: np.ndarray, shape: Shape, new_shape: Shape) -> np.ndarray:
    """`matrix`, which works on coordinates that are zero in the middle of each grid, as a map of voxels."""
    return shift_map([(length - 1) / 2 for length in shape]) @ matrix @ shift_map([(1 - n) / 2 for n in new_shape])


def resize_map(shape: Shape, new_shape: Shape, align_corners: bool) -> np.ndarray:
    """The outer edges of the two grids coincide, or with `align_corners` the centers of their outer voxels."""
    lost = int(align_corners)
    return about_centers(
        np.diag([*((a - lost) / max(b - lost, 1) for a, b in zip(shape, new_shape)), 1]), shape, new_shape
    )


def with_rank(matrix: np.ndarray, rank: int) -> np.ndarray:
    """`matrix` for `rank` axes: further axes stay as they are, or the last are dropped."""
    if len(matrix) == rank + 1:
        return matrix
    shared, changed = min(rank, len(matrix) - 1), np.eye(rank + 1)
    changed[:shared, :shared], changed[:shared, -1] = matrix[:shared, :shared], matrix[:shared, -1]
    return changed


def as_whole_steps(matrix: np.ndarray) -> np.ndarray | None:
    """`matrix` in integers if it puts every voxel exactly on a voxel, so that nothing needs interpolating."""
    for value in matrix.ravel().tolist():
        if not (-(2**31) < value < 2**31 and abs(value - round(value)) <= EXACT_WITHIN):
            return None
    return np.rint(matrix).astype(np.int64)


def extent(matrix: np.ndarray, size: Shape) -> list[tuple[float, float]]:
    """On each axis of the source, the lowest and the highest coordinate that a result of `size` maps to."""
    ranges = []
    for row in matrix.tolist()[: len(size)]:
        below = above = 0
        for step, length in zip(row, size):
            if step < 0:
                below += step * (length - 1)
            elif step > 0:
                above += step * (length - 1)
        ranges.append((row[-1] + below, row[-1] + above))
    return ranges


def turn_of(matrix: np.ndarray) -> tuple[tuple[int, ...], tuple[bool, ...]] | None:
    """If `matrix` only shifts, flips and turns: the source's axis for each of the result, and whether it is flipped."""
    if (whole := as_whole_steps(matrix)) is None:
        return None
    columns = whole[:-1, :-1].T.tolist()
    axes = tuple([max(range(len(column)), key=lambda axis: abs(column[axis])) for column in columns])
    if len(set(axes)) < len(axes) or any(sum(map(abs, column)) != 1 for column in columns):
        return None
    return axes, tuple([sum(column) < 0 for column in columns])


@lru_cache(maxsize=256)
def turned_map(shape: Shape, axes: tuple[int, ...], flipped: tuple[bool, ...]) -> tuple[np.ndarray, Shape]:
    """The inverse of `turn_of`, with the new shape."""
    flips = flip_map(shape, tuple(axis for axis, is_flipped in zip(axes, flipped) if is_flipped))
    return flips[:, [*axes, -1]], tuple(shape[axis] for axis in axes)
