"""The loops of `kernels.zoom`. All volumes are contiguous float32, so that each kernel has one signature."""

from __future__ import annotations

from typing import Any

import numpy as np

from ...._core.compiled import kernel

_POLE = 3**0.5 - 2  # of the recursive filter that gives the coefficients of a cubic B-spline
_BLOCK = 128  # columns whose coefficients stay in the cache


@kernel()
def spline(source: Any, firsts: Any, weights: Any, start: int, stop: int, out: Any) -> None:
    """Resample the columns from `start` to `stop` of `source` along its first axis. The edge values go on for ever."""
    length = len(source)
    coefficients = np.empty((length + 4, _BLOCK))
    for left in range(start, stop, _BLOCK):
        width = min(_BLOCK, stop - left)
        first, last = source[0, left:], source[length - 1, left:]
        for at in range(width):
            coefficients[0, at] = first[at] / (1 - _POLE)
        for line in range(1, length + 4):
            row, here, before = (
                source[min(max(line - 2, 0), length - 1), left:],
                coefficients[line],
                coefficients[line - 1],
            )
            for at in range(width):
                here[at] = row[at] + _POLE * before[at]
        end = coefficients[length + 3]
        for at in range(width):  # the backward pass over all that lies beyond the end, in closed form
            steady = last[at] / (1 - _POLE)
            end[at] = steady / (1 - _POLE) + (end[at] - steady) / (1 - _POLE**2)
        for line in range(length + 2, -1, -1):
            here, after = coefficients[line], coefficients[line + 1]
            for at in range(width):
                here[at] += _POLE * after[at]
        for line in range(len(firsts)):
            top, row, weight = firsts[line], out[line, left:], weights[line]
            a, b, c, d = coefficients[top], coefficients[top + 1], coefficients[top + 2], coefficients[top + 3]
            wa, wb, wc, wd = weight[0], weight[1], weight[2], weight[3]
            for at in range(width):
                row[at] = (wa * a[at] + wb * b[at] + wc * c[at] + wd * d[at]) * (1 - _POLE) ** 2


@kernel()
def transposed(plane: Any) -> Any:
    """A contiguous copy of ``plane.T``, in strips that stay in the cache."""
    out = np.empty((plane.shape[1], plane.shape[0]), np.float32)
    for top in range(0, plane.shape[0], 8):
        for column in range(plane.shape[1]):
            for line in range(top, min(top + 8, plane.shape[0])):
                out[column, np.uint64(line)] = plane[np.uint64(line), column]
    return out


@kernel(inline="always")
def _as_half(value: Any) -> Any:
    """The nearest float16 to a float64. Adding a number whose last bit is that of the float16 does the rounding."""
    power = np.int64(np.float64(value).view(np.int64) & 0x7FF0000000000000).view(np.float64)
    large = max(power, 2.0**-14) * (1.5 * 2.0**42)
    return (value + large) - large


@kernel()
def blend(source: Any, across: Any, down: Any, along: Any, to_half: bool, out: Any) -> None:
    """Trilinear interpolation by the taps of each axis. The products and the sums are in SciPy's order."""
    (zs, z_weights), (ys, y_weights), (xs, x_weights) = across, down, along
    rows, sums = np.empty((4, source.shape[2])), np.empty(len(xs))
    a, b, c, d = rows[0], rows[1], rows[2], rows[3]
    for plane in range(len(zs)):
        for line in range(len(ys)):
            for corner in range(4):
                row, weighted = source[zs[plane, corner >> 1], ys[line, corner & 1]], rows[corner]
                z_weight, y_weight = z_weights[plane, corner >> 1], y_weights[line, corner & 1]
                for at in range(len(row)):
                    weighted[at] = row[at] * z_weight * y_weight
            for at in range(len(xs)):
                low, high, u, v = xs[at, 0], xs[at, 1], x_weights[at, 0], x_weights[at, 1]
                front = a[low] * u + a[high] * v + b[low] * u + b[high] * v
                sums[at] = front + c[low] * u + c[high] * v + d[low] * u + d[high] * v
            row = out[plane, line]
            for at in range(len(xs)):
                row[at] = _as_half(sums[at]) if to_half else sums[at]


@kernel()
def vote(source: Any, across: Any, down: Any, along: Any, needs_half: bool, out: Any) -> None:
    """Only the labels of its eight neighbors can win a voxel, so the cost does not grow with the number of classes."""
    (zs, z_weights), (ys, y_weights), (xs, x_weights) = across, down, along
    labels, weights, agreed = np.empty(8, np.float32), np.empty(8), np.empty(source.shape[2], np.float32)
    for plane in range(len(zs)):
        for line in range(len(ys)):
            a, b = source[zs[plane, 0], ys[line, 0]], source[zs[plane, 0], ys[line, 1]]
            c, d = source[zs[plane, 1], ys[line, 0]], source[zs[plane, 1], ys[line, 1]]
            for at in range(len(agreed)):
                agreed[at] = a[at] if (a[at] == b[at]) & (a[at] == c[at]) & (a[at] == d[at]) else np.float32(np.nan)
            for at in range(len(xs)):
                winner = agreed[xs[at, 0]]
                if winner != agreed[xs[at, 1]]:
                    for corner in range(8):
                        z, y, x = corner >> 2, corner >> 1 & 1, corner & 1
                        labels[corner] = source[zs[plane, z], ys[line, y], xs[at, x]]
                        weights[corner] = z_weights[plane, z] * y_weights[line, y] * x_weights[at, x]
                    winner = _winner(labels, weights, source[zs[plane, 2], ys[line, 2], xs[at, 2]], needs_half)
                out[plane, line, at] = winner


@kernel(inline="always")
def _winner(labels: Any, weights: Any, nearest: Any, needs_half: bool) -> Any:
    winner, best = np.float32(0), 0.0
    for label in labels:
        share = 0.0
        for corner in range(8):  # the order of this sum decides the ties
            share += weights[corner] if labels[corner] == label else 0.0
        if needs_half:
            wins = share >= 0.5 and (best == 0 or label > winner)
        else:
            wins = share > best or (share == best and winner != nearest and (label == nearest or label < winner))
        if wins:
            winner, best = label, share
    return winner
