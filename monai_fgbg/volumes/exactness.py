"""Stored integers that the dtype of a Volume does not hold, such as instance ids past 2^24 in float32."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np
import torch

from .._core.arrays import numpy_dtype
from .._core.names import describe
from ..rules.scans import merged_ids, narrow_dtype

EXACT_UP_TO = {torch.float32: 2**24, torch.float64: 2**53}
_FEW_VALUES = 16  # too few to tell an image by


def require_exact(block: Any, dtype: torch.dtype, header: torch.Tensor) -> None:
    """Refuse a `dtype` that wraps the integers in `block` around, or that merges two ids of a label.

    An image may be rounded, and the half-precision types are chosen in order to round.
    """
    if not isinstance(block, np.ndarray) or not block.size or (held := _range_to_check(block.dtype, dtype)) is None:
        return
    for extreme in (int(block.max()), int(block.min())):
        if held[0] <= extreme <= held[1]:
            continue
        if not dtype.is_floating_point:
            narrow_dtype(describe("array", header), dtype, extreme, held)
        elif _merges_ids(block.ravel("K"), dtype):
            merged_ids(describe("array", header), dtype, held[1])


def _merges_ids(values: np.ndarray, dtype: torch.dtype) -> bool:
    """Whether two of `values` become one. In an image, unlike a label, most voxels differ from the one before."""
    starts = np.append(values[:1], values[1:][values[1:] != values[:-1]])
    if np.count_nonzero(starts) > max(int(np.count_nonzero(values)) // 2, _FEW_VALUES):
        return False
    ids = np.unique(starts)
    return len(np.unique(ids.astype(numpy_dtype(dtype)))) < len(ids)


@cache
def _range_to_check(stored: np.dtype, dtype: torch.dtype) -> tuple[int, int] | None:
    if stored.kind not in "iu" or dtype is torch.bool or dtype.is_complex:
        return None
    if dtype.is_floating_point and dtype not in EXACT_UP_TO:
        return None
    high = EXACT_UP_TO.get(dtype) or torch.iinfo(dtype).max
    low = -high if dtype.is_floating_point else torch.iinfo(dtype).min
    return None if low <= np.iinfo(stored).min and np.iinfo(stored).max <= high else (low, high)
