"""What a patch holds outside its volume."""

from __future__ import annotations

import operator
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import torch

from .._core.limits import require_paddable
from .._core.names import describe
from ..geometry.grid import Shape
from ..geometry.plan import Box, all_channels, is_inside, window_of
from ..kernels.job import BORDER, CONSTANT, MIRROR, SYMMETRIC, folded
from ..volumes.sources import Source

# Every name that NumPy, torch or MONAI has for a padding of the kernels.
PADDINGS = {"constant": CONSTANT, "zeros": CONSTANT, "edge": BORDER, "border": BORDER, "replicate": BORDER}
PADDINGS |= {"reflect": MIRROR, "reflection": SYMMETRIC, "symmetric": SYMMETRIC}
PAD_MODES = ("constant", "reflect", "edge")  # those that our croppers take


@dataclass(frozen=True)
class Padding:
    """How a patch is filled beyond its source. `owner` names the step in the error for a padding that cannot be had."""

    mode: int
    value: float = 0.0
    owner: str | None = None  # the step that has it, unless it comes from the options of a cropper

    @classmethod
    def from_options(cls, pad_mode: Any, pad_value: Any) -> Padding | None:
        if pad_mode is not None and pad_mode not in PAD_MODES:
            raise ValueError(f"pad_mode must be one of {PAD_MODES} or None, got {pad_mode!r}.")
        if not isinstance(pad_value, Real):
            raise ValueError(f"pad_value must be a number, got {pad_value!r}.")
        if pad_mode is None and pad_value != 0:
            raise ValueError(f"pad_value={pad_value!r} has no effect without pad_mode='constant'.")
        return None if pad_mode is None else cls(PADDINGS[str(pad_mode)], float(pad_value))

    def require_fit(self, dtype: torch.dtype, data: Source) -> None:
        if dtype.is_floating_point or dtype.is_complex:
            return
        low, high = (0, 1) if dtype is torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
        if not (low <= self.value <= high and self.value.is_integer()):
            option, way_out = "pad_value", "Give one pad_value per key"
            if self.owner is not None:
                option, way_out = f"The {self.owner} with value", f"Give that key a {self.owner} of its own"
            raise ValueError(
                f"{option}={self.value:g} does not fit the dtype {dtype} of the {describe('input', data)}. "
                f"{way_out}, or cast that key first."
            )


def source_box(box: Box, shape: Shape, mode: int) -> Box:
    """The part of the volume that the padded patch shows."""
    if is_inside(box, shape):
        return box
    require_paddable(box.size)
    shown = [folded(np.arange(start, start + size), n, mode) for start, size, n in zip(*box, shape)]
    return Box(tuple(int(axis.min()) for axis in shown), tuple(int(np.ptp(axis)) + 1 for axis in shown))


def pad(inside: torch.Tensor, source: Box, box: Box, shape: Shape, padding: Padding, data: Source) -> torch.Tensor:
    """The patch at `box`, from the voxels `inside` its `source_box`."""
    if padding.mode == CONSTANT:
        padding.require_fit(inside.dtype, data)
        patch = inside.new_full((len(inside), *box.size), padding.value)
        patch[all_channels(window_of(Box(tuple(map(operator.sub, source.start, box.start)), source.size)))] = inside
        return patch
    for axis, (start, size, length, low) in enumerate(zip(*box, shape, source.start), 1):
        if start < 0 or start + size > length:
            positions = torch.arange(start, start + size, device=inside.device)  # made there, so no copy waits
            inside = inside.index_select(axis, folded(positions, length, padding.mode) - low)
    return inside
