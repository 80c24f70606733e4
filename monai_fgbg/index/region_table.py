"""Statistics of every region, from runs: each block is reduced by id, then the blocks' tables are."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from .._core.arrays import to_numpy
from .._core.naming import describe
from ..geometry.grid import Shape
from ..volumes.sources import Source
from .blocks import BLOCK_VOXELS, flatten, map_blocks
from .components import check_connectivity, connected_components, id_runs
from .masks import scan_grid

Columns = dict[str, np.ndarray]


def region_table(
    label: Source, image: Source | None = None, *, connected: bool = False, connectivity: int | None = None
) -> Columns:
    """One row per region of `label`, as NumPy columns named and valued like scikit-image's `regionprops_table`.

    The columns are ``label``, ``area``, ``centroid-*`` and ``bbox-*``; with `image` also ``intensity_mean``, or
    ``intensity_mean-*`` for several channels.

    Args:
        label: channel-first with one channel of whole ids; 0 is background.
        image: channel-first, on the same grid.
        connected: first split each value into connected components, numbered in raster order.
        connectivity: on how many axes two neighbors may differ; by default on all.
    """
    check_connectivity(connected, connectivity)
    shape = scan_grid(label, image).shape
    if label.shape[0] != 1:
        raise ValueError(
            f"The {describe('label', label)} has shape {tuple(label.shape)}, but region ids come in one channel. "
            "Add the channel axis with EnsureChannelFirstd, or turn a one-hot label into ids with argmax."
        )
    ids = connected_components(label, shape, 0, connectivity)[0][None] if connected else label

    def scan(start: int, block: Any, image_block: Any) -> Columns:
        return _reduce_by_label([_run_columns(start, block[0], image_block, shape, label)])

    # A run needs far more scratch than a voxel, so blocks stay a small part of the label.
    voxels = min(max(math.prod(shape) // 32, 1 << 14), BLOCK_VOXELS)
    table = _reduce_by_label(map_blocks(scan, (ids, image), voxels=voxels))
    for name in table:
        if name.startswith(("centroid", "intensity")):
            table[name] /= table["area"]
        elif name.startswith("bbox"):
            table[name] = table[name].astype(np.int64)
    return table


def _run_columns(start: int, channel: Any, image_block: Any, shape: Shape, label: Source) -> Columns:
    """A row for each run, with sums in place of means."""
    all_starts, lengths, ids = id_runs(channel, label, row_length=channel.shape[-1])
    kept = ids.nonzero()[0]
    lengths = lengths[kept]
    coordinate = np.int32 if max(shape) < 2**31 else np.int64
    lows = [axis.astype(coordinate) for axis in np.unravel_index(all_starts[kept] + start, shape)] if len(kept) else []
    lows = lows or [np.empty(0, coordinate)] * len(shape)
    area = lengths.astype(np.float64)

    columns = {"label": ids[kept], "area": area}
    columns |= {f"centroid-{axis}": low * area for axis, low in enumerate(lows)}
    columns[f"centroid-{len(shape) - 1}"] += area * (area - 1) / 2
    highs = [*(low + 1 for low in lows[:-1]), lows[-1] + lengths.astype(coordinate)]
    columns |= {f"bbox-{number}": edge for number, edge in enumerate(lows + highs)}
    for number in range(0 if image_block is None else len(image_block)):
        name = "intensity_mean" if len(image_block) == 1 else f"intensity_mean-{number}"
        columns[name] = np.add.reduceat(flatten(to_numpy(image_block[number])), all_starts, dtype=np.float64)[kept]
    return columns


def _reduce_by_label(tables: list[Columns]) -> Columns:
    """Merge rows of equal label. It consumes `tables` column by column, so that they and the result never coexist."""

    def pop(name: str) -> np.ndarray:
        parts = [table.pop(name) for table in tables]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    labels, rows = _distinct(pop("label"))
    rank = sum(name.startswith("centroid") for name in tables[0])
    merged = {"label": labels}
    for name in list(tables[0]):
        values = pop(name)
        if name.startswith("bbox"):
            merged[name] = np.empty(len(labels), values.dtype)
            merged[name][rows] = values
            (np.minimum if int(name[5:]) < rank else np.maximum).at(merged[name], rows, values)
        else:
            merged[name] = np.bincount(rows, values, len(labels)).astype(np.float64, copy=False)
    return merged


def _distinct(ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """``np.unique(ids, return_inverse=True)``, without sorting where the ids are close together."""
    if not len(ids) or (span := int(ids.max() - (lowest := ids.min())) + 1) > 4 * len(ids):
        return np.unique(ids, return_inverse=True)
    ids -= lowest
    present = np.zeros(span, bool)
    present[ids] = True
    return present.nonzero()[0] + lowest, (present.cumsum() - 1)[ids]
