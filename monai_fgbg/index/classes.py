"""The scan that indexes every class in one pass."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._core.checks import whole_number
from .._core.limits import MAX_CLASSES, require_loadable
from .._core.names import describe, digits
from .._core.threads import map_in_threads
from .._core.warnings import warn
from ..rules.rule import Allow, allowing, checked_allow
from ..rules.scans import is_soft_mask, stray_classes
from ..volumes.sources import Source
from .blocks import beside, is_on_device, map_blocks, pack
from .class_runs import class_runs, only_pieces, segments_by_class
from .dense import like_label
from .device import class_keys, class_positions, device_class_runs, mask_pieces, on_host
from .masks import LabelRule, above, nan_error, scan_grid, threshold_for
from .segments import BITS_PER_RUN, piece_from_bits, piece_from_runs
from .voxel_index import VoxelIndex, index_from_pieces, voxel_index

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
    allow: Allow = None,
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
        allow: the names of :doc:`rules` that are not to refuse it.
    """
    rule = LabelRule.from_options(label_channels, ignore_values)
    scan = compact_classes if compact else dense_classes
    with allowing(checked_allow(allow)):
        return scan(label, image, image_threshold, rule, num_classes, max_samples_per_class)


def check_class_options(num_classes: int | None, max_samples_per_class: int | None) -> None:
    """Raise a ValueError unless both options are None or whole numbers within their limits."""
    if num_classes is not None:
        whole_number(num_classes, "num_classes", limit=MAX_CLASSES)
    if max_samples_per_class is not None:
        whole_number(max_samples_per_class, "max_samples_per_class", 0)


def compact_classes(
    label: Source, image: Source | None, threshold: float, rule: LabelRule, num_classes: int | None, cap: int | None
) -> list[VoxelIndex]:
    """A `VoxelIndex` for each class of `label`, where `image` exceeds `threshold`, of at most `cap` voxels."""
    check_class_options(num_classes, cap)
    grid = scan_grid(label, image)
    blocks, count = _scan(label, image, threshold, rule, num_classes, as_positions=False)
    return [_capped(voxel_index(own, grid), cap) for own in segments_by_class(blocks, count, math.prod(grid.shape))]


def dense_classes(
    label: Source, image: Source | None, threshold: float, rule: LabelRule, num_classes: int | None, cap: int | None
) -> list[Any]:
    """The flat positions of each class of `label`, where `image` exceeds `threshold`, at most `cap` of each."""
    check_class_options(num_classes, cap)
    grid = scan_grid(label, image)
    require_loadable(grid.shape, "dense indices")
    if is_on_device(label) and not cap:
        found = list(map(on_host, zip(*_scan(label, image, threshold, rule, num_classes, as_positions=True)[0])))
    else:
        indices = compact_classes(label, image, threshold, rule, num_classes, cap)
        entries = sum(map(len, indices))
        threads = 1 + entries // (1 << 20) if entries > len(indices) << 13 else 1  # short calls queue for the GIL
        found = map_in_threads(np.asarray, indices, threads)
    return [like_label(flat, label, grid, with_metadata=False) for flat in found]


def _scan(
    label: Source, image: Source | None, threshold: float, rule: LabelRule, num_classes: int | None, as_positions: bool
) -> tuple[Sequence[Any], int]:
    """The `ClassRuns` of each block, or each class's positions in it on the label's device; and the class count."""
    threshold, rule = threshold_for(image, threshold), rule.for_label(label)
    channels = rule.chosen_channels(label.shape[0])
    if len(channels) == 1 and num_classes is None:
        raise ValueError(f"The {describe('label', label)} has one channel, so it is not one-hot: give num_classes.")
    count = len(channels) if len(channels) > 1 else int(num_classes or 0)

    def encode(start: int, mask: Any) -> Any:
        if as_positions:
            return mask.reshape(-1).nonzero()[:, 0] + start
        return piece_from_bits(start, pack(mask)) if isinstance(mask, np.ndarray) else mask_pieces(start, [mask])[0]

    def scan(start: int, block: Any, image_block: Any) -> tuple[Any, np.ndarray]:
        valid = None if image_block is None else beside(above(image_block, threshold), block)
        if len(channels) > 1:
            masks = (rule.marked(block[channel], label) for channel in channels)
            parts = [encode(start, mask if valid is None else mask & valid) for mask in masks]
            return parts if as_positions else only_pieces(start, dict(enumerate(parts))), np.empty(0)
        if isinstance(block, np.ndarray):
            found, strays = class_runs(start, block[channels[0]], valid, count, rule)
            return found, _few(strays)
        keys, strays = class_keys(block[channels[0]], valid, count, rule)
        return (class_positions if as_positions else device_class_runs)(start, keys, count), _few(strays)

    blocks, strays = zip(*map_blocks(scan, (label, image)))
    _check_strays(np.unique(np.concatenate(strays)), count, label)
    return blocks, count


def _few(strays: np.ndarray) -> np.ndarray:
    return strays if len(strays) <= _SHOWN else np.append(strays[:_SHOWN], strays[-1])


def _check_strays(values: np.ndarray, count: int, label: Source) -> None:
    if not len(values):
        return
    if np.isnan(values[-1]):
        raise nan_error(label)
    stray_classes(label, values, count)
    if stray_classes.is_allowed or is_soft_mask(values, count):
        return
    shown = ", ".join(map(digits, values[:_SHOWN])) + (", ..." if len(values) > _SHOWN else "")
    warn(
        f"The {describe('label', label)} holds values that are no class from 0 to {count - 1} and are never drawn: "
        f"{shown}. If they mark voxels that are not annotated, pass them as ignore_values; or else raise num_classes.",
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
