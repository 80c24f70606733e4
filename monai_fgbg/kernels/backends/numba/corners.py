"""Linear interpolation of a row. Each voxel is mixed across planes as it is fetched, and the rest is vectorized."""

from __future__ import annotations

from typing import Any

from ...._core.compiled import kernel
from .intrinsics import mix_faces, prefetch

_inlined = kernel(_nrt=False, inline="always")


@_inlined
def neighbors(layout: Any) -> tuple[int, int, int]:
    """The step in memory from a voxel to the next on each axis. An axis of one voxel has none."""
    return layout[0, 0] * (layout[2, 0] > 1), layout[0, 1] * (layout[2, 1] > 1), layout[0, 2] * (layout[2, 2] > 1)


@_inlined
def gather(source: Any, offset: int, steps: Any, ahead: int, shares: Any, faces: Any, at: int) -> None:
    """Read the cell of each voxel of a run, blended along the first axis.

    `faces` has four values for each voxel, of the dtype of `shares`.
    """
    prefetch(source, offset + ahead)
    if steps[2] == 1:
        mix_faces(source, offset, steps, True, shares[0, at], faces, 4 * at)
    else:
        mix_faces(source, offset, steps, False, shares[0, at], faces, 4 * at)


@kernel(_nrt=False, fastmath={"contract"})
def blend(faces: Any, shares: Any, row: Any) -> None:
    """Finish a trilinear interpolation: each voxel of `row` from the four `faces` of its cell, by its `shares`."""
    ty, tz = shares[1], shares[2]
    for at in range(len(row)):
        a, b, c, d = faces[4 * at], faces[4 * at + 1], faces[4 * at + 2], faces[4 * at + 3]
        top, bottom = a + (b - a) * tz[at], c + (d - c) * tz[at]
        row[at] = top + (bottom - top) * ty[at]
