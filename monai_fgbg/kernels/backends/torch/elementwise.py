"""A `Combine`, one at a time: in NumPy where that is faster, and else in plain torch."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from ...._core.arrays import as_tensor_for_reading, numpy_if_on_host
from ...tasks import BIAS, FILL, MIXERS, PIECEWISE, PLUS, POWER, SHARPEN, SPREAD, Combine, line_numbers, of_channel

_CACHED_VOXELS = 1 << 16


def combine_now(task: Combine) -> None:
    """Carry out a `Combine` task: in NumPy on the host, and in torch elsewhere."""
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
        torch.as_tensor(values).pow_(numbers[0])
    elif task.kind == PIECEWISE:
        _piecewise(values, tables[0], *numbers)
    else:
        _add_counted(torch.as_tensor(values), numbers)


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
    values, heights = torch.as_tensor(values), as_tensor_for_reading(heights)
    places = (values - low) * density
    piece = places.nan_to_num().long().clamp_(0, pieces - 1)
    values.copy_(torch.lerp(heights[piece], heights[piece + 1], places - piece) * span + low)


def _add_counted(values: torch.Tensor, numbers: Sequence[float]) -> None:
    arange = partial(torch.arange, device=values.device)
    lines = line_numbers(values.shape, numbers, arange)
    one, other = (_mixed(lines[:, None] ^ int(key)) for key in numbers[2:4])
    words = _mixed(int(numbers[7]) + arange(values.shape[-1]) + one)
    radii = (-2 * (((words >> 8) + 1) * 2.0**-24).log()).sqrt()
    angles = ((_mixed(words ^ other) >> 8) - (2**23 - 0.5)) * (math.pi * 2.0**-24)
    values += (numbers[0] + numbers[1] * radii * angles.sin()).view(values.shape)


def _mixed(words: torch.Tensor) -> torch.Tensor:
    words = words & 0xFFFFFFFF
    for mixer in MIXERS:
        words = ((words ^ (words >> 16)) * mixer) & 0xFFFFFFFF
    return words ^ (words >> 16)
