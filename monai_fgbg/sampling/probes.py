"""Reading a label or an image at a few entries of its indices."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from .._core.arrays import to_numpy
from ..index.blocks import readable
from ..volumes.sources import Source, header_of, spatial_shape
from ..volumes.volume import Volume
from .candidates import Candidates

_PROBES_IN_MEMORY, _PROBES_IN_A_FILE = 256, 16


def can_probe(data: Source) -> bool:
    """Whether single voxels of `data` can be read as they are, and cheaply."""
    return not header_of(data).pending_operations and (not isinstance(data, Volume) or data._reader.seekable)


def probe(data: Source, groups: Sequence[Candidates]) -> np.ndarray:
    """All channels of `data` at evenly spaced entries of each group, with the shape (channels, entries)."""
    each = max((_PROBES_IN_A_FILE if isinstance(data, Volume) else _PROBES_IN_MEMORY) // max(len(groups), 1), 2)
    flat = [
        group.take(np.linspace(0, group.count - 1, min(each, group.count)).astype(np.int64))
        for group in groups
        if group.count
    ]
    if not flat:
        return np.empty((data.shape[0], 0))
    voxels = np.unravel_index(np.concatenate(flat).astype(np.int64), spatial_shape(data, "label"))
    if not isinstance(data, Volume):
        return to_numpy(readable(data)[(slice(None), *voxels)])
    windows = [tuple(slice(at, at + 1) for at in voxel) for voxel in np.transpose(voxels).tolist()]
    return np.stack([to_numpy(data._view(window)).ravel() for window in windows], axis=1)
