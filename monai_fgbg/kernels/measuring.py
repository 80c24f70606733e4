"""The moments and extremes of blocks, and the numbers that follow from them. Those of a GPU stay there."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from .._core.arrays import Array, numpy_if_on_host
from .._core.compiled import flat_view
from . import on_torch
from .filters import as_volumes, kernels_for
from .queue import submit
from .tasks import COUNT, HIGH, LOW, MEAN, VARIANCE, Derive, Formula, Measure, Numbers
from .transfers import is_on_host

_MANY_GROUPS = 16  # for more, a call of a kernel for each takes longer than NumPy


def measured(
    block: Array, by_channel: bool = False, nonzero: bool = False, moments: bool = True, extremes: bool = True
) -> Numbers:
    """The numbers of a `Measure`. Those that are not asked for may be zeros."""
    values, groups = as_volumes(block), len(block) if by_channel else 1
    if not math.prod(values.shape):
        return np.zeros((groups, HIGH + 1))
    if not is_on_host(values):
        submit(task := Measure(values, values.new_empty((groups, HIGH + 1), dtype=torch.float64), nonzero))
        return task.out
    found = np.zeros((groups, HIGH + 1))
    if groups > _MANY_GROUPS and not nonzero and isinstance(values, np.ndarray):
        rows = values.reshape(groups, -1)
        found[:, COUNT], found[:, LOW], found[:, HIGH] = rows.shape[1], rows.min(1), rows.max(1)
        if moments:
            found[:, MEAN], found[:, VARIANCE] = rows.mean(1, np.float64), rows.var(1, np.float64)
        return found
    if (compiled := kernels_for("numba_points", values)) is None:
        on_torch.run([Measure(values, torch.from_numpy(found), nonzero)])
        return found
    for row, own in zip(found, values[:, None] if by_channel else [values]):
        if moments:
            row[COUNT:LOW] = _moments(compiled, _forwards(own), nonzero)
        if extremes:
            row[LOW:] = _extremes(compiled, _forwards(own))
    return found


def derived(formula: Formula, count: int, *inputs: Numbers) -> Any:
    """The `count` results of `formula`, each with a number for each row of the `inputs`."""
    if isinstance(inputs[0], np.ndarray):
        with np.errstate(all="ignore"):
            return formula(np, *[each.T for each in inputs])
    submit(task := Derive(formula, inputs, inputs[0].new_empty((len(inputs[0]), count))))
    return task.out.T


def as_float32(numbers: Any) -> Any:
    """Rounded to float32, and still float64."""
    return (
        numbers.astype(np.float32).astype(np.float64) if isinstance(numbers, np.ndarray) else numbers.float().double()
    )


def _moments(compiled: Any, values: np.ndarray, nonzero: bool) -> tuple[float, float, float]:
    pivot = float(values[(*(length // 2 for length in values.shape),)])
    flat, _, steps = flat_view(values if values.strides[3] == values.itemsize else values.copy())
    sums = [
        compiled.moments(flat, at * steps[0], values.shape[1:], steps[1:], nonzero, pivot) for at in range(len(values))
    ]
    count, total, squares = map(sum, zip(*sums))
    if not count:
        return 0, 0, 0
    variance = squares / count - (total / count) ** 2
    return count, pivot + total / count, 0.0 if variance < 1e-14 * squares / count else variance


def _extremes(compiled: Any, values: np.ndarray) -> tuple[np.float32, np.float32]:
    if values.dtype == np.float32 and values.strides[3] == values.itemsize:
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
    if values.ndim == 4 and values.flags.c_contiguous and values.size < 1 << 22:  # as one row, whose loop is longer
        return values.reshape(len(values), 1, 1, -1)
    values = values[tuple(slice(None, None, -1 if step < 0 else 1) for step in values.strides)]
    return values.transpose(
        0, *sorted(range(1, values.ndim), key=lambda at: (values.shape[at] > 1, -values.strides[at]))
    )
