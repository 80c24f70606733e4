"""SciPy's ``binary_fill_holes`` for a volume. It needs Numba."""

from __future__ import annotations

import numpy as np

from .._core.compiled import import_kernels


def fill_holes(mask: np.ndarray) -> None:
    """In the contiguous `mask`, set each false voxel from which no path across faces of false ones leads out."""
    import_kernels(f"{__package__}.backends.numba.holes").fill_holes(mask.view(np.uint8))
