"""The loops over whole volumes. Each takes a `flat_view`, and a lookup `table` for its items or else None."""

from __future__ import annotations

from typing import Any

import numpy as np
from numba.extending import intrinsic

from ...._core.compiled import kernel

_at = np.uint64  # an unsigned index needs no test for a negative one
_TILE = 64
_intrinsic: Any = intrinsic


def new_tile(dtype: np.dtype) -> np.ndarray:
    """The array in which `copy` transposes. A kernel that allocates takes longer to compile."""
    return np.empty((_TILE, 2 * _TILE + 1), dtype)


def new_scratch(ticks: np.ndarray) -> tuple[np.ndarray, ...]:
    """The offsets, ticks, places and weights of one line of a sampling, which has these `ticks` along it."""
    rows = np.empty((14, len(ticks)), ticks.dtype)
    rows[:3] = ticks
    return np.empty(len(ticks)), rows[:3], rows[3:6], rows[6:]


@kernel(_nrt=False)
def _value(flat: Any, table: Any, place: int) -> Any:
    if table is None:
        return flat[_at(place)]
    return table[flat[_at(place)]]


@kernel(_nrt=False)
def copy(
    flat: Any, table: Any, start: int, steps: Any, shape: Any, out: Any, out_start: int, out_steps: Any, tile: Any
) -> None:
    """Copy a box into `out`, whose last step is 1. If that of the source is not, its middle axis must be the fastest.

    A transposition goes through a tile, since scans have strides that are powers of two and would share a cache set.
    """
    for plane in range(shape[0]):
        source, target = start + plane * steps[0], out_start + plane * out_steps[0]
        if abs(steps[2]) <= abs(steps[1]):
            for line in range(shape[1]):
                for at in range(shape[2]):
                    value = _value(flat, table, source + line * steps[1] + at * steps[2])
                    out[_at(target + line * out_steps[1] + at)] = value
            continue
        for first_line in range(0, shape[1], 2 * _TILE):
            for first in range(0, shape[2], _TILE):
                lines, length = min(2 * _TILE, shape[1] - first_line), min(_TILE, shape[2] - first)
                for at in range(length):
                    place = source + first_line * steps[1] + (first + at) * steps[2]
                    for line in range(lines):
                        tile[at, line] = _value(flat, table, place + line * steps[1])
                for line in range(lines):
                    place = target + (first_line + line) * out_steps[1] + first
                    for at in range(length):
                        out[_at(place + at)] = tile[at, line]


@kernel(_nrt=False)
def count(flat: Any, start: int, steps: Any, shape: Any, counts: Any) -> None:
    """Add a box to the histogram `counts`. With its four rows, a run of one value does not wait on one counter."""
    for plane in range(shape[0]):
        for line in range(shape[1]):
            place = start + plane * steps[0] + line * steps[1]
            for at in range(shape[2]):
                counts[_at(at & 3), flat[_at(place + at * steps[2])]] += 1


@kernel(_nrt=False)
def widen_box(flat: Any, table: Any, start: int, steps: Any, shape: Any, low: Any, high: Any) -> None:
    """Move the corners `low` and `high` apart until they enclose each positive voxel. Both belong to the box."""
    for plane in range(shape[0]):
        for line in range(shape[1]):
            place, first, last = start + plane * steps[0] + line * steps[1], 0, shape[2] - 1
            while first <= last and not _value(flat, table, place + first * steps[2]) > 0:
                first += 1
            if first <= last:
                while last > high[2] and not _value(flat, table, place + last * steps[2]) > 0:
                    last -= 1
                low[0], low[1], low[2] = min(low[0], plane), min(low[1], line), min(low[2], first)
                high[0], high[1], high[2] = max(high[0], plane), max(high[1], line), max(high[2], last)


@_intrinsic
def _fma(_: Any, first: Any, second: Any, third: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        return builder.fma(*given)

    return first(first, second, third), generate


@kernel(_nrt=False)
def _coordinates(grid: Any, shape: Any, order: Any, plane: int, line: int, ticks: Any, places: Any) -> None:
    """Where a line of the result lies in a source of `shape`, rounded as by `affine_grid` and then `grid_sample`."""
    real = places.dtype.type
    outer, middle = grid.ticks[order[0]][plane], grid.ticks[order[1]][line]
    first, second, z, y, x = ticks[order[0]], ticks[order[1]], ticks[0], ticks[1], ticks[2]
    for at in range(len(first)):
        first[at], second[at] = outer, middle
    for axis in range(3):
        row = grid.theta[2 - axis]
        a, b, c, d = row[0], row[1], row[2], row[3]
        own, length = places[axis], real(shape[axis])
        if grid.is_fused:
            for at in range(len(own)):
                own[at] = _fma(z[at], c, _fma(y[at], b, x[at] * a)) + d
        else:
            for at in range(len(own)):
                own[at] = x[at] * a + y[at] * b + z[at] * c + d
        if grid.align_corners:
            for at in range(len(own)):
                own[at] = (own[at] + real(1)) / real(2) * (length - real(1))
        else:
            for at in range(len(own)):
                own[at] = ((own[at] + real(1)) * length - real(1)) / real(2)
        low, high = (real(0), length - real(1)) if grid.pads_border else (real(-2), length + real(1))
        for at in range(len(own)):
            own[at] = min(max(own[at], low), high)


@kernel(_nrt=False)
def sample_nearest(
    flat: Any, start: int, steps: Any, shape: Any, grid: Any, order: Any, planes: Any, scratch: Any, out: Any, fill: Any
) -> None:
    """Fill a range of `planes` of `out`, whose axes are those of the `grid` in this `order`, by nearest neighbor."""
    offsets, ticks, places, _ = scratch
    for plane in range(planes[0], planes[1]):
        for line in range(out.shape[1]):
            _coordinates(grid, shape, order, plane, line, ticks, places)
            for at in range(len(offsets)):
                z, y, x = np.rint(places[0, at]), np.rint(places[1, at]), np.rint(places[2, at])
                inside = (z >= 0) & (z < shape[0]) & (y >= 0) & (y < shape[1]) & (x >= 0) & (x < shape[2])
                offsets[at] = start + z * steps[0] + y * steps[1] + x * steps[2] if inside else -1
            row = out[plane, line]
            for at in range(len(offsets)):
                row[at] = flat[_at(np.int64(offsets[at]))] if offsets[at] >= 0 else fill


@kernel(_nrt=False)
def sample_linear(
    flat: Any,
    start: int,
    steps: Any,
    shape: Any,
    grid: Any,
    order: Any,
    planes: Any,
    scratch: Any,
    out: Any,
    table: Any,
) -> None:
    """As `sample_nearest`, but linearly. Sums go in torch's order, which decides the sign of a near zero."""
    real, length = grid.theta.dtype.type, out.shape[2]
    offsets, ticks, places, weights = scratch
    dz, dy, dx = steps
    for plane in range(planes[0], planes[1]):
        for line in range(out.shape[1]):
            _coordinates(grid, shape, order, plane, line, ticks, places)
            for at in range(length):
                z, y, x = np.floor(places[0, at]), np.floor(places[1, at]), np.floor(places[2, at])
                inside = (z >= 0) & (z + 1 < shape[0]) & (y >= 0) & (y + 1 < shape[1]) & (x >= 0) & (x + 1 < shape[2])
                offsets[at] = start + z * dz + y * dy + x * dx if inside else -1
            for corner in range(4):
                _weigh(places, corner, weights[corner], weights[corner + 4])
            row = out[plane, line]
            for at in range(length):
                place, total = np.int64(offsets[at]), real(0)
                if place >= 0:
                    for corner in range(8):
                        offset = place + (corner >> 2) * dz + (corner >> 1 & 1) * dy + (corner & 1) * dx
                        total += real(_value(flat, table, offset)) * weights[corner, at]
                else:
                    for corner in range(8):
                        k = np.int64(np.floor(places[0, at])) + (corner >> 2)
                        j = np.int64(np.floor(places[1, at])) + (corner >> 1 & 1)
                        i = np.int64(np.floor(places[2, at])) + (corner & 1)
                        if 0 <= k < shape[0] and 0 <= j < shape[1] and 0 <= i < shape[2]:
                            total += real(_value(flat, table, start + k * dz + j * dy + i * dx)) * weights[corner, at]
                row[at] = total


@kernel(_nrt=False)
def _weigh(places: Any, corner: int, near: Any, far: Any) -> None:
    """The weights of one of the four corners of a face, on the `near` and on the `far` face of each cell."""
    one = places.dtype.type(1)
    for at in range(len(near)):
        z, y, x = places[0, at], places[1, at], places[2, at]
        along_x = x - np.floor(x) if corner & 1 else np.floor(x) + one - x
        along_y = y - np.floor(y) if corner & 2 else np.floor(y) + one - y
        near[at], far[at] = along_x * along_y * (np.floor(z) + one - z), along_x * along_y * (z - np.floor(z))
