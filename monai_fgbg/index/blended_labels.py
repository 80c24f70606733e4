"""Labels that lazy resampling has blended: it heeds the `overrides` of the chain, not the `mode` of the step."""

from __future__ import annotations

import re
from collections.abc import Hashable
from functools import lru_cache
from typing import Any

from .._core.names import describe
from .._core.warnings import is_check_due, warn_once
from ..volumes.pending import lazy_nearest_step
from ..volumes.sources import Source, header_of
from .blocks import map_blocks

_LABEL_NAME = re.compile("label|seg|mask", re.IGNORECASE)


def warn_if_blended(transform: Any, label: Source, role: str) -> None:
    """Warn if `label` holds fractions after a lazy step that was asked for nearest neighbor."""
    step = lazy_nearest_step(header_of(label))
    if step is None or not is_check_due(transform, f"blended {role}", first=4):
        return

    def has_fractions(_: int, block: Any) -> bool:
        return bool(((block % 1) > 0).any())

    if any(map_blocks(has_fractions, (label,))):
        warn_once(
            transform,
            f"blended {role}",
            f"The {describe(role, label)} has fractional values after a lazy {step} with mode='nearest'. Lazy "
            "resampling ignores the mode of the step: give Compose overrides={key: {'mode': 'nearest'}} for this key.",
        )


@lru_cache(maxsize=256)
def is_named_like_a_label(key: Hashable) -> bool:
    """Whether a key is named as labels usually are.

    Where a cropper has no label, only the name tells it from an image, which may hold fractions.
    """
    return _LABEL_NAME.search(str(key)) is not None
