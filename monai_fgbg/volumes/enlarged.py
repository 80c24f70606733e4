"""A coarse mask as it would be on a finer grid, of which only the patches are ever made."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch

from .._core.arrays import Array
from ..geometry.grid import Grid, as_matrix
from ..geometry.plan import Window
from .formats.reader import Reader
from .sources import Source, header_of
from .volume import Volume, volume_from_reader, volume_of_array


@dataclass(frozen=True, eq=False)
class EnlargedReader(Reader):
    """Reads a `coarse` Volume as if it had been resized to `shape` by nearest neighbor."""

    coarse: Volume

    kind = "enlarged"

    def read(self, window: Window) -> Array:
        # A fine voxel belongs to the cell that holds its center.
        cells = [
            np.arange(2 * axis.start + 1, 2 * axis.stop, 2) * coarse // (2 * fine)
            for axis, coarse, fine in zip(window[1:], self.coarse.shape[1:], self.shape[1:])
        ]
        block = self.coarse._view(tuple([slice(int(own[0]), int(own[-1]) + 1) for own in cells]))[window[0]]
        for axis in range(len(cells), 0, -1):
            own = cells[axis - 1] - cells[axis - 1][0]
            block = block.take(own, axis) if isinstance(block, np.ndarray) else block[(*[slice(None)] * axis, own)]
        return block


def enlarged(mask: Source, grid: Grid) -> Volume:
    """`mask` on `grid`, which covers the same extent, by nearest neighbor."""
    coarse = mask if isinstance(mask, Volume) else volume_of_array(mask)
    affine = torch.from_numpy(np.eye(4) if grid.affine is None else as_matrix(grid.affine))
    reader = EnlargedReader((coarse.shape[0], *grid.shape), coarse)
    return volume_from_reader(reader, coarse.dtype, coarse.device, header_of(coarse))._with_affine(affine)
