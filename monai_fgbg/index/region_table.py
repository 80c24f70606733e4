"""Statistics of every region, from runs: each block is reduced by id, then the blocks' tables are."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from monai.utils import ensure_tuple

from .._core.arrays import plain, to_numpy
from .._core.names import describe
from ..geometry.grid import Shape
from ..rules.rule import Allow, allowing, checked_allow
from ..volumes.sources import Source
from .blocks import BLOCK_VOXELS, beside, flatten, is_on_device, map_blocks
from .components import check_connectivity, connected_components, id_runs, with_exact_ids
from .masks import PLAIN_RULE, scan_grid
from .reductions import MAX, MIN, SUM, Runs, by_row, converted, distinct, joined

Columns = dict[str, Any]

STATISTICS = ("mean", "min", "max", "std")
DEVICE_BLOCK_VOXELS = 1 << 24


def region_table(
    label: Source,
    image: Source | None = None,
    *,
    connected: bool = False,
    connectivity: int | None = None,
    intensity: Sequence[str] | str = "mean",
    allow: Allow = None,
) -> dict[str, np.ndarray]:
    """One row per region of `label`, as NumPy columns named and valued like scikit-image's `regionprops_table`.

    The columns are ``label``, ``area``, ``centroid-*`` and ``bbox-*``; with `image` also ``intensity_mean``, or
    ``intensity_mean-*`` for several channels. A label on a GPU is reduced there, and only the table comes back.

    Args:
        label: channel-first with one channel of whole ids; 0 is background.
        image: channel-first, on the same grid.
        connected: first split each value into connected components, numbered in raster order.
        connectivity: on how many axes two neighbors may differ; by default on all.
        intensity: any of ``"mean"``, ``"min"``, ``"max"`` and ``"std"``. Each gives ``intensity_*`` columns.
        allow: the names of :doc:`rules` that are not to refuse it.
    """
    check_connectivity(connected, connectivity)
    statistics, allowed = checked_statistics(intensity), checked_allow(allow)
    if image is None and statistics != ("mean",):
        raise ValueError(f"intensity={intensity!r} needs an image.")
    shape = scan_grid(label, image).shape
    if label.shape[0] != 1:
        raise ValueError(
            f"The {describe('label', label)} has shape {tuple(label.shape)}, but region ids come in one channel. "
            "Add the channel axis with EnsureChannelFirstd, or turn a one-hot label into ids with argmax."
        )
    ids, rule = with_exact_ids(label), PLAIN_RULE.for_label(label)
    if connected:
        with allowing(allowed):
            ids = connected_components(ids, shape, 0, connectivity, rule)[0][None]
    device = plain(label).device if is_on_device(label) else None
    device = None if device is None or device.type == "mps" else device  # it has no float64

    def scan(start: int, block: Any, image_block: Any) -> Columns:
        if device is None:
            block = to_numpy(block)
        elif isinstance(block, np.ndarray):  # components, which are found on the host
            block = torch.from_numpy(block.astype(np.int64)).to(device)
        return _merged([_run_columns(start, block[0], image_block, shape, label, statistics)])

    # A run needs far more scratch than a voxel, so blocks stay a small part of the label.
    voxels = DEVICE_BLOCK_VOXELS if device else min(max(math.prod(shape) // 32, 1 << 14), BLOCK_VOXELS)
    with allowing(allowed):
        tables = map_blocks(scan, (ids, image), voxels=voxels)
    return _finished(tables[0] if len(tables) == 1 else _merged(tables), statistics)


def checked_statistics(intensity: Any) -> tuple[str, ...]:
    """The names in the argument `intensity`, each once. An unknown one raises a ValueError."""
    statistics = tuple(dict.fromkeys(ensure_tuple(intensity)))
    if not set(statistics) <= set(STATISTICS):
        raise ValueError(f"intensity takes any of {STATISTICS}, got {intensity!r}.")
    return statistics


def _run_columns(
    start: int, channel: Any, image_block: Any, shape: Shape, label: Source, statistics: Sequence[str]
) -> Columns:
    """A row for each run, with sums in place of means, and sums of squared deviations in place of ``std``."""
    starts, all_lengths, ids = id_runs(channel, label, PLAIN_RULE.for_label(label), row_length=channel.shape[-1])
    kept = ids.nonzero()[0] if isinstance(ids, np.ndarray) else ids.nonzero()[:, 0]
    coordinate = "int32" if max(shape) < 2**31 else "int64"
    lengths, rest = all_lengths[kept], starts[kept] + start
    lows: list[Any] = []
    for length in reversed(shape):
        outer = rest // length
        lows.insert(0, converted(rest - outer * length, coordinate))
        rest = outer
    area = converted(lengths, "float64")

    columns = {"label": ids[kept], "area": area}
    columns |= {f"centroid-{axis}": low * area for axis, low in enumerate(lows)}
    columns[f"centroid-{len(shape) - 1}"] += area * (area - 1) / 2
    highs = [*(low + 1 for low in lows[:-1]), lows[-1] + converted(lengths, coordinate)]
    columns |= {f"bbox-{number}": edge for number, edge in enumerate(lows + highs)}
    if image_block is None:
        return columns
    runs = Runs(starts, all_lengths, math.prod(channel.shape))
    for number in range(len(image_block)):
        values, suffix = flatten(beside(image_block[number], channel)), f"-{number}" * (len(image_block) > 1)
        sums = runs.reduce(SUM, values)
        columns[f"intensity_mean{suffix}"] = sums[kept]
        for name, how in (("min", MIN), ("max", MAX)):
            if name in statistics:
                columns[f"intensity_{name}{suffix}"] = runs.reduce(how, values)[kept]
        if "std" in statistics:
            columns[f"intensity_std{suffix}"] = runs.reduce(SUM, (values - runs.spread(sums / all_lengths)) ** 2)[kept]
    return columns


def _merged(tables: list[Columns]) -> Columns:
    """Merge rows of equal label. It consumes `tables` column by column, so that they and the result never coexist."""

    def pop(name: str) -> Any:
        return joined([table.pop(name) for table in tables])

    labels, rows = distinct(pop("label"))
    rank, areas = sum(name.startswith("centroid") for name in tables[0]), pop("area")
    merged = {"label": labels, "area": by_row(SUM, areas, rows, len(labels))}
    while tables[0]:
        name = next(iter(tables[0]))
        values = pop(name)
        merged[name] = by_row(_reduction(name, rank), values, rows, len(labels))
        if name.startswith("intensity_mean") and (spread := name.replace("mean", "std")) in tables[0]:
            # Deviations from each part's own mean are moved to the common one; plain sums of squares would cancel.
            apart = values / areas - (merged[name] / merged["area"])[rows]
            merged[spread] = by_row(SUM, pop(spread) + areas * apart**2, rows, len(labels))
    return merged


def _reduction(name: str, rank: int) -> str:
    if name.startswith("bbox"):
        return MIN if int(name[5:]) < rank else MAX
    return MIN if name.startswith("intensity_min") else MAX if name.startswith("intensity_max") else SUM


def _finished(sums: Columns, statistics: Sequence[str]) -> dict[str, np.ndarray]:
    names = [name for name in sums if not name.startswith("intensity")]
    names += [name for statistic in statistics for name in sums if name.startswith(f"intensity_{statistic}")]
    table, area = {}, sums["area"]
    for name in names:
        column = sums.pop(name)
        if name.startswith(("centroid", "intensity_mean", "intensity_std")):
            column /= area
        if name.startswith("intensity_std"):
            column **= 0.5
        table[name] = to_numpy(converted(column, "int64") if name.startswith("bbox") else column)
    return table
