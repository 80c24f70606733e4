"""From drawn voxels to centers and boxes. A patch of length ``size`` starts at ``center - size // 2``."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._core.names import describe
from ..geometry.grid import Shape
from ..geometry.plan import Box, Plan
from ..index.segments import FEW
from .controls import Controls, Request

ANYWHERE = -1  # in place of a flat position or a group: a patch that is tied to no voxel
_ZEROS, _TWOS = itertools.repeat(0), itertools.repeat(2)

Centers = tuple[tuple[int, ...], ...]


def plan_around(random: np.random.RandomState, positions: Sequence[int], request: Request) -> Plan:
    """Patches that hold the voxels at flat `positions`."""
    centers = centers_around(random, positions, request)
    return plan_at(centers, request, fit=all(map(operator.le, request.size, request.shape)))


def plan_at(centers: Centers, request: Request, fit: bool = False) -> Plan:
    """Patches at `centers`. Unless they are padded or known to `fit`, they are cut down to the source as in MONAI."""
    shape, is_whole = request.shape, fit or request.controls.padded
    boxes = [box_at(center, request.size, shape, is_whole) for center in centers]
    notes = [(("patch_index", number), ("crop_center", center)) for number, center in enumerate(centers)]
    return Plan(shape, tuple(boxes), tuple(notes))


def box_at(center: Sequence[int], size: Shape, shape: Shape, is_whole: bool) -> Box:
    """The box of `size` at `center`. Unless it `is_whole`, it is cut down to a source of `shape`."""
    start = tuple(map(operator.sub, center, map(operator.floordiv, size, _TWOS)))
    if is_whole:
        return Box(start, size)
    start = tuple(map(max, start, _ZEROS))
    return Box(start, tuple(map(min, size, map(operator.sub, shape, start))))


def plan_at_given(centers: Sequence[Any], request: Request) -> Plan:
    """Patches at centers that the user may have changed; their metadata keeps them as they were given."""
    points = tuple(tuple(int(at) for at in center) for center in centers)
    reach = [patch // 2 if request.controls.padded else 0 for patch in request.size]
    for point in points:
        if len(point) != len(reach) or not all(-r <= at < n + r for at, n, r in zip(point, request.shape, reach)):
            raise ValueError(f"The center {point} lies outside the spatial shape {request.shape}.")
    return plan_at(points, request).noting("crop_center", centers)


def carried_plan(random: np.random.RandomState, voxels: Plan, matrix: np.ndarray, request: Request) -> Plan:
    """Patches around the places to which `matrix` takes the single `voxels` of another plan.

    A warp can move a voxel out of its grid. The patch then follows it, and shows what the source has there.
    """
    points = np.rint(np.array([box.start for box in voxels.boxes]) @ matrix[:-1, :-1].T + matrix[:-1, -1]).astype(
        np.int64
    )
    lows, highs = center_bounds(request.size, request.shape, request.allow_smaller, request.controls)
    size = request.size if request.controls.padded else tuple(map(min, request.size, request.shape))
    halves = np.array(size) // 2
    centers = np.clip(points + jitter_offsets(random, request, len(points)), lows, highs)
    starts = np.clip(centers - halves, points - size + 1, points)
    plan = voxels._replace(shape=request.shape, boxes=tuple(Box(tuple(start), size) for start in starts.tolist()))
    return plan.noting("crop_center", map(tuple, (starts + halves).tolist()))


def centers_around(random: np.random.RandomState, positions: Sequence[int], request: Request) -> Centers:
    """The center of a patch for each of the flat `positions`, moved to where the patch fits."""
    shape, size, _, allow_smaller, controls = request
    lows, highs = center_bounds(size, shape, allow_smaller, controls)
    scattered = controls.uniform or controls.on_empty == "uniform"
    if len(positions) <= FEW and not (scattered or controls.jitter):  # array operations would cost more than they save
        return tuple([_clamped_voxel(int(position), shape, lows, highs) for position in positions])
    flat = np.asarray(positions, np.int64)
    centers = np.array(np.unravel_index(np.maximum(flat, 0), shape)).T
    if controls.jitter:
        centers += jitter_offsets(random, request, len(centers))
    if scattered:
        # Drawn among the places where a patch fits; clamping a uniform voxel would crowd the corners.
        anywhere = (flat == ANYWHERE).nonzero()[0]
        first, last = (0, np.subtract(shape, 1)) if controls.keep_center else (lows, highs)
        centers[anywhere] = random.randint(first, np.add(last, 1), (len(anywhere), len(shape)))
    return tuple(zip(*np.minimum(np.maximum(centers, lows), highs).T.tolist()))


def jitter_offsets(random: np.random.RandomState, request: Request, count: int) -> np.ndarray:
    """Offsets of centers that keep the drawn voxel inside the patch. Without jitter, nothing is drawn."""
    before = [int(request.controls.jitter * ((patch - 1) // 2) + 0.5) for patch in request.size]
    after = [int(request.controls.jitter * (patch // 2) + 0.5) for patch in request.size]
    return random.randint(np.negative(before), np.add(after, 1), (count, len(request.size)))


def _clamped_voxel(position: int, shape: Shape, lows: list[int], highs: list[int]) -> tuple[int, ...]:
    center = [0] * len(shape)
    for axis in range(len(shape) - 1, -1, -1):
        position, at = divmod(position, shape[axis])
        center[axis] = lows[axis] if at < lows[axis] else highs[axis] if at > highs[axis] else at
    return tuple(center)


def center_bounds(size: Shape, shape: Shape, allow_smaller: bool, controls: Controls) -> tuple[list[int], list[int]]:
    """The lowest and the highest center on each axis."""
    if not (allow_smaller or controls.padded) and any(map(operator.gt, size, shape)):
        raise ValueError(
            f"The size of the proposed random crop ROI is larger than the image size: {size} against {shape} for the "
            f"{describe('label')}. pad_mode gives full-size patches, allow_smaller=True smaller ones."
        )
    lows, highs = [], []
    for patch, length in zip(size, shape):
        if controls.keep_center:
            low, high = -patch, length + patch
        elif patch <= length:
            low, high = patch // 2, length - patch + patch // 2
        else:  # padded like SpatialPad, or cut down to the axis
            low = high = patch // 2 - (patch - length) // 2 if controls.padded else length // 2
        lows.append(low)
        highs.append(high)
    return lows, highs
