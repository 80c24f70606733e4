"""Functions of single float32 values, in forms that the compiler can vectorize."""

from __future__ import annotations

from typing import Any

import numpy as np

from ...._core.compiled import kernel
from ...job import ADD, CLIP, DIVIDE, IS_CLASS, MULTIPLY, STANDARDIZE_NONZERO

_f = np.float32
_fused = kernel(_nrt=False, fastmath={"contract"}, inline="always")


@kernel(_nrt=False)
def apply_point_ops(row: Any, point_ops: Any) -> None:
    """Apply the rows of a `point_table` to a `row` of float32 voxels, in place."""
    for number in range(len(point_ops)):
        code, first, second = point_ops[number, 0], point_ops[number, 1], point_ops[number, 2]
        if code == ADD:
            for at in range(len(row)):
                row[at] += first
        elif code == MULTIPLY:
            for at in range(len(row)):
                row[at] *= first
        elif code == DIVIDE:
            for at in range(len(row)):
                row[at] /= first
        elif code == CLIP:
            for at in range(len(row)):
                value = first if row[at] < first else row[at]  # NaN stays NaN
                row[at] = second if value > second else value
        elif code == STANDARDIZE_NONZERO:
            for at in range(len(row)):
                row[at] = (row[at] - first) / second if row[at] != 0 else row[at]
        elif code == IS_CLASS:
            for at in range(len(row)):
                row[at] = _f(np.trunc(row[at]) == first)
        else:
            for at in range(len(row)):
                row[at] = _f(row[at] >= first)


@kernel(_nrt=False)
def copy_with_point_ops(channels: Any, tables: Any, out: Any) -> None:
    """Copy flat channels and apply point operations, a run at a time so that it stays in the cache."""
    for channel in range(len(out)):
        for first in range(0, out.shape[1], 2048):
            values, run = channels[channel][first:], out[channel][first : first + 2048]
            for at in range(len(run)):
                run[at] = values[at]
            apply_point_ops(run, tables[channel])


@_fused
def log_near_one(excess: Any) -> Any:
    """The logarithm of 1 + `excess`, for sums within a factor of 1.42 of one, from the series of artanh."""
    ratio = excess / (excess + _f(2))
    square = ratio * ratio
    return ratio * (_f(2) + square * (_f(2 / 3) + square * (_f(2 / 5) + square * (_f(2 / 7) + square * _f(2 / 9)))))


@_fused
def log(value: Any) -> Any:
    """The natural logarithm of a positive float32, in a form that the compiler can vectorize."""
    bits = np.int32(_f(value).view(np.int32))
    exponent = np.int32(np.int32(bits - np.int32(0x3F3504F3)) >> np.int32(23))  # these are the bits of the root of 0.5
    mantissa = np.int32(bits - np.int32(exponent << np.int32(23))).view(np.float32)
    return _f(exponent) * _f(0.6931471805599453) + log_near_one(mantissa - _f(1))


@_fused
def _exp_of_negative(value: Any) -> Any:
    value = max(value, _f(-87))
    doublings = np.rint(value * _f(1.4426950408889634))
    rest = value - doublings * _f(0.6931471805599453)
    series = _f(1 / 24) + rest * (_f(1 / 120) + rest * (_f(1 / 720) + rest * _f(1 / 5040)))
    series = _f(1) + rest * (_f(1) + rest * (_f(1 / 2) + rest * (_f(1 / 6) + rest * series)))
    return series * np.int32(np.int32(np.int32(doublings) + np.int32(127)) << np.int32(23)).view(np.float32)


@kernel(_nrt=False, fastmath={"contract"})
def power(values: Any, exponent: Any) -> None:
    """Raise `values`, which lie from 0 to 1, to a power in place."""
    for at in range(len(values)):
        value = values[at]
        result = _exp_of_negative(exponent * log(value))
        values[at] = result if value > 0 else value


@kernel(_nrt=False, fastmath={"contract"})
def piecewise(values: Any, low: Any, pieces_per_unit: Any, slopes: Any, offsets: Any) -> None:
    """Map values through a piecewise linear curve in place. Its pieces have equal widths from `low` on."""
    last = _f(len(slopes) - 1)
    for at in range(len(values)):
        place = (values[at] - low) * pieces_per_unit
        piece = np.uint32(np.int32(min(place, last) if place > 0 else _f(0)))
        values[at] = slopes[piece] * values[at] + offsets[piece]


@kernel(_nrt=False, fastmath={"reassoc", "contract"})
def moments(source: Any, start: int, shape: Any, steps: Any, nonzero: bool, pivot: float) -> tuple[float, float, float]:
    """The count of a block's values, or of those that are not zero, and two sums of powers about `pivot`."""
    count = total = squares = 0.0
    for plane in range(shape[0]):
        for line in range(shape[1]):
            row = source[start + plane * steps[0] + line * steps[1] :]
            for at in range(shape[2]):
                counts = 1.0 if (row[at] != 0) | (not nonzero) else 0.0
                deviation = (np.float64(row[at]) - pivot) * counts
                count += counts
                total += deviation
                squares += deviation * deviation
    return count, total, squares


@kernel(_nrt=False)
def extreme_bits(bits: Any, start: int, shape: Any, steps: Any) -> tuple[int, int]:
    """The bits of the lowest and the highest float32, with NaN beyond all others.

    Only a loop over integers is vectorized.
    """
    low, high = np.int32(2**31 - 1), np.int32(-(2**31))
    for plane in range(shape[0]):
        for line in range(shape[1]):
            row = bits[start + plane * steps[0] + line * steps[1] :]
            for at in range(shape[2]):
                rank = _ordered(row[at])
                low, high = min(low, rank), max(high, rank)
    return _ordered(low), _ordered(high)


@kernel(_nrt=False, inline="always")
def _ordered(bits: Any) -> Any:
    """An integer that sorts as the float with these `bits` does. It is its own inverse."""
    return np.int32(bits ^ np.int32((bits >> 31) & 0x7FFFFFFF))
