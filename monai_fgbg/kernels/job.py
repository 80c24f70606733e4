"""What a kernel is asked to do. Every kernel gives the same result for a job, to float32 rounding."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch

from .._core.arrays import Array
from ..geometry.grid import Shape
from ..geometry.maps import as_whole_steps, extent

# What lies beyond the volume. CONSTANT blends toward a value over the last voxel, and EDGED jumps to it at the outer
# edges. MIRROR reflects about the outer voxels, and SYMMETRIC about the outer edges.
CONSTANT, BORDER, MIRROR, SYMMETRIC, EDGED = range(5)
FARTHEST = 1e15  # coordinates are kept within this, where float64 still holds whole numbers

ADD, MULTIPLY, DIVIDE, CLIP, STANDARDIZE_NONZERO, AT_LEAST, IS_CLASS = range(7)


class PointOp(NamedTuple):
    """One float32 operation on each voxel. Its numbers are one for all channels, or one for each.

    For a job on a GPU they may be a float64 tensor there, so that nobody waits for what was measured.
    """

    code: int
    first: Any
    second: Any = 0.0


PointOps = tuple[PointOp, ...]


def point_table(point_ops: PointOps, channels: int) -> np.ndarray:
    """For each channel, a row for each of `point_ops`."""
    table = np.empty((channels, len(point_ops), 3), np.float32)
    for at, point in enumerate(point_ops):
        table[:, at, 0], table[:, at, 1], table[:, at, 2] = point
    return table


class Displacement(NamedTuple):
    """Adds ``pull @ field`` to the coordinates of a job. A field of two channels takes the last two columns."""

    matrix: np.ndarray  # from a voxel of the result to one of the field
    pull: np.ndarray
    field: Any  # float32; a view, until it is rendered for a job
    largest: float  # no value of the field is further from zero


class SamplingGrid(NamedTuple):
    """Coordinates with the rounding of a float32 grid for torch's `grid_sample`, which decides ties.

    On each axis of the source, that grid is the sum over `order` of `weights` times `ticks`, plus the last weight.
    """

    matrix: np.ndarray  # a move, from a voxel of the result to one of the grid
    ticks: tuple[Any, ...]
    order: tuple[int, ...]
    weights: np.ndarray
    scales: np.ndarray  # which bring the grid into the range from -1 to 1
    is_float32: bool  # also from there on
    align_corners: bool


# In a linear job that votes, each voxel of the int16 `out` gets the label with the most weight among its neighbors.
# Weights count in so many steps. A tie goes to the nearest neighbor, and else to the lowest label. All of the volume
# must be in `source`, and beyond it is the label `fill`. Its path can only be a `Displacement` with three channels.
VOTE_STEPS = 4000


class Job(NamedTuple):
    """Fill `out` from a volume of `shape`, of which `source` is the part that begins at `origin`.

    Both are channel-first with three spatial axes, and `out` is contiguous. It is float32 unless there is neither
    `linear` nor any of `point_ops`, which do not apply to `fill`. Nearest neighbor rounds halves to even. A coordinate
    outside `source` reads its nearest voxel. A plain copy may have `out` as source.
    """

    source: Array
    origin: tuple[int, ...]
    shape: Shape
    matrix: np.ndarray  # 3x4, from a voxel of `out` to one of the volume
    out: torch.Tensor
    linear: bool
    padding: int
    fill: np.ndarray
    point_ops: PointOps = ()
    path: Displacement | SamplingGrid | None = None  # the field of a Bend is an array on the grid of `out`
    votes: bool = False  # see `VOTE_STEPS`


class Taps(NamedTuple):
    """For each voxel along one axis of a result, the voxels that it takes from that axis of its source.

    That is `low` alone, or a `share` of the way from `low` to `high`, or the mean of all from `low` to `high`.
    """

    low: np.ndarray
    high: np.ndarray
    share: np.ndarray


NEAREST, LINEAR, AREA = range(3)


def folded(coordinates: Any, length: int, padding: int) -> Any:
    """Where in an axis of `length` the `coordinates`, an array or a tensor, are read."""
    if padding == MIRROR and length > 1:
        return length - 1 - abs(coordinates % (2 * length - 2) - (length - 1))
    if padding == SYMMETRIC:
        coordinates = length - 0.5 - abs((coordinates + 0.5) % (2 * length) - length)
    return coordinates.clip(0, length - 1)


def linear_taps(places: np.ndarray, length: int) -> Taps:
    """The `Taps` that interpolate linearly at `places`, which lie inside an axis of `length`."""
    low = places.astype(np.int64)
    return Taps(low, np.minimum(low + 1, length - 1), (places - low).astype(np.float32))


def plain_picture(job: Job) -> Array | None:
    """The box of `source` that `job` shows, if that is a single plane which it shows as it is."""
    if job.shape[0] > 1 or job.point_ops or job.path:
        return None
    (*first, x), (*second, y), (*third, z) = job.matrix.tolist()
    if [first, second, third] != [[1, 0, 0], [0, 1, 0], [0, 0, 1]] or x or y % 1 or z % 1:
        return None
    y, z = int(y) - job.origin[1], int(z) - job.origin[2]
    box = job.source[:, :, y : y + job.out.shape[2], z : z + job.out.shape[3]]
    return box if min(y, z) >= 0 and box.shape == job.out.shape else None


def as_strides(job: Job) -> tuple[list[int], list[list[int]]] | None:
    """For a job that only copies from inside `source`: where it starts there, and how each axis of `out` moves."""
    if job.linear or job.path or (whole := as_whole_steps(job.matrix)) is None:
        return None
    bounds = zip(extent(whole, job.out.shape[1:]), job.origin, job.source.shape[1:])
    if not all(first <= low and high < first + length for (low, high), first, length in bounds):
        return None
    return (whole[:, 3] - job.origin).tolist(), whole[:, :3].T.tolist()


def as_taps(job: Job) -> tuple[list[int], list[Taps]] | None:
    """For a linear job that only stretches and turns: the axis of the source that each of `out` runs along, and how."""
    if not job.linear or job.path or np.count_nonzero(job.matrix[:, :3]) != 3:
        return None
    if not ((moving := job.matrix[:, :3] != 0).any(0).all() and moving.any(1).all()):
        return None
    ranges = zip(extent(job.matrix, job.out.shape[1:]), job.shape)
    if job.padding in (CONSTANT, EDGED) and any(low < 0 or high > length - 1 for (low, high), length in ranges):
        return None
    axes, taps = moving.argmax(0).tolist(), []
    for own, (axis, count) in enumerate(zip(axes, job.out.shape[1:])):
        along = (job.matrix[axis, own] * np.arange(count) + job.matrix[axis, 3]).clip(-FARTHEST, FARTHEST)
        places, held = folded(along, job.shape[axis], job.padding), job.source.shape[1 + axis]
        taps.append(linear_taps((places - job.origin[axis]).clip(0, held - 1), held))
    return axes, taps
