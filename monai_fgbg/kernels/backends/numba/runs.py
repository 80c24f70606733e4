"""Run-length coding, and connected components by union-find on the runs. `kernels.runs` says what they do."""

from __future__ import annotations

from typing import Any

import numpy as np

from ...._core.compiled import kernel

_index = np.uint64  # Numba tests each signed index for being negative, which keeps loops from being vectorized


def encode(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The first run of each row, and the length and the value of each run."""
    firsts = np.zeros(len(rows) + 1, np.int64)
    _count_runs(rows, firsts)
    lengths, values = np.empty(firsts[-1], np.int32), np.empty(firsts[-1], rows.dtype)
    _list_runs(rows, firsts, lengths, values)
    return firsts, lengths, values


@kernel()
def _count_runs(rows: Any, firsts: Any) -> None:
    for row in range(len(rows)):
        changes = np.int32(0)
        for at in range(rows.shape[1] - 1):
            changes = np.int32(changes + (rows[row, _index(at)] != rows[row, _index(at + 1)]))
        firsts[row + 1] = firsts[row] + changes + 1


@kernel()
def _list_runs(rows: Any, firsts: Any, lengths: Any, values: Any) -> None:
    for row in range(len(rows)):
        run, last, start, at = firsts[row], firsts[row + 1] - 1, 0, 0
        while run < last:  # with no branch on the voxels, which noise would make slow
            value = rows[row, _index(at)]
            at += 1
            lengths[_index(run)], values[_index(run)] = at - start, value
            ends = rows[row, _index(at)] != value
            run, start = run + ends, at if ends else start
        lengths[last], values[last] = rows.shape[1] - start, rows[row, start]


def decode(lengths: np.ndarray, values: np.ndarray, size: int) -> np.ndarray:
    """All `size` voxels."""
    _paint(lengths, values, voxels := np.zeros(size, values.dtype))
    return voxels


@kernel()
def _paint(lengths: Any, values: Any, voxels: Any) -> None:
    start = 0
    for run in range(len(lengths)):
        value = values[run]
        if value != 0:
            for at in range(start, start + lengths[run]):
                voxels[_index(at)] = value
        start += lengths[run]


def components(
    grid: tuple[int, ...], firsts: np.ndarray, lengths: np.ndarray, keys: np.ndarray, neighbors: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The component of each run, and the size and the key of each component."""
    ids = np.arange(len(keys), dtype=np.int32)
    count = _join_rows(grid, firsts, lengths, keys, neighbors, ids)
    sizes, found = np.zeros(count + 1, np.int64), np.zeros(count + 1, keys.dtype)
    _number(lengths, keys, ids, sizes, found)
    return ids, sizes, found


@kernel()
def _join(parents: Any, run: int, other: int) -> int:
    """Join two trees under the earlier root, and return 1 if they were apart. This is Rem's algorithm."""
    while parents[_index(run)] != parents[_index(other)]:
        if parents[_index(run)] < parents[_index(other)]:
            run, other = other, run
        above = np.int64(parents[_index(run)])
        parents[_index(run)] = parents[_index(other)]
        if above == run:
            return 1
        run = above  # type: ignore[assignment]
    return 0


@kernel()
def _join_rows(grid: Any, firsts: Any, lengths: Any, keys: Any, neighbors: Any, parents: Any) -> int:
    """Join the runs of each row to those of its `neighbors`, and return the number of components."""
    count, row = 0, -1
    for c in range(grid[0]):
        for x in range(grid[1]):
            for y in range(grid[2]):
                row += 1
                first, end, filled = firsts[row], firsts[row + 1], 0
                for run in range(first, end):
                    filled += keys[_index(run)] != 0
                    if run > first and (keys[_index(run)] != 0) & (keys[_index(run)] == keys[_index(run - 1)]):
                        parents[run] = parents[run - 1]
                        count -= 1
                count += filled
                for k in range(len(neighbors) if filled else 0):
                    d, u, v = c + neighbors[k, 0], x + neighbors[k, 1], y + neighbors[k, 2]
                    if d < 0 or not (0 <= u < grid[1] and 0 <= v < grid[2]):
                        continue
                    run, other, diagonal = first, firsts[(d * grid[1] + u) * grid[2] + v], neighbors[k, 3]
                    stop = other_stop = 0  # where the runs before these two end
                    while run < end:
                        key, other_key = keys[_index(run)], keys[_index(other)]
                        if (key == other_key) & (key != 0):
                            count -= _join(parents, run, other)
                        if diagonal and (stop == other_stop) & (stop > 0):
                            if (key == keys[_index(other - 1)]) & (key != 0):
                                count -= _join(parents, run, other - 1)
                            if (other_key == keys[_index(run - 1)]) & (other_key != 0):
                                count -= _join(parents, run - 1, other)
                        reach, other_reach = stop + lengths[_index(run)], other_stop + lengths[_index(other)]
                        run, stop = run + (reach <= other_reach), reach if reach <= other_reach else stop
                        other += other_reach <= reach
                        other_stop = other_reach if other_reach <= reach else other_stop
    return count


@kernel()
def _number(lengths: Any, keys: Any, parents: Any, sizes: Any, found: Any) -> None:
    """Replace each parent by the number of its component. A parent comes before its child, so it has one already."""
    count = 0
    for run in range(len(keys)):
        if keys[run] == 0:
            parents[run] = 0
            continue
        if parents[run] == run:
            count += 1
            parents[run], found[count] = count, keys[run]
        else:
            parents[run] = parents[_index(parents[run])]
        sizes[_index(parents[run])] += lengths[run]
