"""Jobs that do more than copy: the choice of their kernel, and the kernels that pad or warp by a matrix."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from numba.extending import register_jitable

from ...._core.compiled import flat_view, kernel
from ...job import BORDER, CONSTANT, EDGED, FARTHEST, LINEAR, MIRROR, Job, as_taps, point_table
from . import filters, paths, votes
from .corners import blend, gather, neighbors
from .intrinsics import prefetch
from .point_ops import apply_point_ops

RUN = 128  # voxels of a row at a time: float32 offsets from its start stay accurate, and the scratch stays in L1
TILE = 8  # rows that are neighbors on both outer axes read the same lines of the source

# Without reference counts, which would cost as much as the voxels of a row. So the kernels allocate nothing.
_kernel, _inlined = kernel(_nrt=False), kernel(_nrt=False, inline="always")
_f = np.float32


def calls_for(job: Job, parts: int) -> Iterator[Callable[[], None]]:
    """The calls that do `job`: one for each channel and each of `parts` ranges of planes."""
    source: Any = job.source
    outs = job.out.numpy()
    if job.path is not None or job.votes:
        yield partial(votes.run if job.votes else paths.run, job)
        return
    if (stretch := as_taps(job)) is not None:
        axes, taps = stretch
        yield partial(filters.resample, source.transpose(0, *np.add(axes, 1)), taps, LINEAR, job.point_ops, outs)
        return
    flat, origin, (channel_step, *steps) = flat_view(source)
    tables = point_table(job.point_ops, len(outs))
    planes = -(-outs.shape[1] // (parts * TILE)) * TILE
    layout, matrix = (
        np.array([steps, job.origin, source.shape[1:], job.shape], np.int64),
        np.ascontiguousarray(job.matrix),
    )
    for channel, out in enumerate(outs):
        start, point_ops = origin + channel * channel_step, tables[channel] if outs.dtype == np.float32 else None
        arguments = flat, start, layout, matrix, job.padding, out.dtype.type(job.fill[channel]), out, point_ops
        for low in range(0, len(out), planes):
            yield partial(
                _linear if job.linear else _nearest, *arguments, new_scratch(), low, min(low + planes, len(out))
            )


@register_jitable
def new_scratch() -> tuple[np.ndarray, ...]:
    """The arrays in which a kernel works on one run of voxels: places, offsets, weights, near offsets, shares and
    faces.
    """
    singles = np.empty(RUN), np.empty(RUN), np.empty(RUN, np.float32), np.empty(RUN, np.int32)
    return (*singles, np.empty((3, RUN), np.float32), np.empty(4 * RUN, np.float32))


@_inlined
def _fills(padding: int) -> bool:
    return (padding == CONSTANT) | (padding == EDGED)


@_inlined
def _ahead(layout: Any, matrix: Any) -> int:
    """From a voxel to where the next tile reads. Waiting for memory would otherwise be most of a warp."""
    offset = 0
    for axis in range(3):
        offset += int(np.rint(min(max(matrix[axis, 1] * TILE, -1e6), 1e6))) * layout[0, axis]
    return offset


@_inlined
def _run_start(matrix: Any, axis: int, plane: int, line: int) -> float:
    return matrix[axis, 0] * plane + matrix[axis, 3] + matrix[axis, 1] * line


@_inlined
def _held(layout: Any, axis: int) -> tuple[float, float]:
    """The first and the last voxel of the part of the volume that is at hand."""
    return float(layout[1, axis]), layout[1, axis] + layout[2, axis] - 1.0


@_inlined
def _must_fold(layout: Any, axis: int, start: float, step: float, first: int, count: int, padding: int) -> bool:
    """Whether a run leaves the volume on `axis`, for a padding that does more than to repeat the outer voxel."""
    one, other = start + step * first, start + step * (first + count - 1)
    return (padding != BORDER) & ((min(one, other) < 0) | (max(one, other) > layout[3, axis] - 1))


@_kernel
def _fold(
    places: Any, inside: Any, count: int, start: float, step: float, first: int, length: int, padding: int, linear: bool
) -> None:
    """The coordinates of a run on one axis, after any reflection. For a fill, `inside` takes their weights."""
    last = length - 1.0
    for at in range(count):
        places[at] = min(max(start + step * (first + at), -FARTHEST), FARTHEST)
    if _fills(padding):
        for at in range(count):
            place = places[at] if linear and padding == CONSTANT else np.rint(places[at])
            inside[at] *= np.float32(max(1.0 - max(max(-place, place - last), 0.0), 0.0))
    elif padding != BORDER and length > 1:
        edge, half = (0.0, last) if padding == MIRROR else (0.5, last + 1.0)
        per_period = 0.5 / half
        for at in range(count):
            moved = places[at] + edge
            places[at] = half - edge - abs(moved - 2 * half * np.floor(moved * per_period) - half)


@_kernel
def _nearest(
    source: Any,
    start: int,
    layout: Any,
    matrix: Any,
    padding: int,
    fill: Any,
    out: Any,
    point_ops: Any,
    scratch: Any,
    low: int,
    high: int,
) -> None:
    places, offsets, inside = scratch[:3]
    linear = np.bool_(False)  # with a literal, Numba would compile `_fold` twice
    ahead = _ahead(layout, matrix)
    start -= layout[0, 0] * layout[1, 0] + layout[0, 1] * layout[1, 1] + layout[0, 2] * layout[1, 2]
    for tile in range(low, high, TILE):
        for lines in range(0, out.shape[1], TILE):
            for plane in range(tile, min(tile + TILE, high)):
                for line in range(lines, min(lines + TILE, out.shape[1])):
                    for first in range(0, out.shape[2], RUN):
                        row = out[plane, line][first : first + RUN]
                        count, folds = len(row), False
                        for at in range(count):
                            offsets[at], inside[at] = start, 1
                        for axis in range(3):
                            begin, step = _run_start(matrix, axis, plane, line), matrix[axis, 2]
                            (least, most), stride = _held(layout, axis), float(layout[0, axis])
                            if _must_fold(layout, axis, begin, step, first, count, padding):
                                folds = True
                                _fold(places, inside, count, begin, step, first, layout[3, axis], padding, linear)
                                for at in range(count):
                                    offsets[at] += min(max(np.rint(places[at]), least), most) * stride
                            else:
                                for at in range(count):
                                    place = begin + step * np.float64(np.int32(first + at))
                                    offsets[at] += min(max(np.rint(place), least), most) * stride
                        for at in range(count):
                            offset = np.int64(offsets[at])
                            prefetch(source, offset + ahead)
                            row[at] = source[np.uint64(offset)]
                        if point_ops is not None:
                            apply_point_ops(row, point_ops)
                        if _fills(padding) and folds:
                            for at in range(count):
                                row[at] = row[at] if inside[at] else fill


@_kernel
def _linear(
    source: Any,
    start: int,
    layout: Any,
    matrix: Any,
    padding: int,
    fill: Any,
    out: Any,
    point_ops: Any,
    scratch: Any,
    low: int,
    high: int,
) -> None:
    """Fill the planes from `low` to `high` of one channel of an affine warp, by trilinear interpolation."""
    places, offsets, inside, near, shares, faces = scratch
    ahead = _ahead(layout, matrix)
    start -= layout[0, 0] * layout[1, 0] + layout[0, 1] * layout[1, 1] + layout[0, 2] * layout[1, 2]
    steps, linear = neighbors(layout), np.bool_(True)
    reach = 0.0
    for axis in range(3):
        reach += (abs(matrix[axis, 2]) * RUN + 3) * abs(layout[0, axis])
    short = reach < 2.0**31 and max(abs(matrix[0, 2]), abs(matrix[1, 2]), abs(matrix[2, 2])) < 8
    for tile in range(low, high, TILE):
        for lines in range(0, out.shape[1], TILE):
            for plane in range(tile, min(tile + TILE, high)):
                for line in range(lines, min(lines + TILE, out.shape[1])):
                    for first in range(0, out.shape[2], RUN):
                        row = out[plane, line][first : first + RUN]
                        count, base, folds = len(row), start, False
                        for at in range(count):
                            near[at] = 0
                        for axis in range(3):
                            begin, step = _run_start(matrix, axis, plane, line), matrix[axis, 2]
                            (least, most), stride, own = _held(layout, axis), layout[0, axis], shares[axis]
                            if short and not _must_fold(layout, axis, begin, step, first, count, padding):
                                base += _add_near(near, own, count, begin + step * first, step, least, most, stride)
                                continue
                            for at in range(0 if folds else count):
                                offsets[at], inside[at] = 0, 1
                            folds, highest = True, max(most - 1, least)
                            _fold(places, inside, count, begin, step, first, layout[3, axis], padding, linear)
                            for at in range(count):
                                place = min(max(places[at], least), most)
                                below = min(np.floor(place), highest)
                                offsets[at] += below * stride
                                own[at] = place - below
                        if folds:
                            for at in range(count):
                                gather(source, base + near[at] + np.int64(offsets[at]), steps, ahead, shares, faces, at)
                        else:
                            for at in range(count):
                                gather(source, base + near[at], steps, ahead, shares, faces, at)
                        blend(faces, shares, row)
                        apply_point_ops(row, point_ops)
                        if _fills(padding) and folds:
                            for at in range(count):
                                row[at] = (
                                    row[at] * inside[at] + (np.float32(1) - inside[at]) * fill if inside[at] else fill
                                )


@_inlined
def _add_near(
    near: Any, shares: Any, count: int, begin: float, step: float, least: float, most: float, stride: int
) -> int:
    """The offset of the first voxel of a run on one axis. Each voxel's from there is added to `near`, in 32 bits."""
    anchor = min(max(np.floor(begin), least), most)
    rest, pace, narrow = _f(min(max(begin - anchor, -FARTHEST), FARTHEST)), _f(step), np.int32(stride)
    lowest, last, highest = _f(least - anchor), _f(most - anchor), _f(max(most - 1, least) - anchor)
    for at in range(count):
        place = min(max(rest + pace * _f(np.int32(at)), lowest), last)
        below = min(np.floor(place), highest)
        shares[at] = place - below
        near[at] += np.int32(below) * narrow
    return int(anchor) * stride
