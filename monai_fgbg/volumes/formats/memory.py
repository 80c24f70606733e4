"""Arrays and tensors that are already in memory."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch

from ..._core.arrays import Array, numpy_if_on_host, plain, tensor_for_reading, torch_can_view, torch_dtype
from ...geometry.plan import Window
from .reader import FORTRAN_GRAIN, Opened, Reader


def layout_grain(array: Array) -> tuple[int, ...]:
    """The grain of an array in memory: 1 unless its last axis is the slow one."""
    steps = array.strides if isinstance(array, np.ndarray) else array.stride()
    slowest = abs(steps[-1]) if array.shape[-1] > 1 else 0
    return tuple(FORTRAN_GRAIN if 0 < abs(step) < slowest else 1 for step in steps)


@dataclass(frozen=True, eq=False)
class MemoryReader(Reader):
    """Reads a tensor, on any device."""

    tensor: torch.Tensor

    kind = "memory"

    @property
    def grain(self) -> tuple[int, ...]:
        return layout_grain(self.tensor)

    def read(self, window: Window) -> Array:
        return numpy_if_on_host(self.tensor)[window]


def open_array(array: Array) -> Opened:
    """Open an array or a tensor, without a copy where torch can view it."""
    dtype = torch_dtype(array.dtype)
    if isinstance(array, np.ndarray):
        if not torch_can_view(array):
            array = np.array(array, dtype=array.dtype.newbyteorder("="), order="C")
        array = tensor_for_reading(array)
    tensor = plain(array).detach()
    return Opened(MemoryReader(tuple(tensor.shape), tensor), dtype, {}, channel_axis=0)
