"""Filters and resampling that work on one axis after the other, a plane at a time so that it stays in the cache."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...._core.compiled import flat_view, kernel
from ...job import AREA, NEAREST, PointOps, Taps, point_table
from .intrinsics import prefetch, weighted_block
from .point_ops import apply_point_ops

_f = np.float32
STRIP = 96
LONG_FILTER = 15  # so many planes still fit in the cache


@kernel(fastmath={"contract"})
def smooth(volume: Any, across_planes: Any, across_lines: Any, along_lines: Any, out: Any) -> None:
    """A separable filter with zeros outside."""
    planes, lines, length = volume.shape
    source, area = volume.reshape(-1), lines * length
    if len(across_planes) > LONG_FILTER:
        _across_planes(source, planes, area, across_planes, out.reshape(-1))
        source, across_planes = out.reshape(-1), np.ones(1, _f)
    above, beside = len(across_lines) // 2 * length, len(along_lines) // 2
    plane, line = np.zeros(area + 2 * above, _f), np.zeros(length + 2 * beside, _f)
    for number in range(planes):
        first = number - len(across_planes) // 2
        weights = across_planes[max(-first, 0) : planes - first]
        _weighted_sum(source[max(first, 0) * area :], area, weights, plane[above : above + area])
        for at in range(lines):
            _weighted_sum(plane[at * length :], length, across_lines, line[beside : beside + length])
            _weighted_sum(line, 1, along_lines, out[number, at])


@kernel()
def _across_planes(source: Any, planes: int, area: int, weights: Any, out: Any) -> None:
    """The same strip of each plane is copied side by side. Where they lie, they would evict each other from L1."""
    strips = np.empty(planes * STRIP, _f)
    for part in range(0, area, STRIP):
        width = min(STRIP, area - part)
        for number in range(planes):
            values, strip = source[number * area + part :], strips[number * STRIP :]
            for at in range(0, STRIP, 16):
                prefetch(values, STRIP + at)
                prefetch(out, number * area + part + at)
            for at in range(width):
                strip[at] = values[at]
        for number in range(planes):
            first = number - len(weights) // 2
            own = weights[max(-first, 0) : planes - first]
            _weighted_sum(strips[max(first, 0) * STRIP :], STRIP, own, out[number * area + part :][:width])


@kernel(fastmath={"contract"}, _nrt=False)
def _weighted_sum(values: Any, step: int, weights: Any, out: Any) -> None:
    """The last block may overlap the one before it."""
    length, done = len(out), 0
    while done + 96 <= length:
        weighted_block(values, step, weights, out, done, 96)
        done += 96
    if length >= 32:
        for at in range(done, length, 32):
            weighted_block(values, step, weights, out, min(at, length - 32), 32)
    elif length >= 8:
        for at in range(0, length, 8):
            weighted_block(values, step, weights, out, min(at, length - 8), 8)
    else:
        for at in range(length):
            weighted_block(values, step, weights, out, at, 1)


def resample(source: np.ndarray, taps: Sequence[Taps], mode: int, point_ops: PointOps, outs: np.ndarray) -> None:
    """Resample each channel of `source` into `outs` by the `taps` of each axis, and apply `point_ops`."""
    flat, origin, (channel_step, *steps) = flat_view(source)
    x, y, z = (tuple(map(np.ascontiguousarray, own)) for own in taps)
    for channel, (out, table) in enumerate(zip(outs, point_table(point_ops, len(outs)))):
        start = origin + channel * channel_step
        if mode == NEAREST:
            _pick(flat, x[0] * steps[0] + start, y[0] * steps[1], z[0] * steps[2], out)
        else:
            _mix(flat, start, tuple(steps), source.shape[2], x, y, z, mode == AREA, table, out)


@kernel(_nrt=False)
def _pick(source: Any, planes: Any, lines: Any, voxels: Any, out: Any) -> None:
    for plane in range(len(planes)):
        for line in range(len(lines)):
            row, first = out[plane, line], planes[plane] + lines[line]
            for at in range(len(voxels)):
                row[at] = source[np.uint64(first + voxels[at])]


@kernel(fastmath={"contract"})
def _mix(
    source: Any, start: int, steps: Any, lines: int, x: Any, y: Any, z: Any, area: bool, point_ops: Any, out: Any
) -> None:
    """Each plane of the source is resampled once. The last two are kept, as the next plane of `out` may need them."""
    rows, kept, numbers = np.empty((lines, out.shape[2]), _f), np.empty((2, *out.shape[1:]), _f), np.full(2, -1)
    for plane in range(len(out)):
        low, high = x[0][plane], x[1][plane]
        for number in range(low, high + 1):
            slot = number % 2
            if numbers[slot] != number:
                numbers[slot] = number
                _mix_plane(source, start + number * steps[0], steps, y, z, area, rows, kept[slot])
            for line in range(out.shape[1] if area else 0):
                _gather_mean(kept[slot, line], number - low, high - low + 1, out[plane, line])
        for line in range(out.shape[1]):
            if not area:
                _between(kept[low % 2, line], kept[high % 2, line], x[2][plane], out[plane, line])
            apply_point_ops(out[plane, line], point_ops)


@kernel(fastmath={"contract"}, _nrt=False)
def _mix_plane(source: Any, start: int, steps: Any, y: Any, z: Any, area: bool, rows: Any, out: Any) -> None:
    lows, highs, shares = z
    for line in range(len(rows)):
        row, first = rows[line], start + line * steps[1]
        if area:
            for at in range(len(row)):
                total = _f(0)
                for voxel in range(lows[at], highs[at] + 1):
                    total += _f(source[np.uint64(first + voxel * steps[2])])
                row[at] = total / _f(highs[at] - lows[at] + 1)
        else:
            for at in range(len(row)):
                low = _f(source[np.uint64(first + lows[at] * steps[2])])
                row[at] = low + (_f(source[np.uint64(first + highs[at] * steps[2])]) - low) * shares[at]
    for line in range(len(out)):
        low, high = y[0][line], y[1][line]
        for number in range(low, high + 1 if area else low):
            _gather_mean(rows[number], number - low, high - low + 1, out[line])
        if not area:
            _between(rows[low], rows[high], y[2][line], out[line])


@kernel(fastmath={"contract"}, _nrt=False)
def _between(first: Any, second: Any, share: Any, out: Any) -> None:
    for at in range(len(out)):
        out[at] = first[at] + (second[at] - first[at]) * share


@kernel(_nrt=False)
def _gather_mean(term: Any, number: int, count: int, out: Any) -> None:
    """Add the term `number` of `count`. Dividing only at the end keeps a mean of equal values exact."""
    divisor = _f(count if number == count - 1 else 1)
    for at in range(len(out)):
        out[at] = ((out[at] if number else _f(0)) + term[at]) / divisor
