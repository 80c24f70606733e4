"""Detection boxes as rows of corners. They count in edges: the box of the first voxel alone runs from 0 to 1."""

from __future__ import annotations

import numpy as np

from .grid import Shape

_ROUNDING = 1e-6


def mapped(corners: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """The smallest boxes that hold `corners` after `matrix`, which maps the centers of voxels."""
    linear, rank = matrix[:-1, :-1], len(matrix) - 1
    shift = matrix[:-1, -1] + 0.5 - linear.sum(axis=1) / 2
    rising, falling = np.maximum(linear, 0).T, np.minimum(linear, 0).T
    lows, highs = corners[:, :rank], corners[:, rank:]
    return np.hstack([lows @ rising + highs @ falling + shift, highs @ rising + lows @ falling + shift])


def clipped(corners: np.ndarray, size: Shape) -> tuple[np.ndarray, np.ndarray]:
    """The parts inside `size` that are at least one voxel long on each axis, as in MONAI; and the rows they had."""
    inside = np.clip(corners, 0, size * 2)
    rows = (inside[:, len(size) :] - inside[:, : len(size)] >= 1 - _ROUNDING).all(axis=1).nonzero()[0]
    return inside[rows], rows
