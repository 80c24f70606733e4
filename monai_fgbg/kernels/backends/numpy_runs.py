"""The functions of `numba.runs` in NumPy, for where Numba is not installed. `kernels.runs` says what they do."""

from __future__ import annotations

import numpy as np


def encode(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The first run of each row, and the length and the value of each run."""
    opens = np.ones(rows.shape, bool)
    np.not_equal(rows[:, 1:], rows[:, :-1], out=opens[:, 1:])
    starts = np.flatnonzero(opens)
    firsts = starts.searchsorted(np.arange(len(rows) + 1) * rows.shape[1])
    return firsts, np.diff(starts, append=rows.size).astype(np.int32), rows.reshape(-1)[starts]


def decode(lengths: np.ndarray, values: np.ndarray, size: int) -> np.ndarray:
    """All `size` voxels."""
    return values.repeat(lengths)


def components(
    grid: tuple[int, ...], firsts: np.ndarray, lengths: np.ndarray, keys: np.ndarray, neighbors: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The component of each run, and the size and the key of each component."""
    stops, width = lengths.cumsum(dtype=np.int64), int(lengths[: firsts[1]].sum())
    runs = np.flatnonzero(keys)
    rows, columns = np.divmod(stops[runs] - lengths[runs], width)
    places, roots = np.array([*np.unravel_index(rows, grid), columns]), np.arange(len(keys))
    # Of two runs that touch, one has its first voxel beside the other, or diagonally after the other's last.
    moves: list[tuple[int, ...]] = [(0, 0, 0, -1)]
    for *steps, diagonal in neighbors.tolist():
        moves += [(*(sign * step for step in steps), -back) for sign in (1, -1) for back in range(1 + diagonal)]
    for move in moves:
        moved = places + np.array(move)[:, None]
        inside = ((moved >= 0) & (moved < np.array([*grid, width])[:, None])).all(0)
        others = stops.searchsorted(np.ravel_multi_index(tuple(moved[:, inside]), (*grid, width)), "right")
        alike = keys[others] == keys[runs[inside]]
        roots = _joined(roots, runs[inside][alike], others[alike])
    is_root = (roots == np.arange(len(keys))) & (keys != 0)
    ids = np.where(keys != 0, is_root.cumsum()[roots], 0).astype(np.int32)
    sizes = np.bincount(ids, lengths * (keys != 0)).astype(np.int64)
    return ids, sizes, np.concatenate([np.zeros(1, keys.dtype), keys[is_root]])


def _joined(roots: np.ndarray, runs: np.ndarray, others: np.ndarray) -> np.ndarray:
    """The first run of each run's component, once each of `runs` is joined to its partner in `others`."""
    while (apart := roots[runs] != roots[others]).any():
        runs, others = roots[runs[apart]], roots[others[apart]]
        np.minimum.at(roots, np.maximum(runs, others), np.minimum(runs, others))
        while not np.array_equal(higher := roots[roots], roots):
            roots = higher
    return roots
