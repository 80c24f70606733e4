"""Stored integers that the dtype of a Volume does not hold, such as instance ids past 2^24 in float32."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np
import torch

from .._core.names import file_name
from .._core.warnings import warn_once

EXACT_UP_TO = {torch.float32: 2**24, torch.float64: 2**53}


def warn_if_inexact(block: Any, dtype: torch.dtype, owner: Any, header: torch.Tensor) -> None:
    """Warn, once for each `owner`, if `dtype` cannot hold the integers in `block`.

    The half-precision types are left alone, since they are chosen in order to round.
    """
    if not isinstance(block, np.ndarray) or not block.size or (held := _range_to_check(block.dtype, dtype)) is None:
        return
    for extreme in (int(block.max()), int(block.min())):
        if not held[0] <= extreme <= held[1]:
            warn_once(
                owner,
                "inexact",
                f"{file_name(header) or 'The array'} holds integers outside the range from {held[0]:,} to {held[1]:,} "
                f"that {dtype} tells apart, so some values change. Give Volume or ToVolumed dtype=None to keep them.",
            )


@cache
def _range_to_check(stored: np.dtype, dtype: torch.dtype) -> tuple[int, int] | None:
    if stored.kind not in "iu" or dtype is torch.bool or dtype.is_complex:
        return None
    if dtype.is_floating_point and dtype not in EXACT_UP_TO:
        return None
    high = EXACT_UP_TO.get(dtype) or torch.iinfo(dtype).max
    low = -high if dtype.is_floating_point else torch.iinfo(dtype).min
    return None if low <= np.iinfo(stored).min and np.iinfo(stored).max <= high else (low, high)
