"""Linear interpolation of a row: first the eight corners of each voxel are fetched, and then all are blended."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._core.compiled import kernel
from .numba_intrinsics import move_pair, prefetch

_inlined = kernel(_nrt=False, inline="always")


@_inlined
def neighbors(layout: Any) -> tuple[int, int, int]:
    """From a voxel to the next on each axis. An axis of one voxel has none."""
    return layout[0, 0] * (layout[2, 0] > 1), layout[0, 1] * (layout[2, 1] > 1), layout[0, 2] * (layout[2, 2] > 1)


@_inlined
def gather(source: Any, offset: int, sx: int, sy: int, sz: int, ahead: int, corners: Any, at: int) -> None:
    """`corners` is float32, with four rows of pairs."""
    prefetch(source, offset + ahead)
    for corner in range(4):
        place = offset + (corner >> 1) * sx + (corner & 1) * sy
        if sz == 1:
            move_pair(source, place, corners, corner * corners.shape[1] + 2 * at)
        else:
            corners[corner, 2 * at] = source[np.uint64(place)]
            corners[corner, 2 * at + 1] = source[np.uint64(place + sz)]


@kernel(_nrt=False, fastmath={"contract"})
def blend(corners: Any, shares: Any, row: Any) -> None:
    """In the precision of `shares`."""
    a, b, c, d = corners[0], corners[1], corners[2], corners[3]
    tx, ty, tz = shares[0], shares[1], shares[2]
    for at in range(len(row)):
        low, high = 2 * at, 2 * at + 1
        first, second = a[low] + (a[high] - a[low]) * tz[at], b[low] + (b[high] - b[low]) * tz[at]
        third, fourth = c[low] + (c[high] - c[low]) * tz[at], d[low] + (d[high] - d[low]) * tz[at]
        front, back = first + (second - first) * ty[at], third + (fourth - third) * ty[at]
        row[at] = front + (back - front) * tx[at]
