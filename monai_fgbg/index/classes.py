"""The scan that indexes every class in one pass."""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._core.checks import MAX_CLASSES, whole_number
from .._core.naming import describe
from .._core.threads import map_in_threads
from ..volumes.sources import Source
from .blocks import beside, flatten, is_on_device, map_blocks, pack
from .dense import like_label
from .device import class_keys, class_pieces, class_positions, mask_pieces, on_host
from .masks import LabelRule, above, nan_error, scan_grid, threshold_for
from .runs import find_runs
from .segments import BITS_PER_RUN, Piece, piece_from_bits, piece_from_runs
from .voxel_index import VoxelIndex, index_from_pieces

BlockResult = tuple[dict[int, Any], np.ndarray]  # a part per class present, and the values that are no class

_SHOWN = 8


def map_classes_to_indices(
    label: Source,
    num_classes: int | None = None,
    image: Source | None = None,
    image_threshold: float = 0.0,
    max_samples_per_class: int | None = None,
    *,
    compact: bool = False,
    ignore_values: Sequence[float] | None = None,
    label_channels: Sequence[int] | None = None,
) -> list[Any]:
    """The flat positions of each class of a channel-first `label`, on the CPU.

    Args:
        label: one channel of class numbers, or one channel per class.
        num_classes: needed for a label with one channel.
        image: if given, only voxels where some channel of it exceeds `image_threshold` count.
        image_threshold: see `image`.
        max_samples_per_class: keep at most this many evenly spaced entries per class.
        compact: return `VoxelIndex` objects instead of int64 arrays or tensors.
        ignore_values: label values that belong to no class.
        label_channels: the channels to take as the label.
    """
    rule = LabelRule.from_options(label_channels, ignore_values)
    scan = compact_classes if compact else dense_classes
    return scan(label, image, image_threshold, rule, num_classes, max_samples_per_class)


def check_class_options(num_classes: int | None, max_samples_per_class: int | None) -> None:
    if num_classes is not None:
        whole_number(num_classes, "num_classes", limit=MAX_CLASSES)
    if max_samples_per_class is not None:
        whole_number(max_samples_per_class, "max_samples_per_class", 0)


def compact_classes(
    label: Source, image: Source | None, threshold: float, rule: LabelRule, num_classes: int | None, cap: int | None
) -> list[VoxelIndex]:
    check_class_options(num_classes, cap)
    grid = scan_grid(label, image)
    pieces = _scan(label, image, threshold, rule, num_classes, as_positions=False)
    return [_capped(index_from_pieces(own, grid), cap) for own in pieces]


def dense_classes(
    label: Source, image: Source | None, threshold: float, rule: LabelRule, num_classes: int | None, cap: int | None
) -> list[Any]:
    check_class_options(num_classes, cap)
    grid = scan_grid(label, image)
    if is_on_device(label) and not cap:
        found = list(map(on_host, _scan(label, image, threshold, rule, num_classes, as_positions=True)))
    else:
        indices = compact_classes(label, image, threshold, rule, num_classes, cap)
        found = map_in_threads(np.asarray, indices, 1 + sum(map(len, indices)) // (1 << 20))
    return [like_label(flat, label, grid, with_metadata=False) for flat in found]


def _scan(
    label: Source, image: Source | None, threshold: float, rule: LabelRule, num_classes: int | None, as_positions: bool
) -> list[list[Any]]:
    """For each class, what the blocks hold of it: pieces, or tensors of positions on the label's device."""
    threshold = threshold_for(image, threshold)
    channels = rule.chosen_channels(label.shape[0])
    if len(channels) == 1 and num_classes is None:
        raise ValueError(f"The {describe('label', label)} has one channel, so it is not one-hot: give num_classes.")
    count = len(channels) if len(channels) > 1 else int(num_classes or 0)

    def encode(start: int, mask: Any) -> Any:
        if as_positions:
            return mask.reshape(-1).nonzero()[:, 0] + start
        return piece_from_bits(start, pack(mask)) if isinstance(mask, np.ndarray) else mask_pieces(start, [mask])[0]

    def scan(start: int, block: Any, image_block: Any) -> BlockResult:
        valid = None if image_block is None else beside(above(image_block, threshold), block)
        if len(channels) > 1:
            masks = (rule.marked(block[channel], label) for channel in channels)
            return dict(enumerate(encode(start, mask if valid is None else mask & valid) for mask in masks)), np.empty(
                0
            )
        if isinstance(block, np.ndarray):
            return _scan_numbers(start, block[channels[0]], valid, count, rule)
        keys, strays = class_keys(block[channels[0]], valid, count, rule)
        return (class_positions if as_positions else class_pieces)(start, keys, count), _few(strays)

    blocks, strays = zip(*map_blocks(scan, (label, image)))
    _warn_of_strays(np.unique(np.concatenate(strays)), count, label)
    found: list[list[Any]] = [[] for _ in range(count)]
    for block in blocks:
        for number, part in block.items():
            found[number].append(part)
    return found


def _few(strays: np.ndarray) -> np.ndarray:
    return strays if len(strays) <= _SHOWN else np.append(strays[:_SHOWN], strays[-1])


def _scan_numbers(start: int, channel: Any, valid: Any, count: int, rule: LabelRule) -> BlockResult:
    """One block of a label that holds class numbers."""
    flat = flatten(channel)
    valid = None if valid is None else flatten(valid)
    starts, lengths, values = find_runs(flat, valid)
    values = values.astype(np.result_type(values.dtype, np.uint8 if values.dtype.kind != "f" else np.float32))
    known = (values >= 0) & (values < count)
    if values.dtype.kind == "f":
        known &= values == np.floor(values)
    strays = values[:0]
    if rule.ignored or not known.all():
        heeded = ~rule.is_ignored(values) if rule.ignored else True
        strays = np.unique(values[~known & heeded])
        known &= heeded
        starts, lengths, values = starts[known], lengths[known], values[known]

    numbers = values.astype(np.min_scalar_type(count))  # narrow keys get NumPy's radix sort
    order = numbers.argsort(kind="stable")
    starts, lengths = starts[order] + start, lengths[order]
    solid = piece_from_runs(starts, lengths)
    runs = np.bincount(numbers.astype(np.intp))
    pieces, low = {}, 0
    for number in runs.nonzero()[0].tolist():
        high = low + int(runs[number])
        if (high - low) * BITS_PER_RUN > len(flat):
            mask = flat == number
            pieces[number] = piece_from_bits(start, pack(mask if valid is None else mask & valid))
        else:
            pieces[number] = Piece(starts[low:high], lengths[low:high], solid.mixed[low:high], solid.rows)
        low = high
    return pieces, _few(strays)


def _warn_of_strays(values: np.ndarray, count: int, label: Source) -> None:
    if not len(values):
        return
    if np.isnan(values[-1]):
        raise nan_error(label)
    causes = []
    if (values != np.floor(values)).any():
        causes.append("Fractions usually come from resampling a label without mode='nearest'.")
    if values[-1] >= count:
        causes.append("num_classes may be too small; it counts the background too.")
    if values[0] < 0 or not causes:
        causes.append("If they mark voxels that are not annotated, pass them as ignore_values.")
    shown = ", ".join(f"{value:g}" for value in values[:_SHOWN]) + (", ..." if len(values) > _SHOWN else "")
    warnings.warn(
        f"The {describe('label', label)} holds values that are no class from 0 to {count - 1} and are never drawn: "
        f"{shown}. {' '.join(causes)}",
        stacklevel=3,
    )


def _capped(index: VoxelIndex, cap: int | None) -> VoxelIndex:
    if not cap or len(index) <= cap:
        return index
    kept = index[np.rint(np.linspace(0, len(index) - 1, int(cap))).astype(np.int64)]
    voxels = math.prod(index.spatial_shape)
    if len(kept) * BITS_PER_RUN <= voxels:
        return index_from_pieces([piece_from_runs(kept, np.ones_like(kept))], index._grid)
    mask = np.zeros(voxels, bool)
    mask[kept] = True
    return index_from_pieces([piece_from_bits(0, pack(mask))], index._grid)
