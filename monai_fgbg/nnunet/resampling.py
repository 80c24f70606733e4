"""What stands in for nnU-Net's `resample_data_or_seg`. Each function takes that first, and then its arguments."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch

from .._core.checks import UnsupportedError, require
from .._core.compiled import has_numba
from .._core.warnings import warn
from ..kernels.zoom import zoom_cubic, zoom_labels, zoom_linear

Original = Callable[..., np.ndarray]
_FEW_VOXELS = 1 << 12  # for which no kernel is worth loading


def resample(
    kind: str,
    original: Original,
    data: np.ndarray,
    new_shape: Sequence[int],
    is_seg: bool = False,
    axis: int | None = None,
    order: int = 3,
    do_separate_z: bool = False,
    order_z: int = 0,
    dtype_out: Any = None,
) -> np.ndarray:
    """Resample `data` on our kernels if it is of this `kind`, which is "images" or "labels"."""
    shape, old_shape = tuple(map(int, new_shape)), data.shape[1:]
    has_work = shape != old_shape and max(math.prod(shape), math.prod(old_shape)) >= _FEW_VOXELS
    if kind == ("labels" if is_seg else "images") and has_work and len(shape) == 3 and min(*shape, *old_shape) > 0:
        try:
            # Along an axis that keeps its length, nnU-Net takes each slice as it is.
            picks = not do_separate_z or order_z == 0 or (axis is not None and shape[axis] == old_shape[axis])
            require(picks, f"the plans ask for order_z={order_z}, and we have only 0")
            out = np.empty((len(data), *shape), dtype_out or data.dtype)
            _fill(original, data, out, is_seg, order, int(axis) if do_separate_z and axis is not None else None)
            return out
        except UnsupportedError as reason:
            warn(f"nnU-Net's own resampling of {kind} runs, which is slower, because {reason}.")
    return original(data, new_shape, is_seg, axis, order, do_separate_z, order_z, dtype_out)


def _fill(original: Original, data: np.ndarray, out: np.ndarray, is_seg: bool, order: int, thick: int | None) -> None:
    require(has_numba(), "Numba is missing; install the extra monai_fgbg[nnunet]")
    require(order in ((0, 1) if is_seg else (0, 1, 3)), f"we have no kernel for the order {order} in the plans")
    if is_seg:
        require(np.can_cast(data.dtype, np.float32), f"they are {data.dtype}")
    else:
        require({data.dtype.char, out.dtype.char} <= {"e", "f"}, "they are neither float32 nor float16")
    require(_is_finite(data), "they hold NaN or an infinity")
    picked = range(3) if order == 0 else [] if thick is None else [thick]
    for channel, result in zip(data, out):
        if is_seg:
            zoom_labels(channel, result, picked, _needs_half(original))
        elif order == 3:
            zoom_cubic(channel, result, thick)
        else:
            zoom_linear(channel, result, picked)


def _is_finite(data: np.ndarray) -> bool:
    if data.dtype == np.float16:  # in which NumPy is slow
        return all(map(math.isfinite, torch.from_numpy(np.require(data, None, ["C", "W"])).aminmax()))
    return all(np.isfinite(plane).all() for channel in data for plane in channel)


@cache
def _needs_half(original: Original) -> bool:
    """Whether a label needs half of the weight, as before batchgenerators 0.25.4, or only the most.

    The trial is rich in ties, so it also shows whether this build of SciPy rounds as our kernel does.
    """
    labels = np.random.default_rng(0).integers(-1, 3, (1, 9, 10, 7)).astype(np.float32)
    expected = original(labels, (12, 15, 21), True, None, 1)[0]
    for needs_half in (False, True):
        zoom_labels(labels[0], found := np.empty_like(expected), [], needs_half)
        if np.array_equal(found, expected):
            return needs_half
    raise UnsupportedError("the installed SciPy and batchgenerators settle ties in a way that we do not know")
