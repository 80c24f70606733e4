"""The voxels of patches. Only what lies in a box is touched, whatever the layout of the source."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch

from .._arrays import copy_as_tensor, plain, torch_can_view, torch_dtype
from .._naming import describe
from ..grid import Shape, Source
from ..volumes import Volume
from ..volumes.reader import Window, all_channels

PAD_MODES = ("constant", "reflect", "edge")


class Box(NamedTuple):
    """It may reach outside the volume only if the patch is padded."""

    start: Sequence[int]
    size: Sequence[int]


@dataclass(frozen=True)
class Padding:
    """What a patch holds outside its volume; the modes are those of ``np.pad``."""

    mode: str
    value: float

    @classmethod
    def from_options(cls, pad_mode: Any, pad_value: Any) -> Padding | None:
        if pad_mode is not None and pad_mode not in PAD_MODES:
            raise ValueError(f"pad_mode must be one of {PAD_MODES} or None, got {pad_mode!r}.")
        if not isinstance(pad_value, Real):
            raise ValueError(f"pad_value must be a number, got {pad_value!r}.")
        if pad_mode is None and pad_value != 0:
            raise ValueError(f"pad_value={pad_value!r} has no effect without pad_mode='constant'.")
        return None if pad_mode is None else cls(str(pad_mode), float(pad_value))


def cut_voxels(
    data: Source, shape: Shape, boxes: Sequence[Box], padding: Padding | None, copy: bool
) -> list[torch.Tensor]:
    """A plain tensor per box: a view of `data` where that is possible and `copy` is False."""
    if padding is None:
        return _read(data, boxes, copy)
    sources = [_source_box(box, shape, padding.mode) for box in boxes]
    patches = []
    for box, source, inside in zip(boxes, sources, _read(data, sources, copy=False)):
        if not _is_inside(box, shape):
            inside = _pad(inside, source, box, shape, padding, data)
        elif copy and not isinstance(data, Volume):
            inside = copy_as_tensor(inside, inside.dtype)
        patches.append(inside)
    return patches


def window_of(box: Box) -> Window:
    return tuple([slice(start, start + size) for start, size in zip(*box)])


def _read(data: Source, boxes: Sequence[Box], copy: bool) -> list[torch.Tensor]:
    if isinstance(data, Volume):
        return data._read([window_of(box) for box in boxes])
    if isinstance(data, np.ndarray):
        dtype = torch_dtype(data.dtype)
        if not (data.flags.writeable and torch_can_view(data)) or (data.dtype.kind == "u" and data.itemsize > 1):
            return [copy_as_tensor(data[all_channels(window_of(box))], dtype) for box in boxes]
        data = torch.from_numpy(data)
    tensor = plain(data)
    channels, steps, origin = tensor.shape[0], tensor.stride(), tensor.storage_offset()
    spatial_steps = steps[1:]
    # A third of the cost of indexing with slices.
    views = [
        tensor.as_strided((channels, *size), steps, sum(map(operator.mul, start, spatial_steps), origin))
        for start, size in boxes
    ]
    return [copy_as_tensor(view, view.dtype) for view in views] if copy else views


def _is_inside(box: Box, shape: Shape) -> bool:
    return all(start >= 0 and start + size <= length for start, size, length in zip(*box, shape))


def _source_positions(positions: Any, length: int, mode: str) -> Any:
    """Which voxel of an axis is shown at each of `positions`, an array or a tensor."""
    if mode != "reflect" or length == 1:
        return positions.clip(0, length - 1)
    period = 2 * (length - 1)
    return length - 1 - abs(positions % period - (length - 1))


def _source_box(box: Box, shape: Shape, mode: str) -> Box:
    """The part of the volume that the padded patch shows."""
    if _is_inside(box, shape):
        return box
    shown = [_source_positions(np.arange(start, start + size), n, mode) for start, size, n in zip(*box, shape)]
    return Box([int(axis.min()) for axis in shown], [int(np.ptp(axis)) + 1 for axis in shown])


def _pad(inside: torch.Tensor, source: Box, box: Box, shape: Shape, padding: Padding, data: Source) -> torch.Tensor:
    if padding.mode == "constant":
        _require_fit(padding.value, inside.dtype, data)
        patch = inside.new_full((len(inside), *box.size), padding.value)
        patch[all_channels(window_of(Box(list(map(operator.sub, source.start, box.start)), source.size)))] = inside
        return patch
    for axis, (start, size, length, low) in enumerate(zip(*box, shape, source.start), 1):
        if start < 0 or start + size > length:
            positions = torch.arange(start, start + size, device=inside.device)  # made there, so no copy waits
            inside = inside.index_select(axis, _source_positions(positions, length, padding.mode) - low)
    return inside


def _require_fit(value: float, dtype: torch.dtype, data: Source) -> None:
    if dtype.is_floating_point or dtype.is_complex:
        return
    low, high = (0, 1) if dtype is torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    if not (low <= value <= high and value.is_integer()):
        raise ValueError(
            f"pad_value={value:g} does not fit the dtype {dtype} of the {describe('input', data)}. "
            "Give one pad_value per key, or cast that key first."
        )
