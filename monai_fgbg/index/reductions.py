"""Sums, minima and maxima by group, for arrays and for tensors on any device."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

SUM, MIN, MAX = "sum", "amin", "amax"
_UFUNCS = {SUM: np.add, MIN: np.minimum, MAX: np.maximum}


def converted(values: Any, dtype: str) -> Any:
    """An array or a tensor in the dtype of the name `dtype`, without a copy if it has that."""
    return values.astype(dtype, copy=False) if isinstance(values, np.ndarray) else values.to(getattr(torch, dtype))


def joined(parts: list[Any]) -> Any:
    """Arrays, or tensors, end to end."""
    return parts[0] if len(parts) == 1 else (np.concatenate if isinstance(parts[0], np.ndarray) else torch.cat)(parts)


def distinct(ids: Any) -> tuple[Any, Any]:
    """The ids in order, and the row of each among them. On the host, ids that are close together are not sorted."""
    if isinstance(ids, torch.Tensor):
        return torch.unique(ids, return_inverse=True)
    if not len(ids) or (span := int(ids.max() - (lowest := ids.min())) + 1) > 4 * len(ids):
        return np.unique(ids, return_inverse=True)
    ids -= lowest
    present = np.zeros(span, bool)
    present[ids] = True
    return present.nonzero()[0] + lowest, (present.cumsum() - 1)[ids]


def by_row(how: str, values: Any, rows: Any, count: int) -> Any:
    """Reduce values by the row that each belongs to. Each of `count` rows must occur in `rows`."""
    if isinstance(values, torch.Tensor):
        return values.new_zeros(count).scatter_reduce_(0, rows, values, how, include_self=False)
    if how == SUM:
        return np.bincount(rows, values, count).astype(np.float64, copy=False)
    reduced = np.empty(count, values.dtype)
    reduced[rows] = values
    with np.errstate(invalid="ignore"):
        _UFUNCS[how].at(reduced, rows, values)
    return reduced


class Runs:
    """Consecutive runs that cover a flat block."""

    def __init__(self, starts: Any, lengths: Any, voxels: int) -> None:
        self._starts, self._lengths = starts, lengths
        self._rows = None if isinstance(starts, np.ndarray) else torch.repeat_interleave(lengths, output_size=voxels)

    def reduce(self, how: str, values: Any) -> Any:
        """One float64 for each run."""
        if self._rows is not None:
            return by_row(how, values.double(), self._rows, len(self._starts))
        return converted(
            _UFUNCS[how].reduceat(values, self._starts, dtype=np.float64 if how == SUM else None), "float64"
        )

    def spread(self, values: Any) -> Any:
        """The value of each run at each of its voxels."""
        return np.repeat(values, self._lengths) if self._rows is None else values[self._rows]
