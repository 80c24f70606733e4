"""The surface voxels of a mask, and the distances from one surface to another. These need Numba."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .._core.compiled import has_numba, import_kernels
from .runs import Runs

NORMS = "euclidean", "taxicab", "chessboard"


class Surface(NamedTuple):
    """Voxels in raster order. Each row that has some has its plane and line in `rows`.

    The positions along row ``r`` are ``columns[firsts[r] : firsts[r + 1]]``. A picture has one line in each plane.
    """

    rows: np.ndarray
    firsts: np.ndarray
    columns: np.ndarray


def why_no_surfaces(rank: int) -> str | None:
    """Why these functions cannot work on masks of `rank` axes, with the way out, or None if they can."""
    if rank not in (2, 3):
        return "the labels are neither 2D nor 3D"
    return None if has_numba() else "Numba is missing: install the extra monai_fgbg[numba]"


def _backend() -> Any:
    return import_kernels(f"{__package__}.backends.numba.surfaces")


def surface(runs: Runs, inside: np.ndarray) -> Surface:
    """The voxels of the `runs` that are `inside`, and have a face on the outside or on the border of the array."""
    is_volume = len(runs.shape) == 3
    shape = runs.shape[0], runs.shape[1] if is_volume else 1, runs.shape[-1]
    return Surface(*_backend().surface(shape, is_volume, runs.firsts, runs.lengths, inside))


def distances(points: Surface, targets: Surface, spacing: Sequence[float], norm: str) -> np.ndarray:
    """How far each of `points` is from the nearest of `targets`, of which there is at least one, as float32."""
    steps = float(spacing[0]), float(spacing[-2]), float(spacing[-1])
    return _backend().distances(points, targets, steps, NORMS.index(norm))
