"""`Scan`, which stands for a MetaTensor between two folded steps of preparation, and the passes over its voxels."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from monai.data import MetaTensor

from .._core.arrays import plain
from .._core.checks import require
from .._core.compiled import flat_view, has_numba, import_kernels
from .._core.interop import meta_state, with_meta_state
from .._core.threads import map_in_threads, thread_count
from ..geometry.grid import Shape
from ..geometry.plan import all_channels

Sample = dict[Hashable, Any]
ValueMap = Callable[[torch.Tensor], torch.Tensor]  # of channel-first values, each of which it treats alone

SMALLEST = 1 << 17  # voxels; on fewer, MONAI's own steps take no longer than ours
_SLAB_VOXELS = 1 << 18
_DTYPES = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.float32, torch.float64)


class Scan(NamedTuple):
    """The voxels of one key, and a `header` that has their metadata.

    With a `table`, `voxels` are unsigned codes of 8 or 16 bits, and each row of the table gives their values in one
    channel. Either of the two may have one channel that serves for all. `voxels` is writeable only if it is our own.
    """

    header: MetaTensor
    voxels: np.ndarray  # in any layout
    table: np.ndarray | None

    @property
    def shape(self) -> Shape:
        return (max(len(self.voxels), 1 if self.table is None else len(self.table)), *self.voxels.shape[1:])

    @property
    def dtype(self) -> np.dtype:
        return (self.voxels if self.table is None else self.table).dtype

    @property
    def meta(self) -> dict[Any, Any]:
        return self.header.meta

    def channel(self, number: int) -> tuple[np.ndarray, np.ndarray | None]:
        """The voxels of one channel, and their row of the table."""
        row = None if self.table is None else self.table[number % len(self.table)]
        return self.voxels[number % len(self.voxels)], row

    def stand_in(self, shape: Shape) -> MetaTensor:
        """A MetaTensor of ones with this metadata and dtype, for a step of MONAI to write its metadata on."""
        return with_meta_state(torch.from_numpy(np.ones(shape, self.dtype)), dict(meta_state(self.header)))


def kernels() -> Any:
    """The module of Numba kernels, which imports Numba."""
    return import_kernels("monai_fgbg.kernels.backends.numba.volumes")


def scan_of(value: Any) -> Scan:
    """`value` as a `Scan` that shares its memory. If it cannot be one, an `UnsupportedError` says why."""
    if isinstance(value, Scan):
        return value
    require(type(value) is MetaTensor and not value.is_batch, "its input is not a MetaTensor")
    values = plain(value)
    require(values.is_cpu and not values.requires_grad, "its input is not a plain tensor on the CPU")
    require(values.ndim in (3, 4) and values.numel() >= SMALLEST, "its input is small")
    require(has_numba(), "Numba is not installed")
    voxels = supported(values).view()
    voxels.flags.writeable = False
    header = with_meta_state(torch.empty(0), dict(meta_state(value)))
    return Scan(header, *coded(voxels, lambda values: values))


def supported(values: torch.Tensor) -> np.ndarray:
    """`values` as a NumPy array, if the kernels know their dtype."""
    require(values.dtype in _DTYPES, f"it works on {values.dtype}")
    return np.asarray(plain(values))


def coded(voxels: np.ndarray, convert: Callable[[np.ndarray], np.ndarray]) -> tuple[np.ndarray, np.ndarray | None]:
    """The fields of a `Scan` whose values are ``convert(voxels)``. Narrow integers are not touched."""
    if voxels.dtype.kind not in "biu" or voxels.itemsize > 2:
        return convert(voxels), None
    codes = np.arange(256**voxels.itemsize, dtype=f"u{voxels.itemsize}")
    return voxels.view(codes.dtype), convert(codes != 0 if voxels.dtype == bool else codes.view(voxels.dtype))[None]


def memory_order(volume: np.ndarray) -> tuple[int, ...]:
    """The axes of `volume`, from the one with the longest stride to the one with the shortest."""
    return tuple(sorted(range(volume.ndim), key=lambda axis: (volume.shape[axis] > 1, -abs(volume.strides[axis]))))


def parts_of(length: int) -> list[tuple[int, int]]:
    """Ranges that cover `length`, a few for each thread."""
    return list(itertools.pairwise(np.linspace(0, length, min(length, 4 * thread_count()) + 1).astype(int).tolist()))


def rendered(scan: Scan, widths: Sequence[tuple[int, int]] = (), fill: float = 0) -> np.ndarray:
    """The values of `scan` in contiguous memory of our own, with `widths` of `fill` around the spatial axes."""
    voxels = scan.voxels
    if scan.table is None and not widths and voxels.flags.c_contiguous and voxels.flags.owndata:
        return voxels
    if voxels.ndim == 3:
        return rendered(scan._replace(voxels=voxels[None]))[0]
    if widths:
        size = [before + length + after for length, (before, after) in zip(voxels.shape[1:], widths)]
        out = np.full((scan.shape[0], *size), fill, scan.dtype)
        inside = out[all_channels(slice(before, length - after) for length, (before, after) in zip(size, widths))]
    else:
        out = inside = np.empty(scan.shape, scan.dtype)
    bits = f"u{out.itemsize}"  # only the width matters to a copy, so one kernel serves several dtypes

    def copy(task: tuple[int, tuple[int, int]]) -> None:
        (source, table), order = scan.channel(task[0]), (1, 0, 2) if along_first else (0, 1, 2)
        source, target = (each.transpose(order)[slice(*task[1])] for each in (source, inside[task[0]]))
        source, table = (source.view(bits), None) if table is None else (source, table.view(bits))
        flat, start, steps = flat_view(source)
        out_start, out_steps = (target.ctypes.data - out.ctypes.data) // out.itemsize, flat_view(target)[2]
        kernels().copy(flat, table, start, steps, source.shape, out.reshape(-1).view(bits), out_start, out_steps)

    along_first = memory_order(voxels[0])[-1] == 0
    map_in_threads(copy, list(itertools.product(range(len(out)), parts_of(voxels.shape[2 if along_first else 1]))))
    return out


def as_tensor(value: Any) -> Any:
    """The MetaTensor that a `Scan` stands for. Any other value stays as it is."""
    if not isinstance(value, Scan):
        return value
    return with_meta_state(torch.from_numpy(rendered(value)), dict(meta_state(value.header)))


def mapped(scan: Scan, change: ValueMap, like: Any) -> Scan:
    """`scan` after a `change` of each value, which has made `like` of a stand-in. Our own voxels change in place."""
    if scan.table is not None:
        rows = np.broadcast_to(scan.table, (scan.shape[0], scan.table.shape[1]))
        return Scan(like, scan.voxels, np.ascontiguousarray(change(torch.tensor(rows)[..., None, None])[..., 0, 0]))
    voxels, dtype = scan.voxels, supported(like).dtype
    in_place = voxels.flags.writeable and (len(voxels), voxels.dtype) == (len(like), dtype)
    out = voxels if in_place else np.empty_like(voxels, dtype, shape=(len(like), *voxels.shape[1:]))
    source, target = (each.transpose(0, *(axis + 1 for axis in memory_order(voxels[0]))) for each in (voxels, out))
    step = max(_SLAB_VOXELS // source[:, 0].size, 1)
    for first in range(0, source.shape[1], step):  # so that what MONAI makes on the way stays in the cache
        target[:, first : first + step] = change(torch.from_numpy(source[:, first : first + step].copy())).numpy()
    return Scan(like, out, None)


def histogram(scan: Scan, channels: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    """The values in these `channels` of a scan that has a table, in order, and how often each occurs."""
    values, counts = [], []
    for codes, table in map(scan.channel, channels):
        assert table is not None
        codes = codes.transpose(memory_order(codes))
        slabs = [(codes[first:stop], len(table)) for first, stop in parts_of(len(codes))]
        own = np.sum(map_in_threads(lambda slab: _counted(*slab), slabs), axis=0)
        values.append(table[own > 0])
        counts.append(own[own > 0])
    order = np.argsort(joined := np.concatenate(values))
    return joined[order], np.concatenate(counts)[order]


def _counted(codes: np.ndarray, length: int) -> np.ndarray:
    counts = np.zeros((4, length + 8), np.int64)
    kernels().count(*flat_view(codes), codes.shape, counts)
    return np.sum(counts[:, :length], axis=0)


def extremes(scan: Scan) -> np.ndarray:
    """The lowest and the highest value, as a row for each channel. With a NaN in a channel, its highest is that."""
    if scan.table is None:
        return np.array(map_in_threads(lambda channel: (channel.min(), channel.max()), list(scan.voxels)))
    return np.array([histogram(scan, [channel])[0][[0, -1]] for channel in range(scan.shape[0])])


def positive_box(scan: Scan, channels: Sequence[int]) -> list[slice] | None:
    """The smallest window that holds each positive voxel of these `channels`, or None if there is none."""
    order = memory_order(scan.voxels[0])
    low, high = np.array([scan.shape[axis + 1] for axis in order]), np.full(3, -1)
    for voxels, table in map(scan.channel, channels):
        flat, start, steps = flat_view(voxels := voxels.transpose(order))
        kernels().widen_box(flat, None if table is None else table > 0, start, steps, voxels.shape, low, high)
    return None if high[0] < 0 else [slice(low[at], high[at] + 1) for at in np.argsort(order)]
