"""Volumes that stay in their own files, where others are copied into the patch cache or onto a GPU."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from ..index.voxel_index import is_coarse
from ..volumes.formats.memory import MemoryReader
from ..volumes.formats.zarr import OpenZarrReader
from ..volumes.volume import Volume

MAX_COPIED_VOXELS = 2**32


def is_slide(value: Any, sample: Mapping[Any, Any]) -> bool:
    """Whether `value` is a Volume in a file that is never to be copied: it is huge, or it has a coarse mask."""
    if not isinstance(value, Volume) or isinstance(value._reader, (MemoryReader, OpenZarrReader)):
        return False
    has_mask = any(is_coarse(index) and index.spatial_shape == value.shape[1:] for index in sample.values())
    return value._reader.seekable and (has_mask or math.prod(value.shape) > MAX_COPIED_VOXELS)
