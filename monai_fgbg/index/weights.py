"""A weight map as a distribution over voxels: one sum per row, and a running sum only in the rows that are drawn."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch

from .._core.arrays import plain, to_numpy
from ..geometry.plan import Window
from ..volumes.sources import Source
from .blocks import compiled_scans, long_blocks, map_blocks, read_block, readable


class WeightIndex:
    """The first channel of `weights` inside `region`. `usable` is False where MONAI would draw uniformly."""

    def __init__(self, weights: Source, region: Window) -> None:
        self.shape = tuple(axis.stop - axis.start for axis in region)
        self._source, self._region = readable(weights), region
        self._shift: Any = None
        sums, lowest = self._row_sums()
        self.is_finite = bool(not np.isnan(lowest) and np.isfinite(sums).all())
        if self.is_finite and lowest < 0:  # as in MONAI, which lets an image serve as its own weights
            self._shift = lowest
            sums, _ = self._row_sums()
        self.is_blank = self.is_finite and not sums.any()

        with np.errstate(invalid="ignore", over="ignore"):
            self._running = np.cumsum(sums)
        total = self._running[-1]
        self.usable = bool(np.isfinite(total) and total > 0)
        # Torch sums float32 in float64 but rounds each partial sum. The same rounding gives the same seeded voxels.
        rounds = plain(weights).dtype is torch.float32 and total < np.finfo(np.float32).max
        self._precision = np.float32 if rounds else np.float64

    def locate(self, quantiles: np.ndarray) -> np.ndarray:
        """Flat positions, within the region, at `quantiles` of the total weight."""
        running = self._rounded(self._running)
        targets = np.minimum(quantiles * running[-1], np.nextafter(running[-1], 0))
        rows = running.searchsorted(targets, "right")
        positions = np.empty(len(rows), np.int64)
        for at, (row, target) in enumerate(zip(rows.tolist(), targets)):
            values = self._row(row)
            within = self._rounded(values.cumsum(dtype=np.float64) + (self._running[row - 1] if row else 0.0))
            # The two sums of a row can differ in their last bit; that must not select a voxel of no weight.
            column = min(within.searchsorted(target, "right"), values.nonzero()[0][-1])
            positions[at] = row * self.shape[-1] + column
        return positions

    def _rounded(self, sums: np.ndarray) -> np.ndarray:
        return sums.astype(self._precision, copy=False).astype(np.float64, copy=False)

    def _row(self, row: int) -> np.ndarray:
        outer = np.unravel_index(row, self.shape[:-1]) if len(self.shape) > 1 else ()
        lead = (slice(axis.start + int(at), axis.start + int(at) + 1) for axis, at in zip(self._region, outer))
        return self._shifted(to_numpy(read_block(self._source, (*lead, self._region[-1]))[0]).ravel())

    def _shifted(self, values: np.ndarray) -> np.ndarray:
        if self._shift is None:
            return values
        return values - self._shift if values.dtype.kind == "f" else values.astype(np.float64) - self._shift

    def _row_sums(self) -> tuple[np.ndarray, Any]:
        def scan(_: int, block: Any) -> tuple[np.ndarray, Any]:
            values = block[0]
            if isinstance(values, torch.Tensor) and self._shift is None:
                return to_numpy(values.sum(-1, dtype=torch.float64)).ravel(), to_numpy(values.min())[()]
            values = self._shifted(to_numpy(values))
            if compiled:
                sums, negative = compiled.row_sums(values)
                return sums, values.min() if negative else values.dtype.type(0)
            if not values.flags.forc:
                values = values.copy("K")  # one pass over short rows, instead of two
            return np.einsum("...i->...", values, dtype=np.float64, casting="unsafe").ravel(), values.min()

        compiled = compiled_scans(math.prod(self.shape), self._source) if self._shift is None else None
        on_device = isinstance(self._source, torch.Tensor)
        voxels = long_blocks(math.prod(self.shape)) if compiled else 1 << (24 if on_device else 18)
        whole_rows = max(self.shape[-1], voxels)
        sums, lows = zip(*map_blocks(scan, (self._source,), self._region, whole_rows))
        return np.concatenate(sums), np.min(lows)
