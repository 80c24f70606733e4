"""The scan that chooses centers by how much foreground their whole patch holds."""

from __future__ import annotations

import bisect
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from .._core.arrays import to_numpy
from .._core.limits import require_loadable
from .._core.names import describe
from .._core.warnings import warn
from ..geometry.grid import Shape, resolve_size
from ..volumes.sources import Source
from .blocks import BLOCK_VOXELS, beside, flatten, map_blocks, pack
from .masks import LabelRule, above, scan_grid, threshold_for
from .segments import piece_from_bits
from .voxel_index import VoxelIndex, indices_from_blocks


def content_indices(
    label: Source,
    image: Source | None,
    threshold: float,
    rule: LabelRule,
    spatial_size: Sequence[int] | int,
    min_fraction: float | None,
    max_fraction: float,
) -> tuple[VoxelIndex, VoxelIndex]:
    """The centers of positive and of negative patches, one for each place where a patch fits."""
    grid, rule = scan_grid(label, image), rule.for_label(label)
    require_loadable(grid.shape, f"the {describe('label', label)}")
    size = resolve_size(spatial_size, grid.shape)
    window = tuple(map(min, size, grid.shape))
    voxels = math.prod(window)
    # Counts are compared, not fractions; these are the counts at which ``count / voxels`` crosses each limit.
    counts = range(voxels + 1)
    least = 1 if min_fraction is None else bisect.bisect_left(counts, min_fraction, key=lambda n: n / voxels)
    most = bisect.bisect_right(counts, max_fraction, key=lambda n: n / voxels) - 1

    foreground, allowed = _masks(label, image, threshold_for(image, threshold), rule, grid.shape)
    plane = math.prod(grid.shape[1:])
    blocks, fullest, emptiest = [], 0, voxels + 1
    for first, sums in _window_sums(foreground, window):
        row = first + window[0] // 2
        centers = (slice(None), *(slice(w // 2, w // 2 + n) for w, n in zip(window[1:], sums.shape[1:])))
        eligible = True if allowed is None else allowed[row : row + len(sums)][centers]
        pieces = []
        for chosen in (sums >= least, (sums <= most) & eligible):
            mask = np.zeros((len(sums), *grid.shape[1:]), bool)
            mask[centers] = chosen
            pieces.append(piece_from_bits(row * plane, pack(mask)))
        blocks.append(pieces)
        fullest = max(fullest, int(sums.max()))
        emptiest = min(emptiest, int(sums.min(initial=voxels + 1, where=eligible)))

    positives, negatives = indices_from_blocks(blocks, grid, size)
    case = f"No patch of size {size} in the {describe('label', label)}"
    if not len(positives):
        wanted = "any" if min_fraction is None else f"min_fg_fraction={min_fraction:g}"
        warn(f"{case} holds {wanted} foreground; the best fraction is {fullest / voxels:.6g}.", stacklevel=3)
    if not len(negatives):
        best = f"the best fraction is {emptiest / voxels:.6g}"
        if emptiest > voxels:
            best = "every center is ignored or not above image_threshold"
        warn(f"{case} stays within max_fg_fraction={max_fraction:g}; {best}.", stacklevel=3)
    return positives, negatives


def _masks(
    label: Source, image: Source | None, threshold: float, rule: LabelRule, shape: Shape
) -> tuple[np.ndarray, np.ndarray | None]:
    """The foreground, and where the center of a negative may be (None for anywhere)."""
    foreground = np.empty(shape, bool)
    allowed = np.ones(shape, bool) if rule.ignored or image is not None else None

    def scan(start: int, label_block: Any, image_block: Any) -> None:
        mask = rule.foreground(label_block, label)
        span = slice(start, start + math.prod(mask.shape))
        foreground.reshape(-1)[span] = to_numpy(flatten(mask))
        if allowed is not None and rule.ignored:
            allowed.reshape(-1)[span] &= ~to_numpy(flatten(rule.unknown(label_block)))
        if allowed is not None and image_block is not None:
            allowed.reshape(-1)[span] &= beside(flatten(above(image_block, threshold)), allowed)

    map_blocks(scan, (label, image))
    return foreground, allowed


def _window_sums(mask: np.ndarray, window: Shape) -> Iterator[tuple[int, np.ndarray]]:
    """Slabs of the foreground count of every window, each with its first row. The cost does not depend on `window`."""
    # Running sums may wrap around; their differences are right as long as one window's count fits.
    dtype: Any = np.uint32 if math.prod(window) < 2**32 - 1 else np.uint64
    rows = len(mask) - window[0] + 1
    step = max(BLOCK_VOXELS // 4 // math.prod(mask.shape[1:]), 1)
    carried = mask[: window[0] - 1].sum(axis=0, dtype=dtype)
    for low in range(0, rows, step):
        high = min(low + step, rows)
        sums: Any = mask[low + window[0] - 1 : high + window[0] - 1].astype(dtype)
        sums[1:] -= mask[low : high - 1]
        sums[:1] += carried
        if len(sums) > 1:
            np.cumsum(sums, axis=0, out=sums)
        carried = sums[-1:] - mask[high - 1 : high]
        for axis in range(1, mask.ndim):
            running: Any = np.moveaxis(np.cumsum(sums, axis=axis, dtype=dtype), axis, 0)
            windows = running[window[axis] - 1 :].copy("K")
            windows[1:] -= running[: -window[axis]]
            sums = np.moveaxis(windows, 0, axis)
        yield low, sums
