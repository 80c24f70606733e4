"""Random fields on the CPU: NumPy's own streams, several times faster, and one that is a function of the voxel."""

from __future__ import annotations

from typing import Any

import numpy as np

from ...._core.compiled import kernel
from ...tasks import MIXERS
from .point_ops import log, log_near_one

_STATE_WORDS, _SHIFT = 624, 397  # of the Mersenne Twister
_f, _u = np.float32, np.uint32


@kernel()
def normal_pairs(state: Any, position: int, mean: float, deviation: float, out: Any) -> int:
    """Fill `out`, of even length, as ``RandomState.normal`` does from `state`, and return the new position in it.

    NumPy keeps that stream frozen: it is the polar method, on fractions of 53 bits from two words each.
    """
    words = np.empty(_STATE_WORDS + 3, np.uint32)
    xs, ys, radii = np.empty(_STATE_WORDS // 4 + 1), np.empty(_STATE_WORDS // 4 + 1), np.empty(_STATE_WORDS // 4 + 1)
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
            xs[at] = 2 * _fraction(words[4 * at], words[4 * at + 1]) - 1
            ys[at] = 2 * _fraction(words[4 * at + 2], words[4 * at + 3]) - 1
        for at in range(attempts):
            x, y = xs[at], ys[at]
            radius = x * x + y * y
            xs[accepted], ys[accepted], radii[accepted] = x, y, radius
            accepted += (radius < 1) & (radius != 0)
        _scale_pairs(xs[:accepted], ys, radii, np.float32(mean), np.float32(deviation), out[done:])
        done += 2 * accepted
        if attempts == available // 4 and done < len(out):
            left_over, position = available % 4, _STATE_WORDS
            for at in range(left_over):
                words[at] = words[4 * attempts + at]
        else:
            left_over, position = 0, position + 4 * attempts - left_over
    return position


@kernel(inline="always")
def _fraction(first: Any, second: Any) -> float:
    return (np.int32(first >> 5) * 2.0**26 + np.int32(second >> 6)) * 2.0**-53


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


@kernel(_nrt=False, fastmath={"contract"})
def _scale_pairs(xs: Any, ys: Any, radii: Any, mean: Any, deviation: Any, out: Any) -> None:
    for at in range(len(xs)):
        radius = _f(radii[at])
        logarithm = log_near_one(_f(radii[at] - 1)) if radius > _f(0.75) else log(radius)
        factor = deviation * np.sqrt(_f(-2) * logarithm / radius)
        out[2 * at], out[2 * at + 1] = mean + factor * _f(ys[at]), mean + factor * _f(xs[at])


@kernel()
def uniforms(state: Any, position: int, count: int, low: float, span: float, out: Any) -> int:
    """Draw `count` values as ``RandomState.uniform`` does, into `out` unless it is empty. Return the new position."""
    words = np.empty(_STATE_WORDS + 1, np.uint32)
    done = left_over = 0
    while done < count:
        if position == _STATE_WORDS:
            _twist(state)
            position = 0
        available = left_over + _STATE_WORDS - position
        taken = min(available // 2, count - done)
        if len(out):
            _temper(state[position:], words[left_over:])
            own = out[done:]
            for at in range(taken):
                own[at] = low + span * _fraction(words[2 * at], words[2 * at + 1])
            words[0] = words[available - 1]
        done += taken
        left_over, position = (available % 2, _STATE_WORDS) if done < count else (0, position + 2 * taken - left_over)
    return position


@kernel(_nrt=False, inline="always")
def _mixed(word: Any) -> Any:
    for mixer in MIXERS:
        word = _u(_u(word ^ _u(word >> _u(16))) * _u(mixer))
    return _u(word ^ _u(word >> _u(16)))


@kernel(_nrt=False, fastmath={"contract"})
def add_counted(rows: Any, numbers: Any, first: int, keys: Any, mean: Any, deviation: Any) -> None:
    """Add the noise of `tasks.counted` to `rows`, which have these `numbers` and begin at the voxel `first`."""
    for number in range(len(rows)):
        row = rows[number]
        one, other = _mixed(_u(_u(numbers[number]) ^ keys[0])), _mixed(_u(_u(numbers[number]) ^ keys[1]))
        for at in range(len(row)):
            word = _mixed(_u(_u(first + at) + one))
            radius = np.sqrt(_f(-2) * log(_f(np.int32(word >> _u(8)) + np.int32(1)) * _f(2.0**-24)))
            angle = (_f(np.int32(_mixed(_u(word ^ other)) >> _u(8))) - _f(2**23 - 0.5)) * _f(np.pi * 2.0**-24)
            square = angle * angle
            series = _f(-1 / 5040) + square * (_f(1 / 362880) + square * _f(-1 / 39916800))
            sine = angle * (_f(1) + square * (_f(-1 / 6) + square * (_f(1 / 120) + square * series)))
            row[at] += mean + deviation * radius * sine
