"""Memory for patches and batches that is used again once nobody can see it."""

from __future__ import annotations

import math
import mmap
import weakref
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from contextvars import ContextVar

import numpy as np
import torch

_ALIGNMENT, _MIN_MAPPED_BYTES = 64, 1 << 20
MIN_POOLED_BYTES = 1 << 16  # the allocator already reuses smaller blocks


class BufferPool:
    """Keeps at most `limit` idle buffers; writing to fresh pages costs nearly as much as the copy itself.

    Each tensor is made from an array that only its storage refers to. That array dies with the last view of the
    tensor, NumPy's included, and only then does the buffer return.
    """

    def __init__(self, limit: int, mapped: bool = False) -> None:
        self._limit, self._mapped = limit, mapped
        self._idle: deque[np.ndarray] = deque(maxlen=limit)  # appends and pops are atomic, as finalizers need

    def __reduce__(self) -> tuple[type, tuple[int, bool]]:
        return BufferPool, (self._limit, self._mapped)

    def clear(self) -> None:
        self._idle.clear()

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        size = math.prod(shape) * dtype.itemsize
        buffer = self._take(size)
        lease = buffer[:size]
        weakref.finalize(lease, self._idle.append, buffer).atexit = False
        return torch.from_numpy(lease).view(dtype).view(tuple(shape))

    def _take(self, size: int) -> np.ndarray:
        for _ in range(len(self._idle)):
            try:
                buffer = self._idle.pop()
            except IndexError:  # another thread was quicker
                break
            if size <= buffer.nbytes <= 2 * size:
                return buffer
            self._idle.appendleft(buffer)
        return _mapped(size) if self._mapped and size >= _MIN_MAPPED_BYTES else _aligned(size)


def _aligned(size: int) -> np.ndarray:
    wider = np.empty(size + _ALIGNMENT, np.uint8)
    return wider[-wider.ctypes.data % _ALIGNMENT :][:size]


def _mapped(size: int) -> np.ndarray:
    """Pages that return to the system. After a thread has ended, the C library would keep its freed blocks."""
    pages = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    with suppress(AttributeError, OSError):  # as NumPy does, where the system has huge pages
        pages.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(pages, np.uint8)


_MAX_PATCH_BYTES = 1 << 24
_small_patches, _large_patches = BufferPool(64), BufferPool(16)  # at most 256 MiB each
own_pool: ContextVar[BufferPool | None] = ContextVar("monai_fgbg_pool", default=None)  # a loader's goes with it


def new_patch(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Memory for one patch."""
    size = math.prod(shape) * dtype.itemsize
    if device.type == "cpu" and size >= MIN_POOLED_BYTES and (pool := own_pool.get()) is not None:
        return pool.empty(shape, dtype)
    if device.type != "cpu" or not MIN_POOLED_BYTES <= size <= _MAX_PATCH_BYTES:
        return torch.empty(tuple(shape), dtype=dtype, device=device)
    return (_small_patches if size <= _MAX_PATCH_BYTES // 4 else _large_patches).empty(shape, dtype)


def new_like(beside: np.ndarray | torch.Tensor, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Memory for one patch, on the device of `beside`."""
    return new_patch(shape, dtype, torch.device("cpu") if isinstance(beside, np.ndarray) else beside.device)
