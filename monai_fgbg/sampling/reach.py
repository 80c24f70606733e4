"""Weight that no patch can reach, since weights count only where a whole patch fits around them."""

from __future__ import annotations

import bisect
import math
from typing import Any

import numpy as np

from .._core.arrays import to_numpy
from .._core.names import describe
from .._core.warnings import is_check_due, warn_once
from ..index.blocks import BLOCK_VOXELS, read_block, readable
from ..volumes.sources import Source
from ..volumes.volume import Volume
from .controls import Request
from .weighted import center_region

CELLS_PER_AXIS = 64
TOLERATED_SHARE = 0.01


def warn_of_unreachable_weight(transform: Any, weight_map: Source, request: Request) -> None:
    """Warn if much of the weight of `weight_map` lies too near the border to be the center of a patch."""
    if request.controls.keep_center or not is_check_due(transform, "border", first=4):
        return
    share = _unreachable_share(weight_map, request)
    if share > TOLERATED_SHARE:
        warn_once(
            transform,
            "border",
            f"{share:.0%} of the weight in the {describe('weight map', weight_map)} lies too near the border to be "
            f"drawn for a patch of size {request.size}, and no other patch covers it. Pass keep_center=True to draw "
            "there too.",
        )


def _unreachable_share(weight_map: Source, request: Request) -> float:
    """It is judged on a grid of cells, and a cell that a patch may touch counts as reached."""
    region = center_region(request)
    edges = [
        np.unique([*np.linspace(0, length, CELLS_PER_AXIS, endpoint=False).astype(int), axis.start, axis.stop, length])
        for axis, length in zip(region, request.shape)
    ]
    sums = _cell_sums(weight_map, edges)
    inside = tuple(slice(*cuts.searchsorted([axis.start, axis.stop])) for cuts, axis in zip(edges, region))
    reached = np.zeros(sums.shape, np.float32)
    reached[inside] = sums[inside] > 0
    if not (reached.any() and np.isfinite(sums).all() and sums.min() >= 0):
        return 0.0  # such maps have warnings of their own
    for axis, (cuts, patch) in enumerate(zip(edges, request.size)):
        gaps = np.maximum(cuts[:-1, None] - cuts[None, 1:], cuts[None, :-1] - cuts[1:, None])
        near = (gaps <= (1 + request.controls.jitter) * (patch // 2)).astype(np.float32)
        reached = np.moveaxis(np.tensordot(near, reached, (1, axis)), 0, axis)
    return float(sums[reached == 0].sum() / sums.sum())


def _cell_sums(weight_map: Source, edges: list[np.ndarray]) -> np.ndarray:
    source = readable(weight_map)
    rest = [slice(0, int(cuts[-1])) for cuts in edges[1:]]
    thickness = source._grain()[0] if isinstance(source, Volume) else 1  # a gzipped file is read only once
    sums = np.zeros([len(cuts) - 1 for cuts in edges])
    cuts = edges[0].tolist()
    step = max(thickness, BLOCK_VOXELS // math.prod(axis.stop for axis in rest), 1)
    for low in range(0, cuts[-1], step):
        block = read_block(source, (slice(low, min(low + step, cuts[-1])), *rest))[0]
        for cell in range(bisect.bisect_right(cuts, low) - 1, bisect.bisect_left(cuts, low + len(block))):
            with np.errstate(invalid="ignore", over="ignore"):
                plane = to_numpy(block[max(cuts[cell] - low, 0) : cuts[cell + 1] - low].sum(0)[None])
                for axis, starts in enumerate(edges[1:], 1):
                    plane = np.add.reduceat(plane, starts[:-1], axis, np.float64)
                sums[cell] += plane[0]
    return sums
