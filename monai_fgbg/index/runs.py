"""Runs of equal values. Labels are mostly long runs, so later steps handle far fewer items than voxels."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch


def find_runs(values: Any, mask: Any = None, row_length: int = 0) -> tuple[Any, Any, Any]:
    """The start, length and value of each run in flat `values`, on their device.

    With `mask`, only what lies inside it. With `row_length`, no run crosses the end of a row.
    """
    count = len(values)
    on_host = isinstance(values, np.ndarray)
    opens: Any = (
        np.empty(count + 1, bool) if on_host else torch.empty(count + 1, dtype=torch.bool, device=values.device)
    )
    compare: Any = np.not_equal if on_host else torch.ne
    compare(values[1:], values[:-1], out=opens[1:count])
    if mask is not None:
        opens[1:count] |= mask[1:] != mask[:-1]
    opens[:: row_length or count or 1] = True
    edges = opens.nonzero()[0] if on_host else opens.nonzero()[:, 0]
    starts, lengths = edges[:-1], edges[1:] - edges[:-1]
    if mask is not None:
        inside = mask[starts]
        starts, lengths = starts[inside], lengths[inside]
    return starts, lengths, values[starts]
