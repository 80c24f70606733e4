"""MONAI's center functions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from .._checks import whole_number
from ..grid import Grid, Shape, resolve_size
from .candidates import candidates_of
from .controls import NO_CONTROLS
from .draws import draw_classes, draw_pos_neg
from .placement import center_bounds, place

Centers = tuple[tuple[int, ...], ...]


def correct_crop_centers(
    centers: Any, spatial_size: Sequence[int] | int, label_spatial_shape: Sequence[int], allow_smaller: bool = False
) -> tuple[Any, ...]:
    """Move a center, or each row of an (N, D) array of centers, to the nearest place where its patch fits."""
    size, shape = _size_and_shape(spatial_size, label_spatial_shape)
    lows, highs = center_bounds(size, shape, allow_smaller, NO_CONTROLS)
    points = np.asarray(centers.tolist() if hasattr(centers, "tolist") else centers)
    if points.ndim not in (1, 2) or points.shape[-1] != len(shape):
        raise ValueError(f"centers must have {len(shape)} coordinates each, got an array of shape {points.shape}.")
    moved = np.minimum(np.maximum(points, lows), highs).astype(np.int64)
    return tuple(moved.tolist()) if moved.ndim == 1 else as_tuples(moved)


def generate_pos_neg_label_crop_centers(
    spatial_size: Sequence[int] | int,
    num_samples: int,
    pos_ratio: float,
    label_spatial_shape: Sequence[int],
    fg_indices: Any,
    bg_indices: Any,
    rand_state: np.random.RandomState | None = None,
    allow_smaller: bool = False,
) -> Centers:
    """Draw centers, each from `fg_indices` with probability `pos_ratio` and else from `bg_indices`.

    The indices may be dense or compact. Without `rand_state`, NumPy's global state is used.
    """
    size, shape = _size_and_shape(spatial_size, label_spatial_shape)
    random: Any = rand_state or np.random
    candidates = candidates_of((fg_indices, bg_indices), Grid(shape), None, size, NO_CONTROLS)
    count = whole_number(num_samples, "num_samples", 0)
    positions = draw_pos_neg(random, candidates, pos_ratio, 0.0, count, NO_CONTROLS)
    return as_tuples(place(random, positions, size, shape, allow_smaller, NO_CONTROLS))


def generate_label_classes_crop_centers(
    spatial_size: Sequence[int] | int,
    num_samples: int,
    label_spatial_shape: Sequence[int],
    indices: Sequence[Any],
    ratios: list[float | int] | None = None,
    rand_state: np.random.RandomState | None = None,
    allow_smaller: bool = False,
    warn: bool = True,
) -> Centers:
    """Draw centers from one dense or compact index per class, choosing classes in proportion to `ratios`."""
    size, shape = _size_and_shape(spatial_size, label_spatial_shape)
    random: Any = rand_state or np.random
    candidates = candidates_of(indices, Grid(shape), None, size, NO_CONTROLS)
    positions = draw_classes(random, candidates, ratios, whole_number(num_samples, "num_samples"), warn, NO_CONTROLS)
    return as_tuples(place(random, positions, size, shape, allow_smaller, NO_CONTROLS))


def as_tuples(centers: np.ndarray) -> Centers:
    return tuple(map(tuple, centers.tolist()))


def _size_and_shape(spatial_size: Any, label_spatial_shape: Sequence[int]) -> tuple[Shape, Shape]:
    shape = tuple(map(int, label_spatial_shape))
    return resolve_size(spatial_size, shape), shape
