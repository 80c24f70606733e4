"""Region ids: checking instance labels, and splitting labels into connected components."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from .._core.arrays import to_numpy, torch_dtype
from .._core.checks import whole_number
from .._core.limits import require_loadable
from .._core.names import describe, digits
from ..geometry.grid import Shape
from ..kernels.runs import components, decode, encode
from ..rules.scans import merged_ids
from ..volumes.exactness import EXACT_UP_TO
from ..volumes.sources import Source
from ..volumes.volume import Volume
from .blocks import flatten, map_blocks
from .masks import PLAIN_RULE, LabelRule, is_float
from .reductions import converted
from .runs import find_runs


def check_connectivity(connected: bool, connectivity: int | None) -> None:
    """Raise a ValueError unless `connectivity` is None, or is 1 to 3 and goes with `connected`."""
    if connectivity is not None:
        if whole_number(connectivity, "connectivity") > 3:
            raise ValueError(f"connectivity is the number of axes on which neighbors may differ, got {connectivity}.")
        if not connected:
            raise ValueError("connectivity has no meaning unless connected=True.")


def id_runs(channel: Any, label: Source, rule: LabelRule = PLAIN_RULE, row_length: int = 0) -> tuple[Any, Any, Any]:
    """The start, length and int64 id of all runs in one channel of a block, on its device. Ignored values get 0."""
    starts, lengths, values = find_runs(flatten(channel), row_length=row_length)
    on_host = isinstance(values, np.ndarray)
    if rule.ignored:
        values = (
            np.where(rule.is_ignored(values), 0, values) if on_host else values.masked_fill(rule.is_ignored(values), 0)
        )
    with np.errstate(invalid="ignore"):
        ids = converted(values, "int64")
    wrong = (ids < 0) | (ids != values) | (values == math.inf) if is_float(values) else ids < 0
    if wrong.any():
        raise ValueError(
            f"The {describe('label', label)} must hold whole, nonnegative region ids, but has "
            f"{', '.join(map(digits, np.unique(to_numpy(values[wrong]))[:5]))}. Resample labels with "
            "mode='nearest', and set voxels that are not annotated to 0 or list their value in ignore_values."
        )
    if is_float(values) and (limit := EXACT_UP_TO.get(torch_dtype(values.dtype))) and (ids >= limit).any():
        merged_ids(describe("label", label), values.dtype, limit)
    return starts, lengths, ids


def foreground_runs(ids: Source, channel: int, label: Source, rule: LabelRule = PLAIN_RULE) -> tuple[np.ndarray, ...]:
    """The start, length and id of the runs of one channel whose id is not 0."""

    def scan(start: int, block: Any) -> tuple[np.ndarray, ...]:
        starts, lengths, values = map(to_numpy, id_runs(block[channel], label, rule))
        kept = values.nonzero()[0]
        return starts[kept] + start, lengths[kept], values[kept]

    return tuple(np.concatenate(column) for column in zip(*map_blocks(scan, (ids,))))


def connected_components(
    label: Source, shape: Shape, channel: int, connectivity: int | None, rule: LabelRule = PLAIN_RULE
) -> tuple[np.ndarray, np.ndarray]:
    """Each value of one channel split into components, numbered in raster order; and the flat values themselves."""
    if len(shape) not in (2, 3) or (connectivity or 1) > len(shape):
        raise ValueError(
            f"Connected components need a 2D or 3D label and a connectivity up to that number, but the "
            f"{describe('label', label)} has spatial shape {shape} and connectivity is {connectivity}. "
            "If it lacks its channel axis, apply EnsureChannelFirstd."
        )
    require_loadable(shape, f"the {describe('label', label)}")

    def narrow_ids(_: int, block: Any) -> np.ndarray:
        lengths, ids = map(to_numpy, id_runs(block[channel], label, rule)[1:])
        return np.repeat(ids.astype(np.min_scalar_type(ids.max(initial=0))), lengths)

    values = np.concatenate(map_blocks(narrow_ids, (label,)))
    if not values.size:
        return values.reshape(shape), values
    runs = encode(values.reshape(shape))
    ids, sizes, _ = components(runs, runs.values, connectivity or len(shape))
    return decode(runs._replace(values=ids.astype(np.uint8 if len(sizes) <= 256 else np.uint32))), values


def with_exact_ids(label: Source) -> Source:
    """`label`, or for a Volume one whose dtype keeps large region ids apart."""
    return label._with_exact_ids() if isinstance(label, Volume) else label
