"""A `Combine`, one at a time: in NumPy and Numba on the host, and in plain torch on a GPU."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from .._core.arrays import as_tensor_for_reading, numpy_if_on_host
from .._core.compiled import numba_module
from . import noise
from .tasks import BIAS, FILL, PIECEWISE, PLUS, POWER, SHARPEN, SPREAD, Combine, of_channel

_CACHED_VOXELS = 1 << 16


def combine_now(task: Combine) -> None:
    values: Any = numpy_if_on_host(task.out)
    on_host = isinstance(values, np.ndarray)
    source: Any = None if task.source is None else numpy_if_on_host(task.source)
    tables: list[Any] = list(map(numpy_if_on_host, task.tables))
    numbers = [of_channel(number, 0) for number in task.numbers]
    if on_host:
        numbers = list(map(float, numbers))
        source = source.float().numpy() if isinstance(source, torch.Tensor) else source
    if task.kind == PLUS:
        values += source
    elif task.kind == SHARPEN:
        values -= source
        values *= -numbers[0]
        values += source
    elif task.kind == SPREAD:
        if on_host:
            _spread(source, numbers[0], numbers[1], values)
        else:
            values.copy_(source).mul_(numbers[1] - numbers[0]).add_(numbers[0])
    elif task.kind == FILL:
        values.fill(numbers[0]) if on_host else values.fill_(numbers[0])
    elif task.kind == BIAS:
        bias = tables[0] @ tables[1]
        values *= np.exp(bias, out=bias) if on_host else bias.exp_()
    elif task.kind == POWER:
        if on_host and (compiled := numba_module("numba_points")) is not None:
            compiled.power(values.reshape(-1), np.float32(numbers[0]))
        else:
            torch.as_tensor(values).pow_(numbers[0])
    elif task.kind == PIECEWISE:
        _piecewise(values, tables[0], *numbers)
    else:
        noise.add_counted(values, numbers)


def _spread(shares: np.ndarray, low: float, high: float, out: np.ndarray) -> None:
    if (low, high) == (0, 1):
        out[...] = shares
        return
    planes = max(_CACHED_VOXELS // max(shares[:, :1].size, 1), 1)
    for at in range(0, out.shape[1], planes):
        part = np.multiply(shares[:, at : at + planes], np.float32(high - low), dtype=np.float32)
        part += low
        out[:, at : at + planes] = part


def _piecewise(values: Any, heights: Any, low: Any, high: Any) -> None:
    span, pieces = high - low, len(heights) - 1
    density = pieces / (span + (span == 0))
    if isinstance(values, np.ndarray) and (compiled := numba_module("numba_points")) is not None:
        slopes = np.diff(heights) * np.float32(pieces)
        offsets = (heights[:-1] * span + low) - slopes * (np.arange(pieces) * (span / pieces) + low)
        compiled.piecewise(values.reshape(-1), np.float32(low), np.float32(density), slopes, offsets.astype(np.float32))
        return
    values, heights = torch.as_tensor(values), as_tensor_for_reading(heights)
    places = (values - low) * density
    piece = places.nan_to_num().long().clamp_(0, pieces - 1)
    values.copy_(torch.lerp(heights[piece], heights[piece + 1], places - piece) * span + low)
