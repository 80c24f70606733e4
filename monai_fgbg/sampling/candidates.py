"""Takes any kind of index that a cropper may be given, and checks that it still fits."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from .._core.names import describe
from ..geometry.grid import Grid, Shape
from ..index.compact import CompactIndex
from ..index.dense import DensePositions, remembered_grid
from ..index.packed import PackedIndices
from ..volumes.agreement import require_current
from ..volumes.sources import Source
from .controls import Controls, Request


class Candidates(Protocol):
    """The `count` voxels that a center may be drawn from.

    `take` and `at` give the flat positions of ranks among them.
    """

    count: int

    def take(self, ranks: np.ndarray) -> np.ndarray: ...

    def at(self, rank: int) -> int: ...


def candidates_of(indices: Sequence[Any], grid: Grid, data: Source | None, request: Request) -> list[Candidates]:
    """Ready `indices` for patches from `data`, which lies on `grid`."""
    if len(indices) > 2 and (positions := _positions_of_one_scan(indices)):
        candidates_of([indices[0]], grid, data, request)
        return positions
    found: list[Candidates] = []
    checked = grid
    for index in indices:
        made_on: Grid | None
        if isinstance(index, CompactIndex):
            found.append(index._positions)
            made_on = index._grid
            if index._patch_size is not None:
                _require_same_patch(index._patch_size, request.size, request.controls)
        else:
            found.append(DensePositions(index, grid.shape))
            made_on = remembered_grid(index, grid.shape)
        if made_on is not checked and made_on is not None:  # the indices of one scan share one grid object
            if made_on != checked:
                require_current(made_on, grid, data, "label")
            checked = made_on
    return found


def _positions_of_one_scan(indices: Sequence[Any]) -> list[Candidates] | None:
    """The compact indices of one scan share their grid object, so checking one of them checks all."""
    if isinstance(indices, PackedIndices):
        return indices.candidates()
    try:
        grid = indices[0]._grid
        positions = [index._positions for index in indices if index._grid is grid]
    except AttributeError:
        return None
    return positions if len(positions) == len(indices) else None


def _require_same_patch(indexed: Shape, size: Shape, controls: Controls) -> None:
    if indexed == size and not controls.jitter:
        return
    subject = f"The indices for the {describe('label')} were chosen by the content of patches of size {indexed}"
    if indexed != size:
        raise ValueError(f"{subject}, but the cropper cuts {size}. Give both the same spatial_size.")
    raise ValueError(f"{subject}, and jitter would move those patches. Set jitter=0.")
