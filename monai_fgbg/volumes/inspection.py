"""Arrays, tensors and Volumes as the rules look at them."""

from __future__ import annotations

import math
from collections.abc import Hashable
from functools import partial

from monai.data import MetaTensor

from .._core.arrays import Array, numpy_if_on_host, plain, torch_dtype
from ..geometry.plan import Window, all_channels
from ..rules.voxels import Voxels
from .sources import Source, header_of
from .volume import Volume

MOST_READ_VOXELS = 1 << 28  # of a file that is cut in place, when its case is cached
FEW_VOXELS = 1 << 18  # at each fetch, or of a larger file


def voxels_of_source(key: Hashable, source: Source, most_read: int = MOST_READ_VOXELS) -> Voxels:
    """`source` for the rules. Of a file with over `most_read` voxels, they get to see only a box in the middle."""
    shape = tuple(plain(source).shape)
    extent = tuple(slice(0, length) for length in shape[1:])
    if not isinstance(source, Volume):
        read, dtype = partial(window_of, source), torch_dtype(plain(source).dtype)
        return Voxels(key, header_of(source), shape, dtype, read, extent, has_metadata=isinstance(source, MetaTensor))
    if source._in_memory() is None and math.prod(shape) > most_read:
        edge = round((FEW_VOXELS / shape[0]) ** (1 / len(extent)))
        extent = tuple(slice(max((length - edge) // 2, 0), min((length + edge) // 2, length)) for length in shape[1:])
    return Voxels(key, header_of(source), shape, source.dtype, source._stored, extent)


def window_of(array: Array, window: Window) -> Array:
    """A view of all channels of `array` in a spatial `window`."""
    return numpy_if_on_host(array)[all_channels(window)]
