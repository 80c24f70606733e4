"""Indices that went stale where no affine shows it: NumPy arrays remember no grid, and plain tensors have none."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from monai.utils import MetaKeys, TraceKeys

from .._core.warnings import check_if_due
from ..geometry.grid import Grid
from ..index.blocks import is_on_device, map_blocks
from ..index.compact import CompactIndex
from ..index.dense import remembered_grid
from ..index.masks import LabelRule
from ..index.voxel_index import is_coarse
from ..rules.indices import stale_indices
from ..volumes.sources import Source, affine_of, header_of
from .candidates import Candidates
from .index_use import ScanOptions
from .probes import can_probe, probe

_LEAST_ENTRIES = 8  # fewer may be a user's own choice, and as many as the label has by chance


def knows_its_grid(index: Any) -> bool:
    """Whether `index` remembers the grid that it was made on."""
    return isinstance(index, CompactIndex) or remembered_grid(index, ()) is not None


def require_fresh(
    transform: Any,
    indices: Sequence[Any],
    candidates: Sequence[Candidates],
    label: Source,
    grid: Grid,
    options: ScanOptions,
) -> None:
    """Refuse `indices` if `label`, which lies on `grid`, has visibly been moved since they were made from it."""
    if len(indices) < 2 or (grid.affine is not None and knows_its_grid(indices[0])):
        return

    def check() -> None:
        are_voxels_of_label = not is_coarse(indices[0]) and getattr(indices[0], "_patch_size", None) is None
        if are_voxels_of_label and can_probe(label) and not is_on_device(label):  # a read would wait for the device
            stale_indices(label, partial(_evidence, candidates, label, options))

    check_if_due(transform, "stale", check)


def _evidence(candidates: Sequence[Candidates], label: Source, options: ScanOptions) -> str | None:
    """Entries that miss their class prove nothing alone: they may come from another mask, or from older values."""
    rule = options.rule.for_label(label)
    if options.by_class and len(rule.chosen_channels(label.shape[0])) not in (1, len(candidates)):
        return None
    groups = list(enumerate(candidates))[1:] if options.by_class else [(None, candidates[0])]
    missing = (
        (number, group) for number, group in groups if not _members(probe(label, [group]), number, rule, label).all()
    )
    if (missed := next(missing, None)) is None:
        return None
    number, group = missed
    misses = "they miss " + ("its foreground" if number is None else f"its class {number}")
    header = header_of(label)
    if header.applied_operations and MetaKeys.ORIGINAL_AFFINE not in header.meta:  # it began as a bare array
        affine = affine_of(header)
        if not np.array_equal(affine, np.eye(len(affine))):
            steps = ", ".join(str(record.get(TraceKeys.CLASS_NAME)) for record in header.applied_operations)
            return f"{misses}, and it has been through {steps}"
    size = sum(map_blocks(lambda _, block: np.count_nonzero(_members(block, number, rule, label)), (label,)))
    if size != group.count or size < _LEAST_ENTRIES:
        return None
    return f"{misses}, though that has exactly as many voxels"


def _members(block: Any, number: int | None, rule: LabelRule, label: Source) -> Any:
    """Where `block` has the class `number`, or with None any foreground."""
    if number is None:
        return rule.foreground(block, label)
    channels = rule.chosen_channels(len(block))
    return block[channels[0]] == number if len(channels) == 1 else block[channels[number]] != 0
