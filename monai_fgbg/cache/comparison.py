"""Whether two entries hold the same sample, apart from the last bits of floats."""

from __future__ import annotations

import itertools
import math
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from .._core.codec import Encoder
from .._core.sample_object import stored_state
from ..index.blocks import BLOCK_VOXELS, plan_blocks
from .entry_format import taking_errors_for_damage
from .entry_reader import Entry, close_idle_maps, open_entry
from .entry_writer import write_entry

TOLERANCE = 1e-5
_TOLERANCES = {"float16": 2e-3, "<f2": 2e-3, "bfloat16": 2e-2}
_OBJECT_ID = ["enum", "TraceKeys", "ID"]


@contextmanager
def as_entry(sample: Any, folder: Path, links: bool = True) -> Iterator[Entry]:
    """`sample` as it would be stored, in a file that lasts as long as the context."""
    with tempfile.TemporaryDirectory(prefix="check-", dir=folder, ignore_cleanup_errors=True) as scratch:
        path = os.path.join(scratch, "sample")
        with open(path, "xb+") as file:
            write_entry(file, sample, [], compressed=False, links=links)
        try:
            yield open_entry(path)
        finally:
            close_idle_maps()  # a map would keep the space of the file in use


def entries_agree(first: Entry, second: Entry) -> bool:
    """Whether two entries hold the same sample, to within rounding."""

    def agree(mine: Any, theirs: Any, tolerance: float) -> bool:
        if isinstance(mine, dict) and isinstance(theirs, dict):
            pairs = zip(_blocks(first, mine), _blocks(second, theirs))
            return mine["shape"] == theirs["shape"] and all(_values_agree(*pair, tolerance) for pair in pairs)
        if type(mine) is not type(theirs):
            return False
        if not isinstance(mine, list):
            return _values_agree(np.array(mine), np.array(theirs), tolerance) if type(mine) is float else mine == theirs
        mine, theirs = _plainly(first, mine), _plainly(second, theirs)
        if mine[:1] == theirs[:1] == [_OBJECT_ID]:
            return True
        if mine[0] == theirs[0] == "dict":  # the order of keys can follow that of a set
            mine, theirs = (sorted(items[1:], key=lambda item: repr(item[0])) for items in (mine, theirs))
        elif mine[0] in ("tensor", "ndarray") and len(mine) > 2 and isinstance(mine[2], str):
            tolerance = _TOLERANCES.get(mine[2], tolerance)
        return len(mine) == len(theirs) and all(map(agree, mine, theirs, itertools.repeat(tolerance)))

    with taking_errors_for_damage(first.path):
        return agree(first.tree, second.tree, TOLERANCE)


def _plainly(entry: Entry, node: list[Any]) -> list[Any]:
    """The packed forms of format 2 as format 1 has them."""
    if node[0] == "record_dict":
        decoded = entry.decode(node).values()
        return [
            "dict",
            *(item if len(item) > 1 else [item[0], Encoder().encode(value)] for item, value in zip(node[3:], decoded)),
        ]
    if node[0] == "index_list":
        return [
            "list",
            *(["index", "VoxelIndex", Encoder().encode(stored_state(index))] for index in entry.decode(node)),
        ]
    return node


def _blocks(entry: Entry, array: dict[str, Any]) -> Iterator[np.ndarray]:
    """The values of `array` in parts that depend only on its shape."""
    shape = tuple(array["shape"])
    if not (shape and math.prod(shape)):
        return iter([entry.array(array)])
    read = entry.reader(array).read if "blosc2" in array else entry.array(array).__getitem__
    return (read(window) for _, window in plan_blocks(shape, 4 * BLOCK_VOXELS))


def _values_agree(first: np.ndarray, second: np.ndarray, tolerance: float) -> bool:
    """Floats may differ by `tolerance` times their own size plus the typical size, since sums cancel."""
    if np.array_equal(first, second):
        return True
    kinds = {first.dtype.kind, second.dtype.kind}
    if not (kinds & set("fc") and kinds <= set("biufc")):
        return False
    wide = first.astype(np.result_type(first, second, np.float32))
    sizes = np.abs(wide[np.isfinite(wide)])
    typical = float(np.median(sizes[sizes > 0][::7])) if sizes.any() else 0.0
    return np.allclose(second, wide, tolerance, tolerance * typical, equal_nan=True)
