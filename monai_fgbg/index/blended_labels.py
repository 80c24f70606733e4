"""Labels that lazy resampling has blended: it heeds the `overrides` of the chain, not the `mode` of the step."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from .._core.arrays import plain, torch_dtype
from .._core.names import describe
from .._core.warnings import check_if_due
from ..rules.scans import lazy_blending
from ..volumes.pending import lazy_nearest_step
from ..volumes.sources import Source, header_of
from ..volumes.volume import Volume
from .blocks import map_blocks


def require_unblended(transform: Any, data: Source, role: str, key: Hashable = None) -> None:
    """Refuse `data`, which `transform` gets at `key`, if a lazy step that was asked for nearest neighbor blended it."""
    if (step := lazy_nearest_step(header_of(data))) is None or not torch_dtype(plain(data).dtype).is_floating_point:
        return
    if isinstance(data, Volume) and not data._reader.seekable:
        return

    def check(_: int, block: Any) -> None:
        lazy_blending(describe(role, data), step, block, role == "label")

    check_if_due(transform, f"blended {role} {key}", lambda: map_blocks(check, (data,)), first=4)
