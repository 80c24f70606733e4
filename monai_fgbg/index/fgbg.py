"""The foreground and background scan."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from .._core.arrays import Array
from .._core.threads import map_in_threads
from ..volumes.sources import Source
from .blocks import beside, map_blocks, pack, readable
from .dense import like_label
from .masks import LabelRule, above, scan_grid, threshold_for
from .segments import piece_from_bits
from .voxel_index import VoxelIndex, indices_from_blocks

Result = TypeVar("Result")

SMALL_VOXELS = 1 << 17  # below this, blocks and bits cost more than they save


def map_binary_to_indices(
    label: Source,
    image: Source | None = None,
    image_threshold: float = 0.0,
    *,
    compact: bool = False,
    ignore_values: Sequence[float] | None = None,
    label_channels: Sequence[int] | None = None,
) -> tuple[Any, Any]:
    """The flat positions of the foreground and of the background of a channel-first `label`, on the CPU.

    Args:
        label: nonzero is foreground. Of several channels, the first is taken as one-hot background.
        image: if given, background is only where some channel of it exceeds `image_threshold`.
        image_threshold: see `image`.
        compact: return two `VoxelIndex` objects instead of int64 arrays or tensors.
        ignore_values: label values that are neither foreground nor background.
        label_channels: the channels that are foreground.
    """
    rule = LabelRule.from_options(label_channels, ignore_values)
    return (compact_fgbg if compact else dense_fgbg)(label, image, image_threshold, rule)


def compact_fgbg(
    label: Source, image: Source | None, threshold: float, rule: LabelRule
) -> tuple[VoxelIndex, VoxelIndex]:
    grid = scan_grid(label, image)
    blocks = scan_bits(piece_from_bits, label, image, threshold, rule)
    return indices_from_blocks(blocks, grid)


def dense_fgbg(label: Source, image: Source | None, threshold: float, rule: LabelRule) -> tuple[Array, Array]:
    grid = scan_grid(label, image)
    voxels = readable(label)
    if math.prod(grid.shape) <= SMALL_VOXELS and isinstance(voxels, np.ndarray) and _is_in_memory(image):
        valid = None if image is None else readable(image)
        fg, bg = (mask.ravel().nonzero()[0] for mask in block_masks(voxels, valid, label, image, threshold, rule))
    else:
        fg, bg = map(_positions, zip(*scan_bits(_counted, label, image, threshold, rule)))
    return like_label(fg, label, grid, with_metadata=True), like_label(bg, label, grid, with_metadata=True)


def block_masks(
    label_block: Any, image_block: Any, label: Source, image: Source | None, threshold: float, rule: LabelRule
) -> tuple[Any, Any]:
    """The foreground and background of one block, as boolean masks."""
    foreground = rule.foreground(label_block, label)
    background = ~foreground
    if rule.ignored:
        background &= ~rule.unknown(label_block)
    if image_block is not None:
        background &= beside(above(image_block, threshold_for(image, threshold)), background)
    return foreground, background


def scan_bits(
    keep: Callable[..., Result], label: Source, image: Source | None, threshold: float, rule: LabelRule
) -> list[tuple[Result, Result]]:
    """The masks that `block_masks` gives, combined as bits for speed.

    For each mask and each group of blocks, the result holds ``keep(*blocks)``; a block is its flat start and its bits.
    """
    threshold = threshold_for(image, threshold)

    def scan(start: int, label_block: Any, image_block: Any) -> tuple[Any, Any]:
        foreground = pack(rule.foreground(label_block, label))
        background = ~foreground
        if rule.ignored:
            background &= ~pack(rule.unknown(label_block))
        if image_block is not None:
            background &= pack(above(image_block, threshold))
        elif spare_bits := -math.prod(label_block.shape[1:]) % 8:
            background[-1] &= 256 - (1 << spare_bits)
        return (start, foreground), (start, background)

    return map_blocks(scan, (label, image), gather=lambda group: tuple(keep(*blocks) for blocks in zip(*group)))


def _is_in_memory(image: Source | None) -> bool:
    return image is None or isinstance(image, Array)


def _counted(*blocks: tuple[int, np.ndarray]) -> list[tuple[int, np.ndarray, int]]:
    counted = []
    for start, bits in blocks:
        words = len(bits) // 8 * 8
        count = np.bitwise_count(bits[:words].view(np.uint64)).sum() + np.bitwise_count(bits[words:]).sum()
        counted.append((start, bits, int(count)))
    return counted


def _positions(groups: Sequence[list[tuple[int, np.ndarray, int]]]) -> np.ndarray:
    """Write each block's positions straight to their place in the result."""
    blocks = [block for group in groups for block in group]
    ends = np.cumsum([count for _, _, count in blocks]).tolist()
    positions = np.empty(ends[-1], np.int64)

    def write(number: int) -> None:
        start, bits, count = blocks[number]
        at = ends[number] - count
        for low in range(0, len(bits) if count else 0, 1 << 14):  # so that the scratch array stays in the cache
            found = np.unpackbits(bits[low : low + (1 << 14)]).view(bool).nonzero()[0]
            np.add(found, start + 8 * low, out=positions[at : at + len(found)])
            at += len(found)

    map_in_threads(write, range(len(blocks)))
    return positions
