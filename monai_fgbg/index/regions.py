"""The scan that indexes foreground by region."""

from __future__ import annotations

import numpy as np

from .._core.names import describe
from ..volumes.sources import Source
from .components import connected_components, foreground_runs, with_exact_ids
from .fgbg import compact_fgbg
from .masks import LabelRule
from .region_index import RegionIndex, region_index
from .voxel_index import VoxelIndex


def region_indices(
    label: Source, image: Source | None, threshold: float, rule: LabelRule, connected: bool, connectivity: int | None
) -> tuple[RegionIndex, VoxelIndex]:
    """The regions of `label`, and its background as `compact_fgbg` finds it."""
    label, rule = with_exact_ids(label), rule.for_label(label)
    _, background = compact_fgbg(label, image, threshold, rule)
    grid, channels = background._grid, rule.foreground_channels(label.shape[0])
    if len(channels) > 1 and not connected:
        raise ValueError(
            f"Instance ids come in one channel, but the {describe('label', label)} has shape {tuple(label.shape)}. "
            "Name that channel in label_channels, or use connected=True."
        )
    found, numbered = [], 0
    for channel in channels:
        if connected:
            components, values = connected_components(label, grid.shape, channel, connectivity, rule)
            starts, lengths, ids = foreground_runs(components[None], 0, label)
            classes = values[starts].astype(np.int64) if len(channels) == 1 else np.full(len(ids), channel)
        else:
            starts, lengths, ids = foreground_runs(label, channel, label, rule)
            classes = ids
        found.append((starts, lengths, ids + numbered, classes))
        numbered += int(ids.max(initial=0))
    return region_index(grid, *map(np.concatenate, zip(*found))), background
