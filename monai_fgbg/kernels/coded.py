"""Whole volumes on the host as they were stored, with a lookup table for what has become of their values.

A CT is stored as int16 with its first axis fastest. Converting and transposing it costs more than most steps, so these
functions read it as it is.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .._core.arrays import memory_order
from .._core.compiled import flat_view, has_numba, import_kernels, is_compilable
from .._core.compiling import on_kernels_if
from .._core.threads import map_in_threads, thread_count
from ..geometry.grid import Shape
from ..geometry.plan import Window


class Coded(NamedTuple):
    """Channel-first `voxels` in any layout, which are writeable only if nobody else holds them.

    With a `table`, they are unsigned codes of 8 or 16 bits, and each row of the table gives their values in one
    channel. Either of the two may have one channel that serves for all.
    """

    voxels: np.ndarray
    table: np.ndarray | None = None

    @property
    def shape(self) -> Shape:
        return (max(len(self.voxels), 1 if self.table is None else len(self.table)), *self.voxels.shape[1:])

    @property
    def dtype(self) -> np.dtype:
        return (self.voxels if self.table is None else self.table).dtype

    def channel(self, number: int) -> tuple[np.ndarray, np.ndarray | None]:
        """The voxels of one channel, with three axes even for a picture, and their row of the table."""
        voxels = self.voxels[number % len(self.voxels)]
        row = None if self.table is None else self.table[number % len(self.table)]
        return voxels if voxels.ndim == 3 else voxels[None], row


def encoded(voxels: np.ndarray, convert: Callable[[np.ndarray], np.ndarray] = np.asarray) -> Coded:
    """The values ``convert(voxels)``. Integers of up to 16 bits are not touched: only a table is converted."""
    if voxels.dtype.kind not in "biu" or voxels.itemsize > 2:
        return Coded(convert(voxels))
    codes = np.arange(256**voxels.itemsize, dtype=f"u{voxels.itemsize}")
    values = codes != 0 if voxels.dtype == bool else codes.view(voxels.dtype)
    return Coded(voxels.view(codes.dtype), convert(values)[None])


def volume_kernels() -> Any:
    """The module of Numba kernels for whole volumes, which imports Numba."""
    return import_kernels(f"{__package__}.backends.numba.volumes")


def parts_of(length: int) -> list[tuple[int, int]]:
    """Ranges that cover `length`, a few for each thread."""
    return list(itertools.pairwise(np.linspace(0, length, min(length, 4 * thread_count()) + 1).astype(int).tolist()))


def decoded(coded: Coded, out: np.ndarray | None = None, window: Window = ()) -> np.ndarray:
    """The values of `coded` in new contiguous memory, or in a spatial `window` of the contiguous `out`."""
    out = np.empty(coded.shape, coded.dtype) if out is None else out
    inside = Coded(out[(slice(None), *window)])
    first = coded.channel(0)[0]
    must_transpose = memory_order(first)[-1] != 2
    order = (1, 0, 2) if memory_order(first)[-1] == 0 else (0, 1, 2)
    bits = f"u{out.itemsize}"  # only the width matters to a copy, so one kernel serves several dtypes

    def copy(on_kernel: bool, task: tuple[int, tuple[int, int]]) -> None:
        (source, table), target = coded.channel(task[0]), inside.channel(task[0])[0]
        source, target = (each.transpose(order)[slice(*task[1])] for each in (source, target))
        if not on_kernel:
            target[...] = source if table is None else table[np.ascontiguousarray(source)]
            return
        source, table = (source.view(bits), None) if table is None else (source, table.view(bits))
        flat, start, steps = flat_view(source)
        out_start, out_steps = (target.ctypes.data - out.ctypes.data) // out.itemsize, flat_view(target)[2]
        kernels, flat_out = volume_kernels(), out.reshape(-1).view(bits)
        kernels.copy(flat, table, start, steps, source.shape, flat_out, out_start, out_steps, kernels.new_tile(bits))

    tasks = list(itertools.product(range(len(out)), parts_of(first.shape[order[0]])))
    suits_kernel = (must_transpose or coded.table is not None) and is_compilable(coded.voxels) and has_numba()
    on_kernels_if(suits_kernel, lambda on_kernel: map_in_threads(partial(copy, on_kernel), tasks))
    return out


def histogram(coded: Coded, channels: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    """The values in these `channels` of a volume that has a table, in order, and how often each occurs."""
    values, counts = [], []
    for codes, table in map(coded.channel, channels):
        assert table is not None
        codes = codes.transpose(memory_order(codes))
        by_code = on_kernels_if(has_numba(), partial(_counted, codes, len(table)))
        values.append(table[by_code > 0])
        counts.append(by_code[by_code > 0])
    order = np.argsort(joined := np.concatenate(values))
    return joined[order], np.concatenate(counts)[order]


def _counted(codes: np.ndarray, length: int, on_kernel: bool) -> np.ndarray:
    def count(slab: np.ndarray) -> np.ndarray:
        if not on_kernel:
            return np.sum([np.bincount(plane.ravel(), minlength=length) for plane in slab], axis=0)
        counts = np.zeros((4, length + 8), np.int64)
        volume_kernels().count(*flat_view(slab), slab.shape, counts)
        return np.sum(counts[:, :length], axis=0)

    return np.sum(map_in_threads(count, [codes[first:stop] for first, stop in parts_of(len(codes))]), axis=0)


def extremes(coded: Coded) -> np.ndarray:
    """The lowest and the highest value, as a row for each channel. With a NaN in a channel, its highest is that."""
    if coded.table is None:
        return np.array(map_in_threads(lambda channel: (channel.min(), channel.max()), list(coded.voxels)))
    return np.array([histogram(coded, [channel])[0][[0, -1]] for channel in range(coded.shape[0])])


def positive_box(coded: Coded, channels: Sequence[int]) -> Window | None:
    """The smallest window that holds each positive voxel of these `channels`, or None if there is none."""
    first = coded.channel(0)[0]
    order = memory_order(first)
    low, high = np.array([first.shape[axis] for axis in order]), np.full(3, -1)
    for voxels, table in map(coded.channel, channels):
        voxels, is_positive = voxels.transpose(order), None if table is None else table > 0
        on_kernels_if(is_compilable(voxels) and has_numba(), partial(_widen_box, voxels, is_positive, low, high))
    box = tuple(slice(int(low[at]), int(high[at]) + 1) for at in np.argsort(order))
    return None if high[0] < 0 else box[4 - coded.voxels.ndim :]


def _widen_box(
    voxels: np.ndarray, is_positive: np.ndarray | None, low: np.ndarray, high: np.ndarray, on_kernel: bool
) -> None:
    if on_kernel:
        flat, start, steps = flat_view(voxels)
        volume_kernels().widen_box(flat, is_positive, start, steps, voxels.shape, low, high)
        return
    for at, plane in enumerate(voxels):
        if (mask := plane > 0 if is_positive is None else is_positive[plane]).any():
            places = np.array([at]), np.flatnonzero(mask.any(1)), np.flatnonzero(mask.any(0))
            low[:], high[:] = np.minimum(low, [*map(min, places)]), np.maximum(high, [*map(max, places)])
