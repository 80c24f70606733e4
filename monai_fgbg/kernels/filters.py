"""Work on whole channel-first blocks: on a Numba kernel where one takes the block, and else in plain torch."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from .._core.arrays import Array, as_tensor_for_reading, numpy_if_on_host
from .._core.compiled import flat_view, is_compilable, numba_module
from .job import AREA, NEAREST, Taps


def _compiled(name: str, *blocks: Array) -> Any:
    return numba_module(name) if all(is_compilable(numpy_if_on_host(block)) for block in blocks) else None


def _as_volumes(block: Array) -> Any:
    """A picture is a volume of one plane."""
    return numpy_if_on_host(block if block.ndim == 4 else block[:, None])


class Moments(NamedTuple):
    voxels: int
    mean: float
    variance: float

    def deviation(self, unbiased: bool = False) -> float:
        return math.sqrt(self.variance * (self.voxels / max(self.voxels - 1, 1) if unbiased else 1))


def moments(block: Array, nonzero: bool = False) -> Moments:
    """Of all values of `block`, or of those that are not zero; zeros if there are none."""
    values = _as_volumes(block)
    # Sums about a value of the block lose nothing to a large mean, and give a constant block no variance.
    pivot = float(values[(*(length // 2 for length in values.shape),)]) if math.prod(values.shape) else 0.0
    if (compiled := _compiled("numba_points", values)) is None:
        tensor = as_tensor_for_reading(values)
        deviations = (tensor[tensor != 0] if nonzero else tensor).double() - pivot
        count, total, squares = deviations.numel(), deviations.sum().item(), deviations.square().sum().item()
    else:
        values = _forwards(values)
        flat, _, steps = flat_view(values if values.strides[3] == values.itemsize else values.copy())
        sums = [
            compiled.moments(flat, at * steps[0], values.shape[1:], steps[1:], nonzero, pivot)
            for at in range(len(values))
        ]
        count, total, squares = map(sum, zip(*sums))
    if not count:
        return Moments(0, 0.0, 0.0)
    variance = squares / count - (total / count) ** 2
    return Moments(int(count), pivot + total / count, 0.0 if variance < 1e-14 * squares / count else variance)


def extremes(block: Array) -> tuple[np.float32, np.float32]:
    values = _as_volumes(block)
    compiled = _compiled("numba_points", values) if values.dtype == np.float32 else None
    if compiled is not None and (values := _forwards(values)).strides[3] == values.itemsize:
        bits, _, steps = flat_view(values.view(np.int32))
        found = [compiled.extreme_bits(bits, at * steps[0], values.shape[1:], steps[1:]) for at in range(len(values))]
        ends = np.array(found, np.int32).view(np.float32)
    else:
        ends = np.array([(own.min().item(), own.max().item()) for own in _slabs(values)], np.float32)
    return ends.min(), ends.max()


def holds(block: Array, value: float) -> bool:
    """Whether some voxel is the float32 `value`."""
    return any(bool(operator.eq(own, np.float32(value)).any()) for own in _slabs(numpy_if_on_host(block)))


def _slabs(values: Array) -> Iterator[Array]:
    """Parts that are small enough for what is made of them to stay in the cache, and dense where `values` is."""
    if not isinstance(values, np.ndarray):
        return iter([values])
    values = _forwards(values)
    planes = max((1 << 17) // math.prod(values.shape[2:]), 1)
    return (values[:, at : at + planes] for at in range(0, values.shape[1], planes))


def _forwards(values: np.ndarray) -> np.ndarray:
    """The same values in the order of their memory, with the channels still first."""
    values = values[tuple(slice(None, None, -1 if step < 0 else 1) for step in values.strides)]
    return values.transpose(
        0, *sorted(range(1, values.ndim), key=lambda at: (values.shape[at] > 1, -values.strides[at]))
    )


def power(values: torch.Tensor, exponent: float) -> None:
    """In place, for contiguous float32 `values` from 0 to 1."""
    if (compiled := _compiled("numba_points", values)) is None:
        values.pow_(exponent)
    else:
        compiled.power(values.numpy().reshape(-1), np.float32(exponent))


def piecewise(values: torch.Tensor, knots: np.ndarray, heights: np.ndarray) -> None:
    """In place, the broken line through evenly spaced float32 `knots`, between which all `values` lie."""
    with np.errstate(all="ignore"):
        slopes, density = np.diff(heights) / np.diff(knots), np.float32(len(knots) - 1) / (knots[-1] - knots[0])
        offsets = heights[:-1] - slopes * knots[:-1]
    if (compiled := _compiled("numba_points", values)) is not None:
        compiled.piecewise(values.numpy().reshape(-1), knots[0], density, slopes, offsets)
    else:
        pieces = ((values - float(knots[0])) * float(density)).long().clamp_(0, len(slopes) - 1)
        values.mul_(values.new_tensor(slopes)[pieces]).add_(values.new_tensor(offsets)[pieces])


def smooth(values: torch.Tensor, weights: Sequence[np.ndarray], out: torch.Tensor) -> None:
    """Filter each axis of contiguous float32 `values` with its `weights`. Outside there are zeros."""
    if (compiled := _compiled("numba_filters", values)) is not None:
        for channel, own in zip(_as_volumes(values), _as_volumes(out)):
            compiled.smooth(channel, *(np.ones(1, np.float32), *weights)[-3:], own)
        return
    for axis, own in enumerate(weights, 1):
        reach, length = len(own) // 2, values.shape[axis]
        padded = torch.nn.functional.pad(values, [0, 0] * (values.ndim - 1 - axis) + [reach, reach])
        values = torch.zeros_like(values)
        for tap, weight in enumerate(own.tolist()):
            values.add_(padded.narrow(axis, tap, length), alpha=weight)
    out.copy_(values)


def resample(block: Array, taps: Sequence[Taps], mode: int, out: torch.Tensor) -> None:
    if (compiled := _compiled("numba_filters", block, out)) is not None:
        plane = Taps(np.zeros(1, np.int64), np.zeros(1, np.int64), np.zeros(1, np.float32))
        compiled.resample(_as_volumes(block), (plane, *taps)[-3:], mode, (), _as_volumes(out))
        return
    values = as_tensor_for_reading(block).to(out.dtype)
    for axis, own in enumerate(taps, 1):
        low, high, share = (torch.as_tensor(part.copy(), device=values.device) for part in own)
        first, across = values.index_select(axis, low), (-1, *[1] * (values.ndim - 1 - axis))
        if mode == AREA:
            for further in range(1, int((own.high - own.low).max()) + 1):
                first += values.index_select(axis, high.minimum(low + further)) * (low + further <= high).view(across)
            first /= (high - low + 1).view(across)
        elif mode != NEAREST:
            first += (values.index_select(axis, high) - first) * share.view(across)
        values = first
    out.copy_(values)
