"""The scan of a low-resolution mask that stands for a full-resolution image."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from .._core.arrays import to_numpy
from .._core.limits import require_loadable
from .._core.names import describe
from ..rules.scans import transposed_mask
from ..volumes.enlarged import enlarged
from ..volumes.pending import with_pending_applied
from ..volumes.sources import Source, grid_of, spatial_shape
from .blocks import map_blocks, pack
from .fgbg import block_masks
from .masks import LabelRule, scan_grid
from .runs import find_runs
from .segments import BITS_PER_RUN, Piece, Segments, piece_from_bits, piece_from_runs
from .stretch import Stretched, cell_edges
from .voxel_index import VoxelIndex, voxel_index

STRETCH_VOXELS = 1 << 23  # the most full-resolution voxels that are ever held as a mask


def coarse_fgbg(
    label: Source, image: Source | None, threshold: float, rule: LabelRule, reference: Source
) -> tuple[VoxelIndex, VoxelIndex]:
    """The indices that `label` would have after nearest-neighbor resizing to the shape of `reference`."""
    coarse, grid = scan_grid(label, image).shape, grid_of(reference, "reference")
    if len(coarse) != len(grid.shape) or any(not 0 < c <= f for c, f in zip(coarse, grid.shape)):
        raise ValueError(
            f"The {describe('label', label)} has spatial shape {coarse}, which is not a coarser form of the "
            f"{describe('reference', reference)} with {grid.shape}."
        )

    require_loadable(coarse, f"the {describe('label', label)}")
    transposed_mask(label, coarse, grid.shape)
    rule = rule.for_label(label)

    def scan(_: int, label_block: Any, image_block: Any) -> list[np.ndarray]:
        return [to_numpy(mask).ravel() for mask in block_masks(label_block, image_block, label, image, threshold, rule)]

    edges = cell_edges(coarse[-1], grid.shape[-1])
    indices = []
    for blocks in zip(*map_blocks(scan, (label, image))):
        rows = np.concatenate(blocks).reshape(-1, coarse[-1])
        step = max(STRETCH_VOXELS // grid.shape[-1], 1)
        pieces, counts = zip(*(_stretch(rows[low : low + step], low, edges) for low in range(0, len(rows), step)))
        segments = Segments.join(pieces, math.prod(coarse[:-1]) * grid.shape[-1])
        indices.append(voxel_index(Stretched(segments, np.concatenate(counts).reshape(coarse[:-1]), grid.shape), grid))
    return indices[0], indices[1]


def _stretch(rows: np.ndarray, first_row: int, edges: np.ndarray) -> tuple[Piece, np.ndarray]:
    """Rows of a mask at full resolution along their length, and the number of voxels in each."""
    width = int(edges[-1])
    starts, lengths, values = find_runs(rows.ravel(), row_length=rows.shape[1])
    row, column = np.divmod(starts[values], rows.shape[1])
    lengths = edges[column + lengths[values]] - edges[column]
    counts = np.bincount(row, lengths, len(rows)).astype(np.int64)
    if len(row) * BITS_PER_RUN > len(rows) * width:
        return piece_from_bits(first_row * width, pack(np.repeat(rows, np.diff(edges), axis=1))), counts
    return piece_from_runs((first_row + row) * width + edges[column], lengths), counts


def on_fine_grid(sources: Mapping[Hashable, Source], index: Any) -> dict[Hashable, Source]:
    """Those of `sources` that are as coarse as the mask of `index`, enlarged to the grid that it counts in."""
    shapes = {key: spatial_shape(source, "input") for key, source in sources.items()}
    fine, rows = index.spatial_shape, index._positions.row_counts.shape
    grid = next((grid_of(sources[key], "input") for key, shape in shapes.items() if shape == fine), index._grid)
    return {
        key: enlarged(with_pending_applied(sources[key], nearest=True), grid)
        for key, shape in shapes.items()
        if shape != fine and shape[:-1] == rows and shape[-1] <= fine[-1]
    }
