"""Jobs on the CPU, as serial Numba kernels that hold no GIL."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from .._core.compiled import flat_view, is_compilable, kernel
from .._core.threads import map_in_threads, thread_count
from . import numba_filters, numba_paths, numba_votes
from .job import BORDER, CONSTANT, EDGED, FARTHEST, LINEAR, MIRROR, Job, as_strides, as_taps, point_table
from .numba_points import apply_points

RUN = 128  # voxels of a row at a time: float32 offsets from its start stay accurate, and the scratch stays in L1
TILE = 8  # rows that are neighbors on both outer axes read the same lines of the source
ROWS_AHEAD = 6
MIN_THREADED_VOXELS = 1 << 17

# Without reference counts, which would cost as much as the voxels of a row. So the kernels allocate nothing.
_kernel, _inlined = kernel(_nrt=False), kernel(_nrt=False, inline="always")
_intrinsic: Any = intrinsic
_fused_kernel = kernel(_nrt=False, fastmath={"contract"})  # not where the rounding of a coordinate picks the voxel


def takes(job: Job) -> bool:
    return is_compilable(job.source) and job.out.dtype not in (torch.float16, torch.bfloat16)


def run(jobs: Sequence[Job]) -> None:
    large = sum(job.out.numel() for job in jobs) >= MIN_THREADED_VOXELS
    threads = thread_count() if large else 1
    parts = 1 if threads == 1 else -(-2 * threads // len(jobs))
    map_in_threads(lambda call: call(), [call for job in jobs for call in _calls(job, parts)], threads)


def _calls(job: Job, parts: int) -> Iterator[Callable[[], None]]:
    """One for each channel and each of `parts` ranges of planes."""
    source: Any = job.source
    outs = job.out.numpy()
    if job.path is not None or job.votes:
        yield partial(numba_votes.run if job.votes else numba_paths.run, job)
        return
    if (stretch := as_taps(job)) is not None:
        axes, taps = stretch
        yield partial(numba_filters.resample, source.transpose(0, *np.add(axes, 1)), taps, LINEAR, job.points, outs)
        return
    flat, origin, (channel_step, *steps) = flat_view(source)
    strides = as_strides(job)
    tables = point_table(job.points, len(outs))
    planes = -(-outs.shape[1] // (parts * TILE)) * TILE
    for channel, out in enumerate(outs):
        start, points = origin + channel * channel_step, tables[channel] if outs.dtype == np.float32 else None
        arguments: tuple[Any, ...]
        if strides is not None:
            first, *moves = (sum(map(operator.mul, each, steps)) for each in (strides[0], *strides[1]))
            in_place = flat.ctypes.data == outs.ctypes.data
            function, arguments = _copy, (flat, start + first, tuple(moves), out, in_place, points)
        else:
            layout = np.array([steps, job.origin, source.shape[1:], job.shape], np.int64)
            function, fill = _linear if job.linear else _nearest, out.dtype.type(job.fill[channel])
            arguments = (flat, start, layout, np.ascontiguousarray(job.matrix), job.padding, fill, out, points)
        for low in range(0, len(out), planes):
            yield partial(function, *arguments, *([] if strides else [_scratch()]), low, min(low + planes, len(out)))


def _scratch() -> tuple[np.ndarray, ...]:
    """For a run: places, offsets, weights of the volume, near offsets, shares of each axis, and pairs of corners."""
    single = [np.empty(RUN, dtype) for dtype in (np.float64, np.float64, np.float32, np.int32)]
    return (*single, np.empty((3, RUN), np.float32), np.empty((4, 2 * RUN), np.float32))


@_intrinsic
def _move_pair(_: Any, source: Any, place: Any, target: Any, at: Any) -> Any:
    """Two neighbors of `source` into the float32 `target`, with one load. Numba itself would take two."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        def pair_at(number: int) -> Any:
            data = context.make_array(signature.args[number])(context, builder, values[number]).data
            return builder.bitcast(
                builder.gep(data, [values[number + 1]]), ir.VectorType(data.type.pointee, 2).as_pointer()
            )

        pair, floats = builder.load(pair_at(0), align=1), ir.VectorType(ir.FloatType(), 2)
        if source.dtype == types.float64:
            pair = builder.fptrunc(pair, floats)
        elif source.dtype != types.float32:
            pair = (builder.sitofp if getattr(source.dtype, "signed", False) else builder.uitofp)(pair, floats)
        builder.store(pair, pair_at(2), align=4)
        return context.get_dummy_value()

    return types.void(source, types.int64, target, types.int64), generate


@_intrinsic
def _prefetch(_: Any, source: Any, place: Any) -> Any:
    """A hint, which reads nothing and so may point anywhere."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        data = context.make_array(signature.args[0])(context, builder, values[0]).data
        pointer, word = builder.bitcast(builder.gep(data, [values[1]]), cgutils.voidptr_t), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [pointer.type, word, word, word])
        builder.call(
            builder.module.declare_intrinsic("llvm.prefetch", [pointer.type], kind),
            [pointer, word(0), word(2), word(1)],
        )
        return context.get_dummy_value()

    return types.void(source, types.int64), generate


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


@_kernel
def _copy(source: Any, start: int, steps: Any, out: Any, in_place: bool, points: Any, low: int, high: int) -> None:
    length, line_items = out.shape[2], 64 // source.itemsize
    # After a turn, the middle loop takes the axis along which the source is dense, so that its lines stay in the cache.
    swapped = abs(steps[2]) > 1 and abs(steps[0]) < abs(steps[1])
    for outer in range(out.shape[1] if swapped else high - low):
        for middle in range(high - low if swapped else out.shape[1]):
            plane, line = (low + middle, outer) if swapped else (low + outer, middle)
            first, row = start + plane * steps[0] + line * steps[1], out[plane, line]
            if abs(steps[2]) == 1:  # rows are too short for the processor to look ahead by itself
                later = first + ROWS_AHEAD * steps[0 if swapped else 1]
                for at in range(0, length + line_items, line_items):
                    _prefetch(source, later + at * steps[2])
            if in_place:
                pass
            elif steps[2] == 1:
                values = source[first:]
                for at in range(length):
                    row[at] = values[at]
            elif steps[2] == -1:
                values = source[first - length + 1 :]
                for at in range(length):
                    row[at] = values[np.uint64(length - 1 - at)]
            elif steps[2] == 3:  # one color of RGB; with the step as a constant, the loop is vectorized
                values = source[first:]
                for at in range(length):
                    row[at] = values[np.uint64(3 * at)]
            else:
                for at in range(length):
                    row[at] = source[np.uint64(first + at * steps[2])]
            if points is not None:
                apply_points(row, points)


@_inlined
def _run_start(matrix: Any, axis: int, plane: int, line: int) -> float:
    return matrix[axis, 0] * plane + matrix[axis, 3] + matrix[axis, 1] * line


@_inlined
def _run_starts(matrix: Any, plane: int, line: int) -> tuple[float, float, float]:
    return _run_start(matrix, 0, plane, line), _run_start(matrix, 1, plane, line), _run_start(matrix, 2, plane, line)


@_inlined
def _box_axis(layout: Any, axis: int) -> tuple[float, float, float]:
    """The stride, origin and last voxel of the part of the volume that is at hand."""
    return float(layout[0, axis]), float(layout[1, axis]), layout[2, axis] - 1.0


@_inlined
def _begin(offsets: Any, inside: Any, count: int, start: int) -> None:
    for at in range(count):
        offsets[at], inside[at] = start, 1


@_kernel
def _fold(
    places: Any, inside: Any, count: int, start: float, step: float, first: int, length: int, padding: int, linear: bool
) -> None:
    """The coordinates of a run on one axis, brought into the volume. For CONSTANT, `inside` takes their weights."""
    last = length - 1.0
    for at in range(count):
        places[at] = min(max(start + step * (first + at), -FARTHEST), FARTHEST)
    if min(places[0], places[count - 1]) >= 0 and max(places[0], places[count - 1]) <= last:
        return
    if _fills(padding):
        for at in range(count):
            place = places[at] if linear and padding == CONSTANT else np.rint(places[at])
            inside[at] *= np.float32(max(1.0 - max(max(-place, place - last), 0.0), 0.0))
    elif padding != BORDER and length > 1:
        edge, half = (0.0, last) if padding == MIRROR else (0.5, last + 1.0)
        for at in range(count):
            moved = places[at] + edge
            places[at] = half - edge - abs(moved - 2 * half * np.floor(moved / (2 * half)) - half)
    for at in range(count):
        places[at] = min(max(places[at], 0.0), last)


@_kernel
def _nearest(
    source: Any,
    start: int,
    layout: Any,
    matrix: Any,
    padding: int,
    fill: Any,
    out: Any,
    points: Any,
    scratch: Any,
    low: int,
    high: int,
) -> None:
    places, offsets, inside = scratch[:3]
    ahead = _ahead(layout, matrix)
    for tile in range(low, high, TILE):
        for lines in range(0, out.shape[1], TILE):
            for plane in range(tile, min(tile + TILE, high)):
                for line in range(lines, min(lines + TILE, out.shape[1])):
                    for first in range(0, out.shape[2], RUN):
                        row = out[plane, line][first : first + RUN]
                        count = len(row)
                        x, y, z = starts = _run_starts(matrix, plane, line)
                        interior = _is_interior(layout, matrix, x, y, z, first, count, 0.0)
                        if interior:
                            base = float(
                                start
                                - layout[0, 0] * layout[1, 0]
                                - layout[0, 1] * layout[1, 1]
                                - layout[0, 2] * layout[1, 2]
                            )
                            dx, dy, dz = matrix[0, 2], matrix[1, 2], matrix[2, 2]
                            sx, sy, sz = float(layout[0, 0]), float(layout[0, 1]), float(layout[0, 2])
                            for at in range(np.int32(count)):
                                k = np.float64(np.int32(first + at))
                                offsets[at] = (
                                    base
                                    + np.rint(x + dx * k) * sx
                                    + np.rint(y + dy * k) * sy
                                    + np.rint(z + dz * k) * sz
                                )
                        else:
                            _begin(offsets, inside, count, start)
                            for axis in range(3):
                                _fold(
                                    places,
                                    inside,
                                    count,
                                    starts[axis],
                                    matrix[axis, 2],
                                    first,
                                    layout[3, axis],
                                    padding,
                                    False,
                                )
                                step, origin, last = _box_axis(layout, axis)
                                for at in range(count):
                                    offsets[at] += min(max(np.rint(places[at]) - origin, 0.0), last) * step
                        for at in range(count):
                            offset = np.int64(offsets[at])
                            _prefetch(source, offset + ahead)
                            row[at] = source[np.uint64(offset)]
                        if points is not None:
                            apply_points(row, points)
                        if _fills(padding) and not interior:
                            for at in range(count):
                                row[at] = row[at] if inside[at] else fill


@_inlined
def _is_interior(layout: Any, matrix: Any, x: float, y: float, z: float, first: int, count: int, margin: float) -> bool:
    """Whether both ends of a run, and so all of it, lie inside the part of the volume that is at hand."""
    interior = True
    for axis in range(3):
        start = x if axis == 0 else y if axis == 1 else z
        one, other = start + matrix[axis, 2] * first, start + matrix[axis, 2] * (first + count - 1)
        room = margin if layout[2, axis] > 1 else 0.0
        interior &= (min(one, other) >= layout[1, axis] + room) & (
            max(one, other) <= layout[1, axis] + layout[2, axis] - 1 - room
        )
    return interior


@_kernel
def _linear(
    source: Any,
    start: int,
    layout: Any,
    matrix: Any,
    padding: int,
    fill: Any,
    out: Any,
    points: Any,
    scratch: Any,
    low: int,
    high: int,
) -> None:
    places, offsets, inside, near, shares, corners = scratch
    ahead = _ahead(layout, matrix)
    # From a voxel to its neighbor; an axis of one voxel has none.
    sx, sy, sz = layout[0, 0] * (layout[2, 0] > 1), layout[0, 1] * (layout[2, 1] > 1), layout[0, 2] * (layout[2, 2] > 1)
    reach = 0.0
    for axis in range(3):
        reach += (abs(matrix[axis, 2]) * RUN + 2) * abs(layout[0, axis])
    short = reach < 2.0**31 and max(abs(matrix[0, 2]), abs(matrix[1, 2]), abs(matrix[2, 2])) < 8
    for tile in range(low, high, TILE):
        for lines in range(0, out.shape[1], TILE):
            for plane in range(tile, min(tile + TILE, high)):
                for line in range(lines, min(lines + TILE, out.shape[1])):
                    for first in range(0, out.shape[2], RUN):
                        row = out[plane, line][first : first + RUN]
                        count = len(row)
                        x, y, z = starts = _run_starts(matrix, plane, line)
                        interior = short and _is_interior(layout, matrix, x, y, z, first, count, 1e-3)
                        if interior:
                            base = start + _near_offsets(layout, matrix, x, y, z, first, count, near, shares)
                            for at in range(count):
                                _gather(source, base + near[at], sx, sy, sz, ahead, corners, at)
                        else:
                            _begin(offsets, inside, count, start)
                            for axis in range(3):
                                _fold(
                                    places,
                                    inside,
                                    count,
                                    starts[axis],
                                    matrix[axis, 2],
                                    first,
                                    layout[3, axis],
                                    padding,
                                    True,
                                )
                                step, origin, last = _box_axis(layout, axis)
                                for at in range(count):
                                    place = min(max(places[at] - origin, 0.0), last)
                                    below = min(np.floor(place), max(last - 1, 0.0))
                                    offsets[at] += below * step
                                    shares[axis, at] = place - below
                            for at in range(count):
                                _gather(source, np.int64(offsets[at]), sx, sy, sz, ahead, corners, at)
                        _blend(corners, shares, row)
                        apply_points(row, points)
                        if _fills(padding) and not interior:
                            for at in range(count):
                                row[at] = (
                                    row[at] * inside[at] + (np.float32(1) - inside[at]) * fill if inside[at] else fill
                                )


@_fused_kernel
def _near_offsets(
    layout: Any, matrix: Any, x: float, y: float, z: float, first: int, count: int, near: Any, shares: Any
) -> int:
    """The offset of the first voxel of an interior run. `near` gets each voxel's from there, in 32 bits."""
    x, y, z = x + matrix[0, 2] * first, y + matrix[1, 2] * first, z + matrix[2, 2] * first
    i, j, k = np.floor(x), np.floor(y), np.floor(z)
    fx, fy, fz = np.float32(x - i), np.float32(y - j), np.float32(z - k)
    dx, dy, dz = np.float32(matrix[0, 2]), np.float32(matrix[1, 2]), np.float32(matrix[2, 2])
    sx, sy, sz = np.int32(layout[0, 0]), np.int32(layout[0, 1]), np.int32(layout[0, 2])
    tx, ty, tz = shares[0], shares[1], shares[2]
    for at in range(count):
        steps = np.float32(np.int32(at))
        px, py, pz = fx + dx * steps, fy + dy * steps, fz + dz * steps
        bx, by, bz = np.floor(px), np.floor(py), np.floor(pz)
        tx[at], ty[at], tz[at] = px - bx, py - by, pz - bz
        near[at] = np.int32(bx) * sx + np.int32(by) * sy + np.int32(bz) * sz
    return (
        (int(i) - layout[1, 0]) * layout[0, 0]
        + (int(j) - layout[1, 1]) * layout[0, 1]
        + (int(k) - layout[1, 2]) * layout[0, 2]
    )


@_inlined
def _gather(source: Any, offset: int, sx: int, sy: int, sz: int, ahead: int, corners: Any, at: int) -> None:
    _prefetch(source, offset + ahead)
    for corner in range(4):
        place = offset + (corner >> 1) * sx + (corner & 1) * sy
        if sz == 1:
            _move_pair(source, place, corners, 2 * (corner * RUN + at))
        else:
            corners[corner, 2 * at], corners[corner, 2 * at + 1] = (
                source[np.uint64(place)],
                source[np.uint64(place + sz)],
            )


@_fused_kernel
def _blend(corners: Any, shares: Any, row: Any) -> None:
    a, b, c, d = corners[0], corners[1], corners[2], corners[3]
    tx, ty, tz = shares[0], shares[1], shares[2]
    for at in range(len(row)):
        low, high = 2 * at, 2 * at + 1
        first, second = a[low] + (a[high] - a[low]) * tz[at], b[low] + (b[high] - b[low]) * tz[at]
        third, fourth = c[low] + (c[high] - c[low]) * tz[at], d[low] + (d[high] - d[low]) * tz[at]
        front, back = first + (second - first) * ty[at], third + (fourth - third) * ty[at]
        row[at] = front + (back - front) * tx[at]
