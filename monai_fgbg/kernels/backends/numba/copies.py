"""Jobs that only copy: crops, flips and quarter turns. One call of a kernel does those of a whole batch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np
from numba import carray

from ...._core.compiled import kernel
from ...job import Job, point_table
from .intrinsics import pointer_like, prefetch
from .point_ops import apply_point_ops

ROWS_AHEAD = 6
# The columns of a job's row. Those of the source are its address, and the steps and lengths of its four axes.
_SOURCE, _STEPS, _HELD, _ORIGIN, _OUT, _SIZE, _OPS, _OP_COUNT = 0, 1, 5, 9, 12, 13, 17, 18
_EXACT_WITHIN = 1e-7
_NO_SHARE = 2**62  # the first of so many parts has no plane
_pointer_like: Any = pointer_like  # whose first argument Numba supplies
_NO_OPS = np.zeros((0, 3), np.float32)


def copier(jobs: Sequence[Job]) -> tuple[np.ndarray, Callable[[int, int], None]]:
    """For `jobs` with one dtype of source and one of result: which of them only copy from inside their source.

    With that comes a function of `part` and `parts` that does one of so many shares of those copies.
    """
    rows, ops, layouts, op_rows = [], [_NO_OPS], dict[int, tuple[int, ...]](), 0
    for job in jobs:
        source: Any = job.source
        if id(source) not in layouts:
            steps = np.floor_divide(source.strides, source.itemsize).tolist()
            layouts[id(source)] = (source.__array_interface__["data"][0], *steps, *source.shape)
        rows.append(
            (*layouts[id(source)], *job.origin, job.out.data_ptr(), *job.out.shape, op_rows, len(job.point_ops))
        )
        if job.point_ops:
            ops.append(point_table(job.point_ops, len(source)).reshape(-1, 3))
            op_rows += len(ops[-1])
    table, moves = np.array(rows, np.int64), np.empty((len(jobs), 4), np.int64)
    are_copies = np.empty(len(jobs), np.bool_)
    _find_moves(table, np.array(list(map(attrgetter("matrix"), jobs)), np.float64), moves, are_copies)
    source_like, out_like = np.empty(0, source.dtype), np.empty(0, jobs[0].out.numpy().dtype)
    all_ops = np.concatenate(ops) if out_like.dtype == np.float32 else None
    arguments = table[are_copies], moves[are_copies], all_ops, source_like, out_like
    if are_copies.any():
        _copy_each(*arguments, 0, _NO_SHARE)  # so that it is known now if the kernel has yet to be compiled
    return are_copies, partial(_copy_each, *arguments)


@kernel(_nrt=False)
def _find_moves(table: Any, matrices: Any, moves: Any, are_copies: Any) -> None:
    """For each job, the offset in its source of its first voxel and of a step along each axis of its result."""
    for number in range(len(table)):
        row, is_copy = table[number], True
        for column in range(4):
            moves[number, column] = 0
        for axis in range(3):
            lowest = highest = 0
            for column in range(4):
                value = matrices[number, axis, column]
                is_copy &= abs(value) < 2.0**31 and abs(value - np.rint(value)) <= _EXACT_WITHIN
                whole = int(np.rint(value)) if is_copy else 0
                whole -= row[_ORIGIN + axis] if column == 3 else 0
                reach = whole if column == 3 else whole * (row[_SIZE + 1 + column] - 1)
                lowest += reach if column == 3 else min(reach, 0)
                highest += reach if column == 3 else max(reach, 0)
                moves[number, (column + 1) % 4] += whole * row[_STEPS + 1 + axis]
            is_copy &= lowest >= 0 and highest < row[_HELD + 1 + axis]
        are_copies[number] = is_copy


@kernel()
def _copy_each(table: Any, moves: Any, ops: Any, source_like: Any, out_like: Any, part: int, parts: int) -> None:
    """The shares are of the planes of all channels of all jobs."""
    total = np.int64(0)  # with a literal 0, Numba would compile what this calls a second time
    for number in range(len(table)):
        total += table[number, _SIZE] * table[number, _SIZE + 1]
    first, last = total * part // parts, total * (part + 1) // parts
    for number in range(len(table)):
        row, steps = table[number], (moves[number, 1], moves[number, 2], moves[number, 3])
        size = row[_SIZE + 1], row[_SIZE + 2], row[_SIZE + 3]
        outs = carray(_pointer_like(row[_OUT], out_like), (row[_SIZE], *size))
        below = above = np.int64(0)  # how far the box reaches from its first voxel
        for axis in range(3):
            below -= min(steps[axis] * (size[axis] - 1), 0)
            above += max(steps[axis] * (size[axis] - 1), 0)
        for channel in range(len(outs)):
            low, high = max(first, 0), min(last, size[0])
            first, last = first - size[0], last - size[0]
            if low >= high:  # type: ignore[operator]
                continue
            lowest = row[_SOURCE] + (channel * row[_STEPS] + moves[number, 0] - below) * source_like.itemsize
            source = carray(_pointer_like(lowest, source_like), below + above + 1)  # type: ignore[call-overload]
            is_in_place = row[_SOURCE] == row[_OUT]
            first_op = row[_OPS] + channel * row[_OP_COUNT]
            _copy(
                source, below, steps, outs[channel], is_in_place, ops, (first_op, first_op + row[_OP_COUNT]), low, high
            )


@kernel(_nrt=False)
def _copy(
    source: Any, start: int, steps: Any, out: Any, in_place: bool, ops: Any, span: Any, low: int, high: int
) -> None:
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
                    prefetch(source, later + at * steps[2])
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
            if ops is not None:
                apply_point_ops(row, ops[span[0] : span[1]])
