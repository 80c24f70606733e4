"""MONAI's lazy operations, which blend a label unless the chain's `overrides` say otherwise."""

from __future__ import annotations

from typing import Any

from monai.data import MetaTensor
from monai.transforms.lazy.functional import apply_pending
from monai.utils import TraceKeys

from .._core.copies import with_metadata_of

_LAZY = TraceKeys.LAZY


def with_pending_applied(data: Any, nearest: bool = False) -> Any:
    """`data` as it is once its lazy operations have run. The caller's object keeps them.

    Only `Compose` knows the overrides, so a label, or whatever asked for it, is resampled by nearest neighbor.
    """
    if not (isinstance(data, MetaTensor) and data.pending_operations):
        return data
    overrides = {"mode": "nearest"} if nearest or any(map(_asks_for_nearest, data.pending_operations)) else None
    return apply_pending(with_metadata_of(data, data.as_tensor()), overrides=overrides)[0]


def lazy_nearest_step(header: MetaTensor) -> str | None:
    """The name of a step that asked for nearest neighbor and ran lazily, where that mode is not heeded."""
    for record in header.applied_operations:
        if type(record) is dict and record.get(_LAZY) and _asks_for_nearest(record):
            return record[TraceKeys.CLASS_NAME]
    return None


def _asks_for_nearest(record: Any) -> bool:
    """Random transforms nest the record of the transform that they ran."""
    while isinstance(record := record.get(TraceKeys.EXTRA_INFO), dict):
        if record.get("mode") in ("nearest", "nearest-exact", 0):
            return True
    return False
