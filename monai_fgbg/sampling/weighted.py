"""Patches whose centers follow a weight map."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor, get_track_meta

from .._core.arrays import plain
from .._core.copies import with_metadata_of
from .._core.names import describe
from .._core.warnings import warn
from ..geometry.plan import Plan, Window
from ..index.weights import WeightIndex
from ..rules.values import not_finite_weights
from ..volumes.sources import Source, default_header
from ..volumes.volume import Volume
from .controls import Request
from .groups import choose_groups
from .placement import ANYWHERE, Centers, plan_around


def sample_weighted(random: np.random.RandomState, weight_map: Source, request: Request) -> Plan:
    """A plan of patches whose centers are drawn in proportion to `weight_map`."""
    controls, count, region = request.controls, request.patches, center_region(request)
    index = WeightIndex(weight_map, region)
    if not (index.is_finite or not_finite_weights.is_allowed):  # MONAI's tests pin this draw for the plain transform
        warn(
            f"The {describe('weight map', weight_map)} holds NaN or infinite weights, so centers are drawn uniformly. "
            "Replace those values.",
            stacklevel=3,
        )
    elif index.is_blank and controls.on_empty != "uniform":
        warn(
            f"The {describe('weight map', weight_map)} is zero wherever a patch fits, so centers are drawn uniformly. "
            "Pass keep_center=True to draw at the border too, or on_empty='uniform' to accept.",
            stacklevel=3,
        )
    weighted = np.arange(count)
    if controls.uniform:
        groups = choose_groups(random, (1,), controls.uniform_share(1), count, controls.exact_ratio)
        weighted = weighted[groups != ANYWHERE]
    if index.usable:
        within = index.locate(random.random_sample(len(weighted)))
    else:
        within = random.randint(0, math.prod(index.shape), len(weighted), np.int64)
    voxels = [at + axis.start for at, axis in zip(np.unravel_index(within, index.shape), region)]
    positions: Any = np.full(count, ANYWHERE, np.int64)
    positions[weighted] = np.ravel_multi_index(voxels, request.shape)
    return plan_around(random, positions, request)


def center_region(request: Request) -> Window:
    """Where weights count. Like MONAI's, the region leaves out the last center at which a patch fits on each axis."""
    if request.controls.keep_center:
        return tuple(slice(0, length) for length in request.shape)
    return tuple(
        slice(patch // 2, length - patch + patch // 2) if length > patch else slice(length // 2, length // 2 + 1)
        for patch, length in zip(request.size, request.shape)
    )


def centers_like(points: Centers, weight_map: Source) -> list[Any]:
    """Centers in the type that MONAI reports, which follows the map's. They stay on the CPU."""
    if isinstance(weight_map, np.ndarray):
        return list(np.array(points, np.int64 if weight_map.dtype.kind in "bi" else np.float64))
    dtype = plain(weight_map).dtype
    dtype = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else torch.int64
    centers = [torch.tensor(point, dtype=dtype, device="cpu") for point in points]
    tracked = isinstance(weight_map, (MetaTensor, Volume)) and get_track_meta()
    return [with_metadata_of(default_header(1), center) for center in centers] if tracked else centers
