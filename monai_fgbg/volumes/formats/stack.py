"""Several files of one grid as the channels of one volume."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from monai.utils import MetaKeys

from ...geometry.plan import Window
from .calibration import Axis
from .reader import Opened, Reader, restore_reader


@dataclass(frozen=True, eq=False)
class StackReader(Reader):
    """The `parts` joined along `axis`. A part that lacks that axis is one channel."""

    parts: tuple[Reader, ...]
    axis: int = 0

    kind = "stack"

    @property
    def grain(self) -> tuple[int, ...]:
        first = self.parts[0]
        return first.grain if self._has_axis(first) else _inserted(first.grain, self.axis, 1)

    @property
    def seekable(self) -> bool:
        return all(part.seekable for part in self.parts)

    def _has_axis(self, part: Reader) -> bool:
        return len(part.shape) == len(self.shape)

    def read(self, window: Window) -> np.ndarray:
        wanted, others = window[self.axis], _without(window, self.axis)
        blocks, first = [], 0
        for part in self.parts:
            count = part.shape[self.axis] if self._has_axis(part) else 1
            own = slice(max(wanted.start - first, 0), min(wanted.stop - first, count))
            if own.start < own.stop and self._has_axis(part):
                blocks.append(part.read(_inserted(others, self.axis, own)))
            elif own.start < own.stop:
                blocks.append(np.expand_dims(part.read(others), self.axis))
            first += count
        return np.concatenate(blocks, self.axis)

    def state(self) -> dict[str, Any]:
        state = {"kind": self.kind, "shape": self.shape, "parts": [part.state() for part in self.parts]}
        return state | {"axis": self.axis} if self.axis else state

    @classmethod
    def from_fields(cls, state: dict[str, Any]) -> Reader:
        return cls(state["shape"], tuple(map(restore_reader, state["parts"])), state.get("axis", 0))


def _inserted(values: Any, at: int, value: Any) -> Any:
    return (*values[:at], value, *values[at:])


def _without(values: Any, at: int | None) -> Any:
    return values if at is None else (*values[:at], *values[at + 1 :])


def _channel_axis(file: Opened) -> int | None:
    if file.axes and "C" in file.axes:
        return file.axes.index("C")
    return None if file.channel_axis is None else file.channel_axis % len(file.reader.shape)


def stack(files: Sequence[Opened], names: Sequence[str]) -> Opened:
    """Join opened files as the channels of one array.

    As in MONAI, files that have channels are joined along that axis, and others along a new first one.
    """
    axes = list(map(_channel_axis, files))
    model = next((number for number, axis in enumerate(axes) if axis is not None), 0)
    first, axis = files[model], axes[model]
    grid = _without(first.reader.shape, axis)
    for file, own, name in zip(files, axes, names):
        has_the_shape = own in (None, axis) and _without(file.reader.shape, own) == grid
        if not (has_the_shape and np.allclose(_place(file, own), _place(first, axis))):
            raise ValueError(
                f"Files stacked as channels need one shape and affine, but {name} {file.reader.shape} "
                f"differs from {names[model]} {first.reader.shape}."
            )
    channels = sum(1 if own is None else file.reader.shape[own] for file, own in zip(files, axes))
    reader = StackReader(_inserted(grid, axis or 0, channels), tuple(file.reader for file in files), axis or 0)
    stacked = first._replace(reader=reader, dtype=np.result_type(*(file.dtype for file in files)), meta=files[0].meta)
    if axis is not None:
        return stacked
    calibration = first.calibration and (Axis(), *first.calibration)
    return stacked._replace(channel_axis=0, axes=first.axes and f"C{first.axes}", calibration=calibration)


def _place(file: Opened, channel_axis: int | None) -> list[float]:
    """The numbers that say where the voxels of `file` lie."""
    axes = _without(file.calibration or (Axis(),) * len(file.reader.shape), channel_axis)
    sizes = [value for axis in axes for value in axis.in_micrometers()[:2]]
    return [*np.ravel(file.meta.get(MetaKeys.AFFINE, np.eye(4))), *sizes]
