"""Reading the modes, paddings and ranges of the steps that resample."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from dataclasses import replace
from typing import Any

import monai.transforms as mt
import torch
from monai.utils import issequenceiterable

from .._core.arrays import torch_dtype
from .._core.checks import require
from ..arrays.padding import PADDINGS
from .op import Mode, Range
from .registry import HAS_DEVICE

Ranges = tuple[tuple[Range, ...], ...]  # of the angles, shears, shifts and scales

KERNEL_MODES = {"bilinear", "trilinear", "linear", "nearest", "nearest-exact"}
_GRID_MODES, _GRID_PADDINGS = {"bilinear", "trilinear", "linear", "nearest"}, {"zeros", "border", "reflection"}


def modes_of(step: Any, further: Iterable[str] = (), dtype: Any = None) -> dict[Hashable, Mode]:
    """The mode of each key of `step`, which must be one of the kernels' or of the `further` ones."""
    count = len(step.keys)
    paddings, aligned = (
        getattr(step, "padding_mode", ["border"] * count),
        getattr(step, "align_corners", [False] * count),
    )
    for mode, padding in zip(map(str, step.mode), map(str, paddings)):
        require(
            mode in {*KERNEL_MODES, *further}, f"the kernels lack the mode {mode!r}; pass mode='bilinear' or 'nearest'"
        )
        require(
            padding in PADDINGS,
            f"the kernels lack the padding_mode {padding!r}; pad with zeros, the border or a reflection",
        )
    dtypes = [None if own is None else torch_dtype(own) for own in getattr(step, "dtype", [dtype] * count)]
    return dict(zip(step.keys, map(Mode, step.mode, paddings, aligned, dtypes)))


def grid_sample_fields(modes: dict[Hashable, Mode], device: Any = None) -> dict[str, Any]:
    """The fields of a warp that MONAI does with `grid_sample`."""
    inexact = None
    if any(str(mode.name) not in _GRID_MODES or str(mode.padding) not in _GRID_PADDINGS for mode in modes.values()):
        inexact = "its mode or padding_mode is not one of grid_sample's"
    elif device is not None and torch.device(device).type != "cpu":
        inexact = HAS_DEVICE
    return {"modes": modes, "inexact": inexact}


def with_defaults(modes: dict[Hashable, Mode], inner: Any) -> dict[Hashable, Mode]:
    """An option that is None is left to the array form."""
    return {
        key: replace(
            mode,
            align_corners=inner.align_corners if mode.align_corners is None else mode.align_corners,
            dtype=mode.dtype or (inner.dtype and torch_dtype(inner.dtype)),
        )
        for key, mode in modes.items()
    }


def ranges_of(grid: mt.RandAffineGrid) -> Ranges:
    """Those from which the parameters of an affine `grid` are drawn."""

    def bounds(given: Any) -> Range:
        low, high = given if issequenceiterable(given) else (-given, given)
        return float(low), float(high)

    ranges = grid.rotate_range, grid.shear_range, grid.translate_range, grid.scale_range
    return tuple(tuple(bounds(each) for each in own if each is not None) for own in ranges)


def example_ranges(rank: int) -> dict[str, Any]:
    """The arguments for the example of a random warp."""
    return {"rotate_range": (0.4,) * rank, "scale_range": (0.2,) * rank, "translate_range": (2,) * rank}
