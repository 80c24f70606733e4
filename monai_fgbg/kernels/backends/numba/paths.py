"""Jobs whose coordinates are not an affine map. Each row's are worked out first, and then read."""

from __future__ import annotations

from typing import Any

import numpy as np

from ...._core.compiled import flat_view, kernel
from ...job import CONSTANT, EDGED, MIRROR, SYMMETRIC, Displacement, Job, SamplingGrid, point_table
from .corners import blend, gather, neighbors
from .intrinsics import prefetch
from .point_ops import apply_point_ops

SLAB_VOXELS = 1 << 13  # their coordinates stay in the cache
ROWS_AHEAD = 4
_kernel, _inlined = kernel(_nrt=False), kernel(_nrt=False, inline="always")


def run(job: Job) -> None:
    """Fill the result of a `job` that has a path: a displacement field or a sampling grid."""
    source: Any = job.source
    outs, path = job.out.numpy(), job.path
    flat, origin, (channel_step, *steps) = flat_view(source)
    layout = np.array([steps, job.origin, source.shape[1:], job.shape], np.int64)
    channels, planes, lines, length = outs.shape
    rows, tables = outs.reshape(channels, planes * lines, length), point_table(job.point_ops, channels)
    point_ops = [table if outs.dtype == np.float32 else None for table in tables]
    fills = job.fill.astype(outs.dtype)
    places = np.empty((max(SLAB_VOXELS // length, 1), 3, length))
    shares = np.empty((3, length))  # float64, so that a tiny share of a voxel still lifts a zero above zero
    scratch = np.empty(length), np.empty(length, np.float32), shares, np.empty(4 * length)
    arguments: tuple[object, ...]
    if isinstance(path, Displacement):
        field, start, field_steps = flat_view(path.field if len(path.field) == 3 else path.field[[0, 0, 1]])
        locate, arguments = _bent, (np.ascontiguousarray(job.matrix), path.pull, field, start, field_steps)
    else:
        assert isinstance(path, SamplingGrid)
        ticks = np.zeros((3, max(map(len, path.ticks))))
        for own, axis in zip(ticks, path.order):
            own[: len(path.ticks[axis])] = path.ticks[axis]
        weights = path.weights[:, [*path.order, 3]].astype(np.float64, order="C")
        moves, flags = np.rint(path.matrix[[*path.order]]).astype(np.int64), (path.is_float32, path.align_corners)
        locate, arguments = _on_sampling_grid, (moves, ticks, weights, path.scales, *flags, np.empty((3, length)))
    for first in range(0, planes * lines, len(places)):
        slab = places[: planes * lines - first]
        locate(slab, first, lines, layout[3], job.padding, *arguments)
        for channel in range(channels):
            own = rows[channel, first : first + len(slab)]
            start = origin + channel * channel_step
            _read(flat, start, layout, slab, job.linear, job.padding, fills[channel], point_ops[channel], own, scratch)


@_inlined
def _rounded(value: float, to_float32: bool) -> float:
    return np.float64(np.float32(value)) if to_float32 else value


@_kernel
def _reflect(places: Any, length: int, padding: int, to_float32: bool) -> None:
    """In the order in which torch does it."""
    low, span = (0.0, length - 1.0) if padding == MIRROR else (-0.5, float(length))
    if span and (padding == MIRROR) | (padding == SYMMETRIC):
        per_span = 1 / span
        for at in range(len(places)):
            distance = abs(_rounded(places[at] - low, to_float32))
            turns = np.floor(distance * per_span)
            rest = distance - turns * span
            is_even = turns == 2 * np.floor(turns / 2)
            places[at] = _rounded((rest if is_even else _rounded(span - rest, to_float32)) + low, to_float32)


@kernel(_nrt=False, fastmath={"contract"})
def _bent(
    slab: Any,
    first: int,
    lines: int,
    shape: Any,
    padding: int,
    matrix: Any,
    pull: Any,
    field: Any,
    start: int,
    steps: Any,
) -> None:
    for row in range(len(slab)):
        plane, line = divmod(first + row, lines)
        begin = start + plane * steps[1] + line * steps[2]
        for axis in range(3):
            places, a, b, c = slab[row, axis], pull[axis, 0], pull[axis, 1], pull[axis, 2]
            base, step = matrix[axis, 0] * plane + matrix[axis, 3] + matrix[axis, 1] * line, matrix[axis, 2]
            if steps[3] == 1:  # with the step as a constant, the loop is vectorized
                x, y, z = field[begin:], field[begin + steps[0] :], field[begin + 2 * steps[0] :]
                for at in range(len(places)):
                    places[at] = base + step * np.int32(at) + a * x[at] + b * y[at] + c * z[at]
            else:
                for at in range(len(places)):
                    own = begin + at * steps[3]
                    moved = a * field[own] + b * field[own + steps[0]] + c * field[own + 2 * steps[0]]
                    places[at] = base + step * at + moved
            last, outside = shape[axis] - 1.0, 0
            for at in range(len(places) if (padding == MIRROR) | (padding == SYMMETRIC) else 0):
                outside |= (places[at] < 0) | (places[at] > last)
            if outside:
                _reflect(places, shape[axis], padding, False)


@_kernel
def _on_sampling_grid(
    slab: Any,
    first: int,
    lines: int,
    shape: Any,
    padding: int,
    moves: Any,
    ticks: Any,
    weights: Any,
    scales: Any,
    narrow: bool,
    align_corners: bool,
    terms: Any,
) -> None:
    for row in range(len(slab)):
        plane, line = divmod(first + row, lines)
        for term in range(3):
            tick, step = moves[term, 0] * plane + moves[term, 1] * line + moves[term, 3], moves[term, 2]
            own = terms[term]
            if step == 0:
                value = ticks[term, tick]
                for at in range(len(own)):
                    own[at] = value
            elif row == 0:
                for at in range(len(own)):
                    own[at] = ticks[term, tick + at * step]
        x, y, z = terms[0], terms[1], terms[2]
        for axis in range(3):
            places, scale = slab[row, axis], scales[axis]
            a, b, c, d = weights[axis, 0], weights[axis, 1], weights[axis, 2], weights[axis, 3]
            span, less = (shape[axis] - 1.0, 0.0) if align_corners else (float(shape[axis]), 1.0)
            for at in range(len(places)):  # a product of two float32 is exact, so this rounds as a fused one does
                grid = _rounded(
                    _rounded(_rounded(_rounded(a * x[at], True) + b * y[at], True) + c * z[at], True) + d, True
                )
                grid = _rounded(_rounded(grid * scale, narrow) + 1, narrow)
                places[at] = _rounded(_rounded(grid * span, narrow) - less, narrow) / 2
            _reflect(places, shape[axis], padding, narrow)


@_kernel
def _read(
    source: Any,
    start: int,
    layout: Any,
    slab: Any,
    linear: bool,
    padding: int,
    fill: Any,
    point_ops: Any,
    out: Any,
    scratch: Any,
) -> None:
    offsets, inside, shares, faces = scratch
    steps, ahead = neighbors(layout), ROWS_AHEAD * layout[0, 1]
    fills = (padding == CONSTANT) | (padding == EDGED)
    for number in range(len(out)):
        row = out[number]
        for at in range(len(row)):
            offsets[at], inside[at] = start, 1
        for axis in range(3):
            places, own = slab[number, axis], shares[axis]
            step, origin, held, last = (
                float(layout[0, axis]),
                layout[1, axis],
                layout[2, axis] - 1.0,
                layout[3, axis] - 1.0,
            )
            for at in range(len(row) if fills else 0):
                place = places[at] if linear and padding == CONSTANT else np.rint(places[at])
                inside[at] *= np.float32(max(1.0 - max(max(-place, place - last), 0.0), 0.0))
            for at in range(len(row)):
                place = (places[at] if linear else np.rint(places[at])) - origin
                place = min(place, held) if place > 0 else 0.0  # also for NaN
                below = min(np.floor(place), max(held - 1, 0.0)) if linear else place
                offsets[at] += below * step
                if linear:
                    own[at] = place - below
        if linear:
            for at in range(len(row)):
                gather(source, np.int64(offsets[at]), steps, ahead, shares, faces, at)
            blend(faces, shares, row)
        else:
            for at in range(len(row)):
                offset = np.int64(offsets[at])
                prefetch(source, offset + ahead)
                row[at] = source[np.uint64(offset)]
        if point_ops is not None:
            apply_point_ops(row, point_ops)
        for at in range(len(row) if fills else 0):
            if inside[at] < 1:
                row[at] = row[at] * inside[at] + (np.float32(1) - inside[at]) * fill if inside[at] else fill
