"""From a file's own axis order to channel-first."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from .._core.arrays import Array
from ..geometry.plan import Window
from .formats.nifti import VECTOR_AXES
from .formats.reader import OTHER_AXIS, Opened

Value = TypeVar("Value")


class AxisOrder(NamedTuple):
    """Where the channel and time axes of a stored array are, and which time point is taken."""

    channel: int | None = 0
    time: int | None = None
    time_point: int = 0

    def spatial(self, per_axis: Sequence[Value]) -> tuple[Value, ...]:
        """The entries of `per_axis` that belong to spatial axes."""
        return tuple(value for axis, value in enumerate(per_axis) if axis not in (self.channel, self.time))

    def shape(self, stored: Sequence[int]) -> tuple[int, ...]:
        return (1 if self.channel is None else stored[self.channel], *self.spatial(stored))

    def stored_window(self, window: Window, stored: Sequence[int]) -> Window:
        """The window of the stored array that holds all channels of the spatial `window`."""
        if self.time is None:
            at = self.channel
            return window if at is None else (*window[:at], slice(0, stored[at]), *window[at:])
        spatial = iter(window)
        time = slice(self.time_point, self.time_point + 1)
        return tuple(
            slice(0, length) if axis == self.channel else time if axis == self.time else next(spatial)
            for axis, length in enumerate(stored)
        )

    def channel_first(self, block: Array) -> Array:
        channel = self.channel
        if self.time is not None:
            block = block.squeeze(self.time)
            if channel is not None and channel > self.time:
                channel -= 1
        if channel is None:
            return block[None]
        if channel == 0:
            return block
        return np.moveaxis(block, channel, 0) if isinstance(block, np.ndarray) else block.movedim(channel, 0)


def find_axis_order(
    opened: Opened, channel_dim: int | str | None, axes: str | None, time: int | None, name: str
) -> AxisOrder:
    """Combine what the user said about the axes with what the source says."""
    shape = opened.reader.shape
    if axes is None and (channel_dim is None or (opened.axes == VECTOR_AXES and channel_dim in (-1, 4))):
        axes = _own_axes(opened, name)
    time_axis = None
    channel: int | None = opened.channel_axis
    if axes is not None:
        letters = axes.upper()
        if len(letters) != len(shape):
            raise ValueError(f"axes={axes!r} names {len(letters)} axes, but {name} has shape {shape}.")
        channel = letters.index("C") if "C" in letters else None
        time_axis = letters.index("T") if "T" in letters else None
    elif isinstance(channel_dim, str) or (channel_dim is not None and math.isnan(channel_dim)):
        channel = None
    elif channel_dim is not None:
        channel = channel_dim
    if channel is not None and not -len(shape) <= channel < len(shape):
        raise ValueError(f"channel_dim={channel} is outside the shape {shape} of {name}.")

    if time_axis is None and time is not None:
        raise ValueError(f"time={time} was given, but {name} has no time axis. Name it with axes, as in 'TCZYX'.")
    if time_axis is not None:
        points = shape[time_axis]
        if (time is None and points > 1) or (time or 0) >= points:
            raise ValueError(f"{name} has {points} time points; choose one with time=0 to {points - 1}, not {time}.")
    order = AxisOrder(None if channel is None else channel % len(shape), time_axis, time or 0)
    if not order.spatial(shape):
        raise ValueError(f"{name} with shape {shape} has no spatial axis.")
    return order


def _own_axes(opened: Opened, name: str) -> str | None:
    """One axis of another kind, such as angles or wavelengths, can stand for channels."""
    if opened.axes is None:
        return None
    axes = opened.axes.replace(OTHER_AXIS, "C")
    if not axes or axes.count("C") > 1 or axes.count("T") > 1:
        raise ValueError(
            f"{name} has the shape {opened.reader.shape}, and does not tell which one axis has its channels or its "
            "time. Name them with axes, as in 'TCZYX'."
        )
    return axes
