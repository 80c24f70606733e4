"""MONAI's center functions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from .._core.checks import whole_number
from .._core.limits import MAX_SAMPLES
from ..geometry.grid import Grid, resolve_size
from .candidates import candidates_of
from .classes import draw_classes
from .controls import NO_CONTROLS, Request
from .placement import Centers, center_bounds, centers_around
from .pos_neg import draw_pos_neg


def correct_crop_centers(
    centers: Any, spatial_size: Sequence[int] | int, label_spatial_shape: Sequence[int], allow_smaller: bool = False
) -> tuple[Any, ...]:
    """Move a center, or each row of an (N, D) array of centers, to the nearest place where its patch fits."""
    shape, size, *_ = _request(spatial_size, label_spatial_shape, 0, allow_smaller)
    lows, highs = center_bounds(size, shape, allow_smaller, NO_CONTROLS)
    points = np.asarray(centers.tolist() if hasattr(centers, "tolist") else centers)
    if points.ndim not in (1, 2) or points.shape[-1] != len(shape):
        raise ValueError(f"centers must have {len(shape)} coordinates each, got an array of shape {points.shape}.")
    moved = np.minimum(np.maximum(points, lows), highs).astype(np.int64)
    return tuple(moved.tolist()) if moved.ndim == 1 else tuple(map(tuple, moved.tolist()))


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
    request = _request(spatial_size, label_spatial_shape, num_samples, allow_smaller)
    random: Any = rand_state or np.random
    candidates = candidates_of((fg_indices, bg_indices), Grid(request.shape), None, request)
    return centers_around(random, draw_pos_neg(random, candidates, request, pos_ratio, 0.0), request)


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
    request = _request(spatial_size, label_spatial_shape, whole_number(num_samples, "num_samples"), allow_smaller)
    random: Any = rand_state or np.random
    candidates = candidates_of(indices, Grid(request.shape), None, request)
    return centers_around(random, draw_classes(random, candidates, request, ratios, warn), request)


def _request(spatial_size: Any, spatial_shape: Sequence[int], num_samples: int, allow_smaller: bool) -> Request:
    shape = tuple(map(int, spatial_shape))
    count = whole_number(num_samples, "num_samples", 0, MAX_SAMPLES)
    return Request(shape, resolve_size(spatial_size, shape), count, allow_smaller)
