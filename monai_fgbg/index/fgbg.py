"""The foreground and background scan."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

import numpy as np

from .._core.arrays import Array, plain
from .._core.compiling import on_kernels_if
from .._core.limits import require_loadable
from .._core.threads import map_in_threads
from ..geometry.grid import Grid
from ..volumes.sources import Source
from .blocks import beside, compiled_scans, is_on_device, long_blocks, map_blocks, pack, readable
from .dense import like_label
from .device import MaskWalk, fgbg_pieces, fgbg_positions
from .masks import PLAIN_RULE, LabelRule, above, comparable_threshold, nan_error, scan_grid, threshold_for
from .segments import ROW_BITS, BitRows, in_rows, piece_from_rows, row_counts, row_starts
from .voxel_index import VoxelIndex, indices_from_blocks

Result = TypeVar("Result")

_ROWS_AT_ONCE = 64  # so that the scratch array stays in the cache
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
    """A `VoxelIndex` of the foreground of `label`, and one of its background where `image` exceeds `threshold`."""
    grid, rule = scan_grid(label, image), rule.for_label(label)
    if is_on_device(label):
        return indices_from_blocks(fgbg_pieces(_device_masks(label, image, threshold, rule)), grid)
    blocks = scan_bits(piece_from_rows, grid, label, image, threshold, rule)
    return indices_from_blocks(blocks, grid)


def dense_fgbg(label: Source, image: Source | None, threshold: float, rule: LabelRule) -> tuple[Array, Array]:
    """The flat positions of the foreground of `label`, and of its background where `image` exceeds `threshold`."""
    grid, rule = scan_grid(label, image), rule.for_label(label)
    require_loadable(grid.shape, "dense indices")
    voxels = readable(label)
    if math.prod(grid.shape) <= SMALL_VOXELS and isinstance(voxels, np.ndarray) and _is_in_memory(image):
        valid = None if image is None else readable(image)
        fg, bg = (mask.ravel().nonzero()[0] for mask in block_masks(voxels, valid, label, image, threshold, rule))
    elif is_on_device(label):
        fg, bg = fgbg_positions(_device_masks(label, image, threshold, rule))
    else:
        fg, bg = map(_positions, zip(*scan_bits(lambda rows: rows, grid, label, image, threshold, rule)))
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


def _device_masks(label: Source, image: Source | None, threshold: float, rule: LabelRule) -> MaskWalk:
    def walk(work: Callable[..., Any]) -> list[Any]:
        def scan(start: int, label_block: Any, image_block: Any) -> Any:
            return work(start, *block_masks(label_block, image_block, label, image, threshold, rule))

        return map_blocks(scan, (label, image))

    return walk


def scan_bits(
    keep: Callable[..., Result], grid: Grid, label: Source, image: Source | None, threshold: float, rule: LabelRule
) -> list[tuple[Result, Result]]:
    """What `keep` makes of the `BitRows` of each mask that `block_masks` gives, for each group of blocks."""
    threshold = threshold_for(image, threshold)
    compiled = compiled_scans(math.prod(grid.shape), label, image) if rule == PLAIN_RULE else None

    def scan(on_kernel: bool) -> list[tuple[Result, Result]]:
        if on_kernel:
            return _scan_compiled(compiled, keep, label, None if image is None else readable(image), threshold)
        return _scan_in_numpy(keep, label, image, threshold, rule)

    suits_kernel = compiled is not None and all(len(readable(data)) == 1 for data in (label, image) if data is not None)
    return on_kernels_if(suits_kernel, scan)


def _scan_in_numpy(
    keep: Callable[..., Result], label: Source, image: Source | None, threshold: float, rule: LabelRule
) -> list[tuple[Result, Result]]:
    """A block takes only the few long NumPy calls that read it, since threads queue for the GIL after each call."""

    def scan(start: int, label_block: Any, image_block: Any) -> _Bits:
        valid = None if image_block is None else pack(above(image_block, threshold))
        unknown = pack(rule.unknown(label_block)) if rule.ignored else None
        return _Bits(start, math.prod(label_block.shape[1:]), pack(rule.foreground(label_block, label)), valid, unknown)

    def gather(blocks: list[_Bits]) -> tuple[Result, Result]:
        firsts, voxels, marked, valid, unknown = zip(*blocks)
        starts, foreground = row_starts(firsts, marked), in_rows(marked)
        background = ~foreground
        if rule.ignored:
            background &= ~in_rows(unknown)
        background &= in_rows([_all_set(count) for count in voxels] if image is None else valid)
        return (
            keep(BitRows(starts, foreground, row_counts(foreground))),
            keep(BitRows(starts, background, row_counts(background))),
        )

    return map_blocks(scan, (label, image), gather=gather)


def _scan_compiled(
    compiled: Any, keep: Callable[..., Result], label: Source, image: np.ndarray | None, threshold: Any
) -> list[tuple[Result, Result]]:
    limit = None if image is None else comparable_threshold(image.dtype, threshold)

    def scan(start: int, label_block: Any, image_block: Any) -> tuple[Result, Result]:
        *masks, has_nan = compiled.fgbg_rows(start, label_block[0], None if image is None else image_block[0], limit)
        if has_nan:
            raise nan_error(label)
        return keep(masks[0]), keep(masks[1])

    return map_blocks(scan, (label, image), voxels=long_blocks(math.prod(plain(label).shape)))


class _Bits(NamedTuple):
    """The masks of the block at `start`, as packed bits."""

    start: int
    voxels: int
    foreground: np.ndarray
    valid: np.ndarray | None
    unknown: np.ndarray | None


@lru_cache(maxsize=4)
def _all_set(count: int) -> np.ndarray:
    bits = np.full(-(-count // 8), 255, np.uint8)
    bits[-1:] = 256 - (1 << -count % 8)
    return bits


def _is_in_memory(image: Source | None) -> bool:
    return image is None or isinstance(image, Array)


def _positions(groups: Sequence[BitRows]) -> np.ndarray:
    """Write each group's positions straight to their place in the result."""
    firsts = np.cumsum([0, *(rows.counts.sum(dtype=np.int64) for rows in groups)]).tolist()
    positions = np.empty(firsts[-1], np.int64)

    def write(number: int) -> None:
        starts, bits, counts = groups[number]
        at, seams = firsts[number], np.flatnonzero(np.diff(starts) != ROW_BITS) + 1
        cuts = sorted({*range(0, len(bits), _ROWS_AT_ONCE), *seams.tolist()})
        for low, high, count in zip(
            cuts, [*cuts[1:], len(bits)], np.add.reduceat(counts, cuts, dtype=np.int64).tolist()
        ):
            if count:
                found = np.unpackbits(bits[low:high]).view(bool).nonzero()[0]
                np.add(found, starts[low], out=positions[at : (at := at + count)])

    map_in_threads(write, range(len(groups)))
    return positions
