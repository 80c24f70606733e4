"""What stands in for parts of nnU-Net's preprocessing. Each function takes the original first, then its arguments."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from .._core.compiled import has_numba
from ..kernels.holes import fill_holes
from .overrides import Overridden

_FEW_VOXELS = 1 << 19  # for which no kernel is worth loading


class _Unshared(np.ndarray):
    """Voxels that were just read, so that nobody needs the copy which `run_case_npy` begins with."""

    def astype(self, dtype: Any) -> np.ndarray:  # type: ignore[override]
        return self.view(np.ndarray).astype(dtype, copy=False)


def run_case_npy(
    original: Callable[..., Any],
    preprocessor: Any,
    data: np.ndarray,
    seg: np.ndarray | None,
    properties: dict[str, Any],
    plans_manager: Any,
    configuration_manager: Any,
    dataset_json: Any,
) -> Any:
    """Work on `data` in place. A case without a label is one to predict, whose nonzero mask is thrown away."""
    if type(preprocessor).__module__ == original.__module__:  # a subclass may have a use for either
        data = data.view(_Unshared)
        if seg is None:
            configuration_manager = Overridden(configuration_manager, resampling_fn_seg=_one_voxel)
    return original(preprocessor, data, seg, properties, plans_manager, configuration_manager, dataset_json)


def _one_voxel(mask: np.ndarray, *_: Any) -> np.ndarray:
    return mask[:, :1, :1, :1]


def create_nonzero_mask(original: Callable[[np.ndarray], np.ndarray], data: np.ndarray) -> np.ndarray:
    """The voxels that are not zero in some channel, and the holes among them."""
    if data.ndim != 4 or data[0].size < _FEW_VOXELS or not has_numba():
        return original(data)
    mask = np.not_equal(data[0], 0, order="C")
    for channel in data[1:]:
        mask |= channel != 0
    fill_holes(mask)
    return mask
