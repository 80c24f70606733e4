"""Affine maps from the voxels of a result to those of its source, as homogeneous float64 matrices."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from .grid import Shape
from .plan import Window

EXACT_WITHIN = 1e-7


@lru_cache(maxsize=256)
def flip_map(shape: Shape, axes: tuple[int, ...]) -> np.ndarray:
    """The map from the voxels of a volume of `shape` that is flipped along `axes` to those of the volume itself."""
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


@lru_cache
def identity_map(rank: int) -> np.ndarray:
    """The identity for `rank` axes.

    It is the same array at each call, so that `is` can tell an unmoved view, and must not be changed.
    """
    return flip_map((1,) * rank, ())


def shift_map(offset: Sequence[float]) -> np.ndarray:
    """The map that adds `offset`."""
    matrix = identity_map(len(offset)).copy()
    matrix[:-1, -1] = offset
    return matrix


@lru_cache(maxsize=256)
def _from_center(shape: Shape, sign: int) -> np.ndarray:
    return shift_map([sign * (length - 1) / 2 for length in shape])


def about_centers(matrix: np.ndarray, shape: Shape, new_shape: Shape) -> np.ndarray:
    """`matrix`, which works on coordinates that are zero in the middle of each grid, as a map of voxels."""
    return _from_center(shape, 1) @ matrix @ _from_center(new_shape, -1)


def resize_map(shape: Shape, new_shape: Shape, align_corners: bool) -> np.ndarray:
    """The map from the voxels of a resized grid to those of the original.

    The outer edges of the two grids coincide, or with `align_corners` the centers of their outer voxels.
    """
    lost = int(align_corners)
    return about_centers(
        np.diag([*((a - lost) / max(b - lost, 1) for a, b in zip(shape, new_shape)), 1]), shape, new_shape
    )


def with_rank(matrix: np.ndarray, rank: int) -> np.ndarray:
    """`matrix`, or a stack of them, for `rank` axes: further axes stay as they are, or the last are dropped."""
    if matrix.shape[-1] == rank + 1:
        return matrix
    shared, changed = min(rank, matrix.shape[-1] - 1), np.empty((*matrix.shape[:-2], rank + 1, rank + 1))
    changed[...] = identity_map(rank)
    changed[..., :shared, :shared], changed[..., :shared, -1] = matrix[..., :shared, :shared], matrix[..., :shared, -1]
    return changed


def as_whole_steps(matrix: np.ndarray) -> np.ndarray | None:
    """`matrix` in integers if it puts every voxel exactly on a voxel, so that nothing needs interpolating."""
    values = matrix.ravel().tolist()
    if not (min(values) > -(2**31) and max(values) < 2**31 and math.isfinite(sum(values))):
        return None
    if not all(map(float.is_integer, map(float, values))):
        for value in values:
            if abs(value - round(value)) > EXACT_WITHIN:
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
    return None if (whole := as_whole_steps(matrix)) is None else _turn_of(whole[:-1, :-1].T.tobytes(), len(whole) - 1)


@lru_cache(maxsize=256)
def _turn_of(steps: bytes, rank: int) -> tuple[tuple[int, ...], tuple[bool, ...]] | None:
    columns = np.frombuffer(steps, np.int64).reshape(rank, rank).tolist()
    axes = tuple([max(range(len(column)), key=lambda axis: abs(column[axis])) for column in columns])
    if len(set(axes)) < len(axes) or any(sum(map(abs, column)) != 1 for column in columns):
        return None
    return axes, tuple([sum(column) < 0 for column in columns])


@lru_cache(maxsize=256)
def turned_map(shape: Shape, axes: tuple[int, ...], flipped: tuple[bool, ...]) -> tuple[np.ndarray, Shape]:
    """The inverse of `turn_of`, with the new shape."""
    flips = flip_map(shape, tuple(axis for axis, is_flipped in zip(axes, flipped) if is_flipped))
    return flips[:, [*axes, -1]], tuple(shape[axis] for axis in axes)


def shifted_window(matrix: np.ndarray, size: Shape, shape: Shape) -> Window | None:
    """The window of `shape` that a result of `size` shows, if `matrix` only shifts it by whole voxels inside."""
    window = []
    for (*steps, start), unmoved, length, limit in zip(matrix.tolist(), identity_map(len(size)).tolist(), size, shape):
        if steps != unmoved[:-1] or start % 1 or not 0 <= start <= limit - length:
            return None
        window.append(slice(int(start), int(start) + length))
    return tuple(window)
