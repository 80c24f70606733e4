"""The loops of an argmax. `scores` is the `flat_view` of a block whose channels are contiguous and `step` apart."""

from __future__ import annotations

from typing import Any

import numpy as np

from ...._core.compiled import kernel

_at = np.uint64  # an unsigned index needs no test for a negative one
_RUN = 2048


@kernel(inline="always")
def _wins(value: Any, best: Any) -> Any:
    """As in torch, the first NaN wins over all else."""
    return value > best or (value != value and best == best)


@kernel(inline="always")
def _rounded(value: Any, digits: int) -> Any:
    """The float64 `value` with so many binary `digits`, and halves to even."""
    bits, dropped = np.float64(value).view(np.int64), 53 - digits
    bits += (1 << dropped - 1) - 1 + (bits >> dropped & 1)
    return np.int64(bits >> dropped << dropped).view(np.float64) if value == value else value


@kernel()
def find_winners(scores: Any, step: int, classes: int, after_softmax: bool, marks: bool, winners: Any) -> None:
    """The class with the highest score at each voxel. If it `marks`, that is `classes` where a score is not finite.

    `after_softmax`, such a voxel is NaN in all classes unless its highest score is finite, and so the first wins.
    """
    best, poison = np.empty((2, _RUN), scores.dtype)
    numbers = np.empty(_RUN, np.int32)
    for first in range(0, len(winners), _RUN):
        length = min(_RUN, len(winners) - first)
        best[:], poison[:], numbers[:] = -np.inf, 0, 0
        for number in range(classes):
            row = scores[number * step + first :]
            for at in range(length):
                numbers[at] = np.int32(number) if row[at] > best[at] else numbers[at]
                best[at] = row[at] if row[at] > best[at] else best[at]
                poison[at] += row[at] - row[at]
        own, poisoned = winners[first:], 0
        for at in range(length):
            own[at] = numbers[at]
            poisoned += poison[at] != 0
        for at in range(length if poisoned else 0):
            if poison[at] != 0:
                winner, highest = 0, scores[first + at]
                for number in range(1, classes):
                    value = scores[number * step + first + at]
                    if _wins(value, highest):
                        winner, highest = number, value
                own[at] = classes if marks else 0 if after_softmax and not np.isfinite(highest) else winner


@kernel()
def find_agreement(winners: Any, classes: int, agreed: Any) -> None:
    """For each cell of eight voxels, the class that wins at all of them, or else `classes`."""
    planes, lines, length = winners.shape
    edge, mixed = np.empty(length + 1, winners.dtype), winners.dtype.type(classes)
    for plane in range(planes):
        for line in range(lines):
            next_plane, next_line = min(plane + 1, planes - 1), min(line + 1, lines - 1)
            a, b = winners[plane, line], winners[plane, next_line]
            c, d = winners[next_plane, line], winners[next_plane, next_line]
            for at in range(length):
                edge[at] = a[at] if (a[at] == b[at]) & (a[at] == c[at]) & (a[at] == d[at]) else mixed
            edge[length], row, following = edge[length - 1], agreed[plane, line], edge[1:]
            for at in range(length):
                row[at] = edge[at] if edge[at] == following[at] else mixed


@kernel()
def warp_winners(
    scores: Any, step: int, classes: int, after_softmax: bool, digits: int, agreed: Any, matrix: Any, out: Any
) -> None:
    """The argmax of the scores after a linear warp by `matrix` that pads with the border.

    A class that wins at all eight neighbors of a point wins any weighted mean of them, so only the others are blended.
    """
    planes, lines, length = agreed.shape
    cells, places, offsets = agreed.reshape(-1), np.empty((3, out.shape[2])), np.empty(out.shape[2], np.int32)
    for plane in range(out.shape[0]):
        for line in range(out.shape[1]):
            for axis in range(3):
                start = matrix[axis, 0] * plane + matrix[axis, 1] * line + matrix[axis, 3]
                own, move, last = places[axis], matrix[axis, 2], agreed.shape[axis] - 1.0
                if line == 0 or matrix[axis, 1] != 0:
                    for at in range(len(own)):
                        own[at] = min(max(start + move * np.int32(at), 0.0), last)
            zs, ys, xs, row, mixed = places[0], places[1], places[2], out[plane, line], 0
            for at in range(len(row)):
                offsets[at] = np.int32((np.floor(zs[at]) * lines + np.floor(ys[at])) * length + np.floor(xs[at]))
            for at in range(len(row)):
                row[at] = cells[np.uint32(offsets[at])]
            for at in range(len(row)):
                mixed += row[at] == classes
            for at in range(len(row) if mixed else 0):
                if row[at] != classes:
                    continue
                w, v, u = zs[at] - np.floor(zs[at]), ys[at] - np.floor(ys[at]), xs[at] - np.floor(xs[at])
                dz, dy, dx = (
                    lines * length * (zs[at] < planes - 1),
                    length * (ys[at] < lines - 1),
                    int(xs[at] < length - 1),
                )
                a, b, c, d = (1 - v) * (1 - u), (1 - v) * u, v * (1 - u), v * u
                winner, highest = 0, -np.inf
                for number in range(classes):
                    near = number * step + offsets[at]
                    far = near + dz
                    front = a * scores[_at(near)] + b * scores[_at(near + dx)]
                    front += c * scores[_at(near + dy)] + d * scores[_at(near + dy + dx)]
                    back = a * scores[_at(far)] + b * scores[_at(far + dx)]
                    back += c * scores[_at(far + dy)] + d * scores[_at(far + dy + dx)]
                    value = (1 - w) * front + w * back
                    if _wins(value, highest) and _wins(_rounded(value, digits), highest):
                        winner, highest = number, _rounded(value, digits)
                row[at] = 0 if after_softmax and not np.isfinite(highest) else winner


@kernel(_nrt=False)
def mark_classes(labels: Any, first: int, stop: int, out: Any) -> None:
    """For a range of the flat `labels`, write a 1 into the row of `out` that each names."""
    for at in range(first, stop):
        out[np.int64(labels[at]), at] = 1
