"""Lets an index of a coarse mask stand for the voxels of a finer grid, without building the fine mask."""

from __future__ import annotations

import numpy as np

from ..geometry.grid import Shape
from .segments import Segments


def cell_edges(coarse: int, fine: int) -> np.ndarray:
    """Where each coarse cell begins on the fine axis. A fine voxel belongs to the cell that holds its center."""
    return -((coarse - 2 * fine * np.arange(coarse + 1, dtype=np.int64)) // (2 * coarse))


class Stretched:
    """Fine positions in C order, from `segments` on a grid that is fine on its last axis only.

    `row_counts` holds the number of positions in each row of that grid. Fine rows repeat coarse ones, so a rank is
    resolved axis by axis: which cell, then which repeat of it.
    """

    def __init__(self, segments: Segments, row_counts: np.ndarray, shape: Shape) -> None:
        self.segments, self.row_counts, self.shape = segments, row_counts, shape
        self._row_ranks = np.concatenate([[0], row_counts.cumsum()])
        self._axes: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []
        counts = row_counts
        for axis in reversed(range(row_counts.ndim)):
            edges = cell_edges(counts.shape[-1], shape[axis])
            repeated = counts * np.diff(edges)
            self._axes.insert(0, (edges, counts.ravel(), np.concatenate([[0], repeated.cumsum()])))
            counts = repeated.sum(axis=-1)
        self.count = int(counts)

    @property
    def nbytes(self) -> int:
        return self.segments.nbytes + self._row_ranks.nbytes + sum(part.nbytes for axis in self._axes for part in axis)

    def take(self, ranks: np.ndarray) -> np.ndarray:
        cell = flat = np.zeros(len(ranks), np.int64)
        for (edges, counts, running), fine in zip(self._axes, self.shape):
            cells = len(edges) - 1
            ranks = ranks + running[cell * cells]
            cell = running.searchsorted(ranks, "right") - 1
            repeat, ranks = np.divmod(ranks - running[cell], counts[cell])
            flat = flat * fine + edges[cell % cells] + repeat
        return flat * self.shape[-1] + self.segments.take(self._row_ranks[cell] + ranks) % self.shape[-1]

    def at(self, rank: int) -> int:
        return self.take(np.array([rank])).item()

    def expand(self) -> np.ndarray:
        return self.take(np.arange(self.count))
