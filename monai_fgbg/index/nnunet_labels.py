"""nnU-Net's preprocessed labels hold -1 outside the body. That is not zero, so it would be foreground."""

from __future__ import annotations

from typing import Any

from .._core.names import describe
from .._core.warnings import is_check_due, warn_once
from ..volumes.formats.blosc import B2ndReader
from ..volumes.sources import Source
from ..volumes.volume import Volume
from .blocks import map_blocks
from .masks import LabelRule


def warn_of_outside_marks(transform: Any, label: Source, rule: LabelRule) -> None:
    """Warn if a label that nnU-Net has preprocessed holds its mark -1, which would count as foreground."""
    if not (isinstance(label, Volume) and isinstance(label._reader, B2ndReader)) or -1 in rule.ignored:
        return
    if is_check_due(transform, "outside", first=4) and any(map_blocks(lambda _, block: (block == -1).any(), (label,))):
        warn_once(
            transform,
            "outside",
            f"The {describe('label', label)} holds -1, which nnU-Net puts outside the body, and which would count as "
            "foreground. Pass ignore_values=[-1].",
        )
