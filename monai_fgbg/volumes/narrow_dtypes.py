"""Volumes that will be cut many times, in as little memory as holds their values."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from .._core.arrays import torch_dtype
from .formats.memory import MemoryReader
from .volume import Volume, volume_from_reader

_INTEGERS = (np.uint8, np.int8, np.uint16, np.int16, np.uint32, np.int32)
_KERNEL_INTEGERS = (np.uint8, np.int8, np.int16, np.int32)


def compacted(volume: Volume) -> Volume:
    """An equal Volume in a narrow dtype and contiguous memory, if its voxels are in the host's memory.

    NumPy asks for huge pages, which make scattered reads faster, and torch does not.
    """
    stored = volume._in_memory()
    if not isinstance(stored, np.ndarray) or not stored.size or torch_dtype(stored.dtype) is not volume.dtype:
        return volume
    return with_storage(volume, torch.from_numpy(np.array(stored, _narrowest(stored, _KERNEL_INTEGERS), order="C")))


def for_a_gpu(volume: Volume) -> Volume:
    """As `compacted`, but also to uint16, which the kernels of a GPU read. It copies nothing that is narrow already."""
    stored = volume._in_memory()
    if not isinstance(stored, np.ndarray) or not stored.size:
        return volume
    dtype = _narrowest(stored, (*_KERNEL_INTEGERS[:3], np.uint16, np.int32))
    return (
        volume if dtype == stored.dtype else with_storage(volume, torch.from_numpy(np.array(stored, dtype, order="C")))
    )


def _narrowest(stored: np.ndarray, integers: Sequence[Any]) -> np.dtype:
    planes = (
        plane for channel in stored for plane in np.array_split(channel, -(-channel.size // (1 << 18))) if plane.size
    )
    return smallest_dtype(planes, stored.dtype, integers)


def with_storage(volume: Volume, voxels: torch.Tensor) -> Volume:
    """`volume` over channel-first `voxels` of equal values, on their device."""
    return volume_from_reader(MemoryReader(tuple(voxels.shape), voxels), volume.dtype, voxels.device, volume._header)


def smallest_dtype(blocks: Any, dtype: np.dtype, integers: Sequence[Any] = _INTEGERS) -> np.dtype:
    """The narrowest integer dtype that gives back every value of `blocks` bit for bit, or else `dtype`."""
    dtype = dtype.newbyteorder("=")
    fitting = [info for info in map(np.iinfo, integers) if info.dtype.itemsize < dtype.itemsize]
    for block in blocks if fitting else ():
        low, high = block.min().item(), block.max().item()
        fitting = [info for info in fitting if info.min <= low and high <= info.max]
        if not fitting:
            return dtype
        if dtype.kind == "f":
            restored = block.astype(fitting[0].dtype).astype(dtype)
            if not (np.array_equal(restored, block) and np.array_equal(np.signbit(restored), np.signbit(block))):
                return dtype
    return fitting[0].dtype if fitting else dtype
