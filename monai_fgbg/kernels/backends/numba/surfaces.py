"""Surface voxels from runs, and a search for the nearest one. `kernels.surfaces` says what they do."""

from __future__ import annotations

from typing import Any

import numpy as np

from ...._core.compiled import kernel

_EUCLIDEAN, _CHESSBOARD = 0, 2
_index = np.uint64  # Numba tests each signed index for being negative


def surface(
    shape: tuple[int, ...], is_volume: bool, firsts: np.ndarray, lengths: np.ndarray, inside: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The fields of a `Surface`."""
    runs = np.flatnonzero(inside)
    most_rows = min(len(runs), len(firsts))
    rows, starts = np.empty((most_rows, 2), np.int32), np.zeros(most_rows + 1, np.int64)
    columns = np.empty(lengths[runs].sum(dtype=np.int64) + 1, np.int32)  # only the pages that are written take memory
    count = _list_surface(
        shape, is_volume, firsts, lengths, inside, runs, np.empty(shape[2], bool), rows, starts, columns
    )
    return rows[:count], starts[: count + 1], columns[: starts[count]]


@kernel()
def _list_surface(
    shape: Any,
    is_volume: bool,
    firsts: Any,
    lengths: Any,
    inside: Any,
    runs: Any,
    exposed: Any,
    rows: Any,
    starts: Any,
    columns: Any,
) -> int:
    (planes, lines, width), row, count, found = shape, -1, 0, 0
    for filled in runs:
        if filled < firsts[row + 1]:  # its row is done
            continue
        while filled >= firsts[row + 1]:
            row += 1
        x, y = row // lines, row % lines
        on_border = x == 0 or x == planes - 1 or (is_volume and (y == 0 or y == lines - 1))
        for at in range(width):
            exposed[at] = on_border
        for neighbor in (row - lines, row + lines, row - 1, row + 1):
            start = 0
            for run in range(0, 0) if on_border else range(firsts[neighbor], firsts[neighbor + 1]):
                if not inside[run]:
                    for at in range(start, start + lengths[run]):
                        exposed[_index(at)] = True
                start += lengths[run]
        start = 0
        for run in range(firsts[row], firsts[row + 1]):
            stop = start + lengths[run]
            if inside[run]:
                exposed[start] |= start == 0 or not inside[run - 1]
                exposed[stop - 1] |= stop == width or not inside[run + 1]
                for at in range(start, stop):
                    columns[_index(found)] = at
                    found += exposed[_index(at)]
            start = stop
        rows[count, 0], rows[count, 1], starts[count + 1] = x, y, found
        count += 1
    return count


def distances(points: Any, targets: Any, spacing: tuple[float, float, float], norm: int) -> np.ndarray:
    """The distance from each of `points` to the nearest of `targets`."""
    rows, firsts, columns = targets
    planes = np.flatnonzero(np.diff(rows[:, 0], prepend=-1, append=-1))  # the first row of each, and the end
    lows, highs = np.minimum.reduceat(columns, firsts[planes[:-1]]), np.maximum.reduceat(columns, firsts[planes[:-1]])
    out = np.empty(len(points.columns), np.float32)
    _search(*points, *targets, planes, rows[planes[:-1], 0], lows, highs, spacing, norm, out)
    return out


@kernel()
def _cost(steps: int, size: float, norm: int) -> float:
    length = abs(steps * size)
    return length * length if norm == _EUCLIDEAN else length


@kernel()
def _total(first: float, second: float, norm: int) -> float:
    return max(first, second) if norm == _CHESSBOARD else first + second


@kernel()
def _search(
    point_rows: Any,
    point_firsts: Any,
    point_columns: Any,
    rows: Any,
    firsts: Any,
    columns: Any,
    planes: Any,
    xs: Any,
    lows: Any,
    highs: Any,
    spacing: Any,
    norm: int,
    out: Any,
) -> None:
    """Search outward by plane and by row, as long as they are nearer than the best target so far.

    That is at first the nearest target of the previous point, so few rows are left to look at.
    """
    sx, sy, sz = spacing
    middle = best_row = best_target = 0
    for point_row in range(len(point_rows)):
        x, y = np.int64(point_rows[point_row, 0]), np.int64(point_rows[point_row, 1])
        while middle < len(xs) and xs[middle] < x:
            middle += 1
        for point in range(point_firsts[point_row], point_firsts[point_row + 1]):
            z = np.int64(point_columns[point])
            best = _total(_cost(x - rows[best_row, 0], sx, norm), _cost(y - rows[best_row, 1], sy, norm), norm)
            best = _total(best, _cost(z - columns[best_target], sz, norm), norm)
            for way in (1, -1):
                plane = middle - (way < 0)
                while 0 <= plane < len(xs):
                    dx = _cost(x - xs[_index(plane)], sx, norm)
                    if dx >= best:
                        break
                    first, end = planes[_index(plane)], planes[_index(plane + 1)]
                    floor = _total(dx, _cost(max(lows[_index(plane)] - z, z - highs[_index(plane)], 0), sz, norm), norm)
                    plane += way
                    if floor >= best:
                        continue
                    center = min(max(first + y - rows[_index(first), 1], first), end)  # right unless rows are missing
                    low = center if center == first or rows[_index(center - 1), 1] < y else first
                    while low < center:
                        half = (low + center) >> 1
                        low, center = (half + 1, center) if rows[_index(half), 1] < y else (low, half)
                    for turn in (1, -1):
                        row = center - (turn < 0)
                        while first <= row < end:
                            dy = _cost(y - rows[_index(row), 1], sy, norm)
                            if _total(floor, dy, norm) >= best:
                                break
                            target, count = firsts[_index(row)], firsts[_index(row + 1)] - firsts[_index(row)]
                            while count > 2:  # down to the targets on either side of z
                                half = (count - 1) >> 1
                                is_before = columns[_index(target + half)] <= z
                                target, count = (target + half, count - half) if is_before else (target, half + 1)
                            last = target + count - 1
                            target = last if columns[_index(last)] - z < z - columns[_index(target)] else target
                            cost = _total(_total(dx, dy, norm), _cost(z - columns[_index(target)], sz, norm), norm)
                            if cost < best:
                                best, best_row, best_target = cost, row, target
                            row += turn
            out[point] = np.sqrt(best) if norm == _EUCLIDEAN else best
