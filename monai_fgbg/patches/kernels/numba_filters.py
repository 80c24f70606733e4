"""Smoothing, noise and normalization of float32 patches on the CPU, with the results of MONAI's steps."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..._core.compiled import kernel

_STATE_WORDS, _SHIFT = 624, 397  # of the Mersenne Twister


@kernel(fastmath={"contract"})
def smooth(volume: Any, across_planes: Any, across_lines: Any, along_lines: Any, out: Any) -> None:
    """A separable filter with zeros outside, one plane at a time so that the scratch stays in the cache."""
    planes, lines, length = volume.shape
    reach = len(along_lines) // 2
    plane, line = np.empty((lines, length), np.float32), np.zeros(length + 2 * reach, np.float32)
    for number in range(planes):
        _weighted_sum(volume.reshape(planes, -1), number, across_planes, plane.reshape(-1))
        for at in range(lines):
            _weighted_sum(plane, at, across_lines, line[reach : reach + length])
            row = out[number, at]
            row[:] = 0
            for tap in range(len(along_lines)):
                _add_scaled(line[tap:], along_lines[tap], row)


@kernel(fastmath={"contract"}, _nrt=False)
def _weighted_sum(rows: Any, middle: int, weights: Any, out: Any) -> None:
    for at in range(len(out)):
        out[at] = 0
    first = middle - len(weights) // 2
    for number in range(max(first, 0), min(first + len(weights), len(rows))):
        _add_scaled(rows[number], weights[number - first], out)


@kernel(fastmath={"contract"}, _nrt=False, inline="always")
def _add_scaled(values: Any, weight: Any, out: Any) -> None:
    for at in range(len(out)):
        out[at] += weight * values[at]


@kernel(fastmath={"reassoc", "contract"})
def moments(values: Any, nonzero: bool) -> tuple[float, float]:
    """The mean and the standard deviation of `values`, or of those that are not zero; NaN if there are none."""
    count, total, squares = 0, 0.0, 0.0
    for at in range(len(values)):
        total += np.float64(values[at])
        count += (values[at] != 0) | (not nonzero)
    mean = total / count
    for at in range(len(values)):
        deviation = np.float64(values[at]) - mean if (values[at] != 0) | (not nonzero) else 0.0
        squares += deviation * deviation
    return mean, np.sqrt(squares / count)


@kernel()
def standardize(values: Any, mean: Any, deviation: Any, nonzero: bool, out: Any) -> int:
    """Return how many values became zero."""
    vanished = 0
    for at in range(len(values)):
        value = values[at]
        result = (value - mean) / deviation if (value != 0) | (not nonzero) else value
        out[at] = result
        vanished += (result == 0) & (value != 0)
    return vanished


@kernel()
def normal_pairs(state: Any, position: int, mean: float, deviation: float, out: Any) -> int:
    """Fill `out`, of even length, as ``RandomState.normal`` does from `state`, and return the new position in it.

    NumPy keeps that stream frozen: it is the polar method, on fractions of 53 bits from two words each.
    """
    words = np.empty(_STATE_WORDS + 3, np.uint32)
    xs, ys, radii = np.empty((3, _STATE_WORDS // 4 + 1))
    done = left_over = 0
    while done < len(out):
        if position == _STATE_WORDS:
            _twist(state)
            position = 0
        available = left_over + _STATE_WORDS - position
        _temper(state[position:], words[left_over:])
        # An attempt that is accepted gives two values, so this many can never be too many.
        attempts = min(available // 4, (len(out) - done) // 2)
        accepted = 0
        for at in range(attempts):
            x, y = (
                _signed_fraction(words[4 * at], words[4 * at + 1]),
                _signed_fraction(words[4 * at + 2], words[4 * at + 3]),
            )
            radius = x * x + y * y
            xs[accepted], ys[accepted], radii[accepted] = x, y, radius
            accepted += (radius < 1) & (radius != 0)
        for at in range(accepted):
            radii[at] = np.log(radii[at]) / radii[at]
        pairs = out[done:]
        for at in range(accepted):
            factor = np.sqrt(-2 * radii[at])
            pairs[2 * at], pairs[2 * at + 1] = (
                mean + deviation * (factor * ys[at]),
                mean + deviation * (factor * xs[at]),
            )
        done += 2 * accepted
        if attempts == available // 4 and done < len(out):
            left_over, position = available % 4, _STATE_WORDS
            for at in range(left_over):
                words[at] = words[4 * attempts + at]
        else:
            left_over, position = 0, position + 4 * attempts - left_over
    return position


@kernel(inline="always")
def _signed_fraction(first: Any, second: Any) -> float:
    return 2 * ((np.int32(first >> 5) * 2.0**26 + np.int32(second >> 6)) * 2.0**-53) - 1


@kernel(_nrt=False)
def _twist(state: Any) -> None:
    for at in range(_STATE_WORDS - _SHIFT):
        state[at] = _twisted(state[at], state[at + 1], state[at + _SHIFT])
    for at in range(_SHIFT - 1):
        own = at + _STATE_WORDS - _SHIFT
        state[own] = _twisted(state[own], state[own + 1], state[at])
    state[-1] = _twisted(state[-1], state[0], state[_SHIFT - 1])


@kernel(inline="always")
def _twisted(own: Any, following: Any, far: Any) -> Any:
    joined = (own & np.uint32(0x80000000)) | (following & np.uint32(0x7FFFFFFF))
    return far ^ (joined >> np.uint32(1)) ^ ((joined & np.uint32(1)) * np.uint32(0x9908B0DF))


@kernel(_nrt=False)
def _temper(state: Any, out: Any) -> None:
    for at in range(len(state)):
        word = state[at] ^ (state[at] >> np.uint32(11))
        word ^= (word << np.uint32(7)) & np.uint32(0x9D2C5680)
        word ^= (word << np.uint32(15)) & np.uint32(0xEFC60000)
        out[at] = word ^ (word >> np.uint32(18))
