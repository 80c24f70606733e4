"""Counting the voxels of each class that are in both a prediction and its label, in the prediction, and in the label.

The counts also show whether every value is 0, 1 or a class, so the voxels are read only once.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from .._core.arrays import memory_order, plain, to_numpy
from .._core.threads import map_in_threads
from .classes import Classes

_BLOCK_VOXELS = 1 << 18  # the masks of a block stay in the cache
_FEW_CLASSES = 3  # for more, maps are counted by their runs


class Overlaps(NamedTuple):
    """`counts` has the shape (3, samples, scored classes). `strays` has a sample, 0 or 1 for its label, and values."""

    counts: torch.Tensor
    strays: list[tuple[int, int, list[Any]]]


def overlaps(y_pred: torch.Tensor, y: torch.Tensor, classes: Classes) -> Overlaps:
    """The counts of two batches, on the device of `y_pred`."""
    y_pred, y = plain(y_pred), plain(y)
    if not y_pred.is_cpu:
        return _on_device(y_pred, y.to(y_pred.device), classes)
    arrays = [array.view(np.uint8) if array.dtype == bool else array for array in (to_numpy(y_pred), to_numpy(y))]
    counts, strays = np.zeros((3, len(y), len(classes.scored)), np.int64), []
    if not y.numel():
        return Overlaps(torch.from_numpy(counts), [])
    axes = memory_order(arrays[0], 2)
    prediction, label = (array.transpose(axes).squeeze(_leading_ones(array.transpose(axes))) for array in arrays)
    planes = max(_BLOCK_VOXELS // math.prod(label.shape[3:]), 1)
    blocks = [(sample, slice(at, at + planes)) for sample in range(len(y)) for at in range(0, label.shape[2], planes)]
    count = _by_runs if y_pred.shape[1] == y.shape[1] == 1 and classes.count > _FEW_CLASSES else _by_masks
    results = map_in_threads(
        lambda block: count([array[block[0], :, block[1]] for array in (prediction, label)], classes),
        blocks,
        limit=y.numel() // _BLOCK_VOXELS,
    )
    for (sample, _), (found, both_strays) in zip(blocks, results):
        counts[:, sample] += found
        strays += [(sample, role, values) for role, values in enumerate(both_strays) if values]
    return Overlaps(torch.from_numpy(counts), strays)


def _leading_ones(batch: np.ndarray) -> tuple[int, ...]:
    """The spatial axes of length 1, along which no blocks could be cut."""
    return tuple(axis for axis in range(2, batch.ndim - 1) if batch.shape[axis] == 1)


def _by_masks(pair: Sequence[np.ndarray], classes: Classes) -> tuple[np.ndarray, list[list[Any]]]:
    heeded, counts = classes.heeded(pair[1]), []
    strays: list[list[Any]] = [[], []]
    explained = [0, 0]  # the voxels of each map that have a class other than 0
    for number in classes.scored:
        masks, sizes = [], []
        for role, block in enumerate(pair):
            masks.append(mask := block[0] == number if len(block) == 1 else block[number] != 0)
            sizes.append(size := int(np.count_nonzero(mask)))
            if len(block) == 1:
                explained[role] += size if number else 0
            elif size and size != np.count_nonzero(block[number] == 1):
                strays[role] += classes.strays_in(block[number], False)
        if heeded is not None:
            sizes = [int(np.count_nonzero(np.logical_and(mask, heeded, out=mask))) for mask in masks]
        counts.append((np.count_nonzero(masks[0] & masks[1]) if all(sizes) else 0, *sizes))
    for role, block in enumerate(pair):
        if len(block) == 1 and explained[role] != np.count_nonzero(block != 0):
            strays[role] += classes.strays_in(block, True)
    return np.array(counts).T, strays


def _by_runs(pair: Sequence[np.ndarray], classes: Classes) -> tuple[np.ndarray, list[list[Any]]]:
    prediction, label = (block.ravel() for block in pair)
    opens = np.ones(len(label) + 1, bool)
    np.not_equal(prediction[1:], prediction[:-1], out=opens[1:-1])
    opens[1:-1] |= label[1:] != label[:-1]
    edges = opens.nonzero()[0]
    lengths, values = (edges[1:] - edges[:-1]).astype(float), [voxels[edges[:-1]] for voxels in (prediction, label)]
    if classes.ignored is not None:
        lengths *= values[1] != classes.ignored
    numbers, strays = [], []
    for each in values:
        with np.errstate(invalid="ignore"):
            whole = each.astype(np.intp)
        is_class = (whole == each) & (whole >= 0) & (whole < classes.count)
        numbers.append(whole if (is_clean := is_class.all()) else np.where(is_class, whole, classes.count))
        strays.append([] if is_clean else classes.strays_in(each, True))
    weighted = (numbers[0], lengths * (numbers[0] == numbers[1])), (numbers[0], lengths), (numbers[1], lengths)
    counts = np.array([np.bincount(each, weights, classes.count + 1) for each, weights in weighted], np.int64)
    return counts[:, classes.scored.start : classes.count], strays


def _on_device(y_pred: torch.Tensor, y: torch.Tensor, classes: Classes) -> Overlaps:
    """All samples at once. The only transfer tells the host whether there are stray values."""
    pair = [_wide_enough(batch, classes).flatten(2).transpose(0, 1) for batch in (y_pred, y)]
    heeded, counts = classes.heeded(pair[1]), []
    for number in classes.scored:
        masks = [batch[0] == number if len(batch) == 1 else batch[number] != 0 for batch in pair]
        masks = masks if heeded is None else [mask & heeded for mask in masks]
        counts.append(torch.stack([mask.sum(1) for mask in (masks[0] & masks[1], *masks)]))
    channels = [
        (role, batch[number], len(batch) == 1)
        for role, batch in enumerate(pair)
        for number in ([0] if len(batch) == 1 else classes.scored)
    ]
    has_strays = torch.stack([classes.is_stray(values, is_map).any(1) for _, values, is_map in channels]).tolist()
    strays = [
        (sample, role, classes.strays_in(values[sample], is_map))
        for (role, values, is_map), flags in zip(channels, has_strays)
        for sample in np.flatnonzero(flags).tolist()
    ]
    return Overlaps(torch.stack(counts, -1), strays)


def _wide_enough(batch: torch.Tensor, classes: Classes) -> torch.Tensor:
    """Torch wraps a number around to the dtype that it is compared with, so that 255 would equal -1."""
    if batch.shape[1] > 1 or batch.dtype in (torch.int32, torch.int64, torch.float32, torch.float64):
        return batch
    fits_a_byte = batch.dtype in (torch.uint8, torch.bool) and classes.count < 256 and 0 <= (classes.ignored or 0) < 256
    return batch.to(torch.uint8 if fits_a_byte else torch.float32)
