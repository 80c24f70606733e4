"""Labels as runs of equal voxels, and their connected components.

A label has about a hundred times fewer runs than voxels. Only `encode` and `decode` touch voxels, so only their kernels
are compiled for each size of item. NumPy gives the same results where Numba is not installed.
"""

from __future__ import annotations

import itertools
import math
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from .._core.compiled import has_numba, import_kernels
from ..geometry.grid import Shape
from .backends import numpy_runs

_MOST_RUNS = 2**31 - 1


class Runs(NamedTuple):
    """An array of this `shape` as runs along its last axis, in raster order. Zeros have runs too.

    Row ``r`` has the runs from ``firsts[r]`` up to ``firsts[r + 1]``. Neighboring runs may have equal values.
    """

    shape: Shape
    firsts: np.ndarray
    lengths: np.ndarray
    values: np.ndarray

    def part(self, start: int, stop: int) -> Runs:
        """The runs of ``array[start:stop]``, whose `values` are a view of these."""
        rows = math.prod(self.shape[1:-1])
        firsts = self.firsts[start * rows : stop * rows + 1]
        taken = slice(firsts[0], firsts[-1])
        return Runs((stop - start, *self.shape[1:]), firsts - firsts[0], self.lengths[taken], self.values[taken])


class Components(NamedTuple):
    """The component of each run in `ids`, and the `sizes` and `keys` of the components.

    They are numbered from 1 in the raster order of their first voxels. Number 0 is the background, with a size of 0.
    """

    ids: np.ndarray
    sizes: np.ndarray
    keys: np.ndarray


def _backend() -> Any:
    return import_kernels(f"{__package__}.backends.numba.runs") if has_numba() else numpy_runs


def encode(array: np.ndarray) -> Runs:
    """The runs of an `array` of numbers that is not empty. They are compared bit by bit."""
    rows = np.ascontiguousarray(array).reshape(-1, array.shape[-1]).view(f"u{array.itemsize}")
    rows.flags.writeable = False  # Numba would compile once for each kind
    firsts, lengths, values = _backend().encode(rows)
    return Runs(array.shape, firsts, lengths, values.view(array.dtype))


def decode(runs: Runs) -> np.ndarray:
    """The contiguous array that `runs` stand for."""
    bits = _backend().decode(runs.lengths, runs.values.view(f"u{runs.values.itemsize}"), math.prod(runs.shape))
    return bits.view(runs.values.dtype).reshape(runs.shape)


def components(runs: Runs, keys: np.ndarray, connectivity: int) -> Components:
    """Join the `runs` that touch and have equal `keys`, in an array of up to four axes. Key 0 is the background.

    `keys` has a whole number or a bool for each run. Voxels touch if they differ by one on up to `connectivity` axes.
    """
    if len(keys) > _MOST_RUNS:
        raise ValueError(f"A label of shape {runs.shape} has over {_MOST_RUNS:,} runs, too many to find components.")
    codes = keys.view(np.uint8) if keys.itemsize == 1 else keys.astype(np.int64, copy=False)
    grid = (1,) * (4 - len(runs.shape)) + runs.shape[:-1]
    neighbors = _earlier_rows(tuple(length > 1 for length in grid), connectivity)
    ids, sizes, found = _backend().components(grid, runs.firsts, runs.lengths, codes, neighbors)
    return Components(ids, sizes, found.astype(keys.dtype, copy=False))


@cache
def _earlier_rows(is_long: tuple[bool, ...], connectivity: int) -> np.ndarray:
    """The three steps to each neighboring row that comes earlier, and whether voxels touch it diagonally too."""
    table = [
        (*steps, axes < connectivity)
        for steps in itertools.product(*[(-1, 0, 1) if long else (0,) for long in is_long])
        if steps < (0, 0, 0) and (axes := np.count_nonzero(steps)) <= connectivity
    ]
    return np.array(table, np.int64).reshape(-1, 4)
