"""A `Job` that votes, on the CPU."""

from __future__ import annotations

from typing import Any

import numpy as np

from ...._core.compiled import flat_view, kernel
from ...job import VOTE_STEPS, Displacement, Job


def run(job: Job) -> None:
    """Fill the result of a `job` that warps a label by nnU-Net's vote."""
    flat, origin, (channel_step, *steps) = flat_view(job.source)  # type: ignore[arg-type]
    bend = (job.path.pull, np.ascontiguousarray(job.path.field)) if isinstance(job.path, Displacement) else None
    for channel, out in enumerate(job.out.numpy()):
        place = origin + channel * channel_step, tuple(steps), job.source.shape[1:]
        vote(flat, *place, np.ascontiguousarray(job.matrix), bend, int(job.fill[channel]), out)


@kernel()
def vote(source: Any, start: int, steps: Any, shape: Any, matrix: Any, bend: Any, fill: int, out: Any) -> None:
    """Give each voxel of `out` the label with the largest trilinear weight among its eight neighbors in `source`.

    `bend` is None, or the pull and the field of a `Displacement` with three channels.
    """
    scratch = np.empty(8, np.int64), np.empty(8), np.empty((3, out.shape[2])), np.empty(out.shape[2])
    moves = (matrix != np.floor(matrix)).sum(1) > 0  # an axis that is shifted by whole voxels has no second neighbor
    if bend is not None:
        moves |= (bend[0] != 0).sum(1) > 0
    _vote(source, start, steps, shape, matrix, bend, fill, out, moves, scratch)


@kernel(_nrt=False)
def _vote(
    source: Any,
    start: int,
    steps: Any,
    shape: Any,
    matrix: Any,
    bend: Any,
    fill: int,
    out: Any,
    moves: Any,
    scratch: Any,
) -> None:
    """Most voxels lie inside one label, where no weight is needed."""
    length = out.shape[2]
    labels, weights, places, offsets = scratch
    sx, sy, sz = steps[0] * moves[0], steps[1] * moves[1], steps[2] * moves[2]
    for plane in range(out.shape[0]):
        for line in range(out.shape[1]):
            for at in range(length):
                offsets[at] = start
            for axis in range(3):
                first, step = matrix[axis, 0] * plane + matrix[axis, 3] + matrix[axis, 1] * line, matrix[axis, 2]
                own, stride, end = places[axis], float(steps[axis]), float(shape[axis] - moves[axis])
                for at in range(length):
                    own[at] = first + step * np.float64(np.int32(at))
                if bend is not None:
                    for channel in range(3):
                        pull, shifts = bend[0][axis, channel], bend[1][channel, plane, line]
                        for at in range(length):
                            own[at] += pull * shifts[at]
                for at in range(length):
                    place = own[at]
                    offsets[at] += np.floor(place) * stride if (place >= 0) & (place < end) else -np.inf
            row = out[plane, line]
            for at in range(length):
                if offsets[at] >= 0:
                    near = np.int64(offsets[at])
                    label, differs = source[np.uint64(near)], False
                    for corner in range(1, 8):
                        other = near + (corner >> 2) * sx + (corner >> 1 & 1) * sy + (corner & 1) * sz
                        differs |= source[np.uint64(other)] != label
                    if not differs:
                        row[at] = label
                        continue
                x, y, z = places[0, at], places[1, at], places[2, at]
                if not (-1 < x < shape[0] and -1 < y < shape[1] and -1 < z < shape[2]):
                    row[at] = fill
                else:
                    row[at] = _winner(source, start, steps, shape, x, y, z, fill, labels, weights)


@kernel(_nrt=False, inline="always")
def _winner(
    source: Any, start: int, steps: Any, shape: Any, x: float, y: float, z: float, fill: int, labels: Any, weights: Any
) -> int:
    i, j, k = np.floor(x), np.floor(y), np.floor(z)
    for corner in range(8):
        up_x, up_y, up_z = corner >> 2, corner >> 1 & 1, corner & 1
        a, b, c = int(i) + up_x, int(j) + up_y, int(k) + up_z
        inside = 0 <= a < shape[0] and 0 <= b < shape[1] and 0 <= c < shape[2]
        labels[corner] = int(source[np.uint64(start + a * steps[0] + b * steps[1] + c * steps[2])]) if inside else fill
        weights[corner] = abs(1 - up_x - (x - i)) * abs(1 - up_y - (y - j)) * abs(1 - up_z - (z - k))
    nearest = labels[int(4 * (np.rint(x) - i) + 2 * (np.rint(y) - j) + (np.rint(z) - k))]
    best, winner = -1.0, nearest
    for turn in range(9):
        label, total = labels[turn - 1] if turn else nearest, 0.0
        for corner in range(8):
            total += weights[corner] if labels[corner] == label else 0.0
        if not turn and total > 0.5:
            break
        rank = (np.rint(total * VOTE_STEPS) * 2 + (label == nearest)) * 65536 + (32767 - label)
        best, winner = (rank, label) if rank > best else (best, winner)
    return int(winner)
