"""The Triton kernels of `AxisFilter`, `Combine` and `Reduction`."""

from __future__ import annotations

import math
from typing import Any

import triton
import triton.language as tl

from ... import tasks
from ...tasks import MIXERS
from .rows import number, own_row, pointers, voxel_count, voxels_at, whole

_PLUS, _SHARPEN, _SPREAD, _FILL = map(tl.constexpr, (tasks.PLUS, tasks.SHARPEN, tasks.SPREAD, tasks.FILL))
_POWER, _PIECEWISE, _BIAS = map(tl.constexpr, (tasks.POWER, tasks.PIECEWISE, tasks.BIAS))
_FIRST_MIXER, _SECOND_MIXER = map(tl.constexpr, MIXERS)
_NUMBERS, _ANGLE_STEP, _INFINITY = map(tl.constexpr, (16, math.pi * 2.0**-24, math.inf))


@triton.jit(do_not_specialize=["first"])
def mix_kernel(table: tl.tensor, first: tl.tensor, sources: tl.tensor, floats: tl.tensor, BLOCK: tl.constexpr) -> None:
    """Run an `AxisFilter`.

    Its row holds, from word 11: the axis, its length in the source, the count of weights, their address, and that of
    the starts.
    """
    row = own_row(table, first)
    if tl.program_id(0) * BLOCK < voxel_count(row):
        positions = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        valid = positions < voxel_count(row)
        i, j, k = voxels_at(row, positions)
        axis = whole(row + 11)
        taps = whole(row + 13)
        weights = tl.load(row + 14).to(floats.dtype)
        along = tl.where(axis == 0, i, tl.where(axis == 1, j, k))
        step = tl.load(row + 8 + axis)
        line = pointers(row + 7, sources, i, j, k) - along.to(tl.int64) * step
        total = tl.zeros((BLOCK,), tl.float32)
        tap = 0
        if tl.load(row + 15) == 0:
            while tap < taps:
                at = along + tap - taps // 2
                inside = valid & (at >= 0) & (at < whole(row + 12))
                values = tl.load(line + at.to(tl.int64) * step, mask=inside).to(tl.float32)
                total += tl.where(inside, values, 0.0) * tl.load(weights + tap)
                tap += 1
        else:
            run = line + tl.load(tl.load(row + 15).to(table.dtype) + along, mask=valid, other=0) * step
            anchor = tl.load(run, mask=valid).to(tl.float32)
            while tap < taps:
                weight = tl.load(weights + along * taps + tap, mask=valid, other=0.0)
                later = tl.load(run + (tap + 1) * step, mask=weight != 0).to(tl.float32)
                total += tl.where(weight != 0, (later - anchor) * weight, 0.0)
                tap += 1
            total += anchor
        tl.store(pointers(row + 3, floats, i, j, k), total, mask=valid)


@triton.jit
def _single(row: tl.tensor, at: tl.constexpr) -> Any:
    return number(row + _NUMBERS + 2 * at).to(tl.float32)


@triton.jit
def _word(row: tl.tensor, at: tl.constexpr) -> Any:
    return number(row + _NUMBERS + 2 * at).to(tl.int64).to(tl.uint32)


@triton.jit
def _mixed(words: tl.tensor) -> Any:
    words = (words ^ (words >> 16)) * _FIRST_MIXER
    words = (words ^ (words >> 16)) * _SECOND_MIXER
    return words ^ (words >> 16)


@triton.jit
def _noise(row: tl.tensor, i: tl.tensor, j: tl.tensor, k: tl.tensor) -> Any:
    channel = tl.load(row + 15).to(tl.uint32)
    lines = _word(row, 4) + channel * _word(row, 5) + i.to(tl.uint32) * _word(row, 6) + j.to(tl.uint32)
    words = _mixed(_word(row, 7) + k.to(tl.uint32) + _mixed(lines ^ _word(row, 2)))
    radii = tl.sqrt(tl.maximum(-2 * tl.log(((words >> 8) + 1).to(tl.float32) * (2.0**-24)), 0.0))
    angles = ((_mixed(words ^ _mixed(lines ^ _word(row, 3))) >> 8).to(tl.float32) - (2**23 - 0.5)) * _ANGLE_STEP
    return _single(row, 0) + _single(row, 1) * radii * tl.sin(angles)


@triton.jit(do_not_specialize=["first"])
def combine_kernel(
    table: tl.tensor, first: tl.tensor, sources: tl.tensor, floats: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """Run a `Combine`.

    Its row holds, from word 11: the kind, the addresses of two tables, the length of a row of the first, and the
    channel.
    """
    row = own_row(table, first)
    if tl.program_id(0) * BLOCK < voxel_count(row):
        positions = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        valid = positions < voxel_count(row)
        i, j, k = voxels_at(row, positions)
        kind = whole(row + 11)
        entries = tl.load(row + 12).to(floats.dtype)
        length = whole(row + 14)
        out = pointers(row + 3, floats, i, j, k)
        values = tl.load(out, mask=valid & (kind != _SPREAD) & (kind != _FILL), other=0.0)
        other = tl.load(pointers(row + 7, sources, i, j, k), mask=valid & (kind <= _SPREAD)).to(tl.float32)
        if kind == _PLUS:
            values += other
        elif kind == _SHARPEN:
            values = (other - values) * _single(row, 0) + other
        elif kind == _SPREAD:
            values = other * (_single(row, 1) - _single(row, 0)) + _single(row, 0)
        elif kind == _FILL:
            values += _single(row, 0)
        elif kind == _POWER:
            values = tl.where(values > 0, tl.exp(_single(row, 0) * tl.log(tl.where(values > 0, values, 1.0))), values)
        elif kind == _PIECEWISE:
            span = _single(row, 1) - _single(row, 0)
            place = (values - _single(row, 0)) * ((length - 1).to(tl.float32) / tl.where(span == 0, 1.0, span))
            piece = tl.minimum(tl.where(place > 0, place, 0.0), (length - 2).to(tl.float32)).to(tl.int32)
            low = tl.load(entries + piece)
            values = (low + (tl.load(entries + piece + 1) - low) * (place - piece.to(tl.float32))) * span
            values += _single(row, 0)
        elif kind == _BIAS:
            exponent = tl.zeros((BLOCK,), tl.float32)
            term = 0
            while term < length:
                inner = tl.load(tl.load(row + 13).to(floats.dtype) + term * whole(row + 2) + k, mask=valid, other=0.0)
                exponent += inner * tl.load(entries + (i * whole(row + 1) + j) * length + term, mask=valid, other=0.0)
                term += 1
            values *= tl.exp(exponent)
        else:
            values += _noise(row, i, j, k)
        tl.store(out, values, mask=valid)


@triton.jit
def _pivot(row: tl.tensor, sources: tl.tensor) -> Any:
    middle = pointers(row + 7, sources, whole(row) // 2, whole(row + 1) // 2, whole(row + 2) // 2)
    return tl.load(middle).to(tl.float32).to(tl.float64)


@triton.jit(do_not_specialize=["first"])
def sum_kernel(
    table: tl.tensor, first: tl.tensor, sources: tl.tensor, sums: tl.tensor, PARTS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """Sum one of so many `PARTS` of a `Reduction`.

    Its row holds, from word 11: the channels, their stride, and whether zeros are left out.
    """
    row = own_row(table, first)
    pivot = _pivot(row, sources)
    count = tl.zeros((BLOCK,), tl.int32)
    total = tl.zeros((BLOCK,), tl.float64)
    squares = tl.zeros((BLOCK,), tl.float64)
    low = tl.full((BLOCK,), _INFINITY, tl.float32)
    high = -low
    flaws = tl.zeros((BLOCK,), tl.int32)
    channel = 0
    while channel < whole(row + 11):
        start = tl.program_id(0) * BLOCK
        while start < voxel_count(row):
            positions = start + tl.arange(0, BLOCK)
            valid = positions < voxel_count(row)
            i, j, k = voxels_at(row, positions)
            voxels = pointers(row + 7, sources, i, j, k) + channel * tl.load(row + 12)
            values = tl.load(voxels, mask=valid).to(tl.float32)
            counts = valid & ((values != 0) | (tl.load(row + 13) == 0))
            deviations = tl.where(counts, values.to(tl.float64) - pivot, 0.0)
            count += counts.to(tl.int32)
            total += deviations
            squares += deviations * deviations
            low = tl.where(valid & (values < low), values, low)
            high = tl.where(valid & (values > high), values, high)
            flaws |= (valid & ~(values == values)).to(tl.int32)
            start += PARTS * BLOCK
        channel += 1
    own = sums + tl.program_id(1) * (6 * PARTS) + tl.program_id(0)
    tl.store(own, tl.sum(count, 0).to(tl.float64))
    tl.store(own + PARTS, tl.sum(total, 0))
    tl.store(own + 2 * PARTS, tl.sum(squares, 0))
    tl.store(own + 3 * PARTS, tl.min(low, 0).to(tl.float64))
    tl.store(own + 4 * PARTS, tl.max(high, 0).to(tl.float64))
    tl.store(own + 5 * PARTS, tl.max(flaws, 0).to(tl.float64))


@triton.jit(do_not_specialize=["first"])
def summary_kernel(
    table: tl.tensor, first: tl.tensor, sources: tl.tensor, sums: tl.tensor, PARTS: tl.constexpr
) -> None:
    """Join the `PARTS` partial sums of `sum_kernel` into the numbers of a `Reduction`."""
    row = own_row(table, first)
    parts = sums + tl.program_id(1) * (6 * PARTS) + tl.arange(0, PARTS)
    count = tl.sum(tl.load(parts), 0)
    mean = tl.sum(tl.load(parts + PARTS), 0) / tl.maximum(count, 1)
    square = tl.sum(tl.load(parts + 2 * PARTS), 0) / tl.maximum(count, 1)
    variance = square - mean * mean
    has_nan = tl.max(tl.load(parts + 5 * PARTS), 0) > 0  # then the mean is one
    out = tl.load(row + 3).to(sums.dtype)
    tl.store(out, count)
    tl.store(out + 1, tl.where(count > 0, _pivot(row, sources) + mean, 0.0))
    tl.store(out + 2, tl.where(variance < 1e-14 * square, 0.0, variance))
    tl.store(out + 3, tl.where(has_nan, mean, tl.min(tl.load(parts + 3 * PARTS), 0)))
    tl.store(out + 4, tl.where(has_nan, mean, tl.max(tl.load(parts + 4 * PARTS), 0)))
