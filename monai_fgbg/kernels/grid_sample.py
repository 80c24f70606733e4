"""Torch's `affine_grid` and `grid_sample` in one pass over a volume, with every rounding of theirs.

A change of spacing often puts new voxels on old ones, or midway between two. There the last bit of a coordinate decides
a label, and whether an image is exactly zero, and with that the indices and the seeded centers of a later cropper. With
the general kernel, 1% of the labels would differ at such spacings.
"""

from __future__ import annotations

import itertools
import math
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import functional

from .._core.arrays import Array, as_tensor_for_reading, memory_order, numpy_if_on_host
from .._core.compiled import flat_view, has_numba, is_compilable
from .._core.threads import map_in_threads
from ..geometry.grid import Shape
from ..geometry.plan import Window
from .coded import Coded, decoded, parts_of, volume_kernels

_SLAB_VOXELS = 1 << 19  # for which plain torch holds coordinates at a time


class Sampling(NamedTuple):
    """The arguments with which MONAI calls `affine_grid` and `grid_sample`. They work in the dtype of `theta`."""

    theta: torch.Tensor
    size: Shape
    is_linear: bool  # or else nearest neighbor
    pads_border: bool  # or else zeros
    align_corners: bool

    def ticks(self, window: Window, device: torch.device) -> list[torch.Tensor]:
        """Along each axis of a `window` of the result, the coordinates from -1 to 1 that `theta` multiplies."""
        identity = torch.eye(2, 3, dtype=self.theta.dtype, device=device)[None]
        return [
            functional.affine_grid(identity, [1, 1, 2, length], self.align_corners)[0, 0, axis, 0]
            for length, axis in zip(self.size, window)
        ]


class _KernelSampling(NamedTuple):
    """What the kernels know of a `Sampling`."""

    theta: np.ndarray
    ticks: tuple[np.ndarray, ...]
    align_corners: bool
    pads_border: bool
    is_fused: bool  # whether torch's matrix product rounds a product and a sum only once


def resampled(coded: Coded, sampling: Sampling) -> Coded:
    """`coded` after the `sampling`. Nearest neighbor keeps its dtype and table, and a blend gives float32."""
    window = tuple(slice(0, length) for length in sampling.size)
    if sampling.is_linear:
        if _suits_kernels(coded.voxels):
            return Coded(_on_kernels(coded, sampling, window, _is_fused(sampling.theta.dtype)))
        return Coded(_in_torch(decoded(coded), sampling, window, torch.float32).numpy())
    if coded.table is None or sampling.pads_border:
        return coded._replace(voxels=np.asarray(picked(coded.voxels, sampling, window)))
    zeros = np.flatnonzero((coded.table == 0).all(axis=0))
    if not len(zeros) or not _suits_kernels(coded.voxels):
        return resampled(Coded(decoded(coded)), sampling)
    is_fused = _is_fused(sampling.theta.dtype)
    return coded._replace(voxels=_on_kernels(Coded(coded.voxels), sampling, window, is_fused, zeros[0]))


def picked(values: Array, sampling: Sampling, window: Window) -> Array:
    """A `window` of the channel-first `values` after a `sampling` by nearest neighbor, on their device."""
    voxels = numpy_if_on_host(values)
    if isinstance(voxels, np.ndarray) and _suits_kernels(voxels):
        return _on_kernels(Coded(voxels), sampling, window, _is_fused(sampling.theta.dtype))
    result = numpy_if_on_host(_in_torch(voxels, sampling, window, None))
    return result.astype(voxels.dtype, copy=False) if isinstance(result, np.ndarray) else result  # type: ignore[arg-type]


def _suits_kernels(voxels: np.ndarray) -> bool:
    return voxels.ndim == 4 and is_compilable(voxels) and has_numba()


def _in_torch(values: Array, sampling: Sampling, window: Window, dtype: torch.dtype | None) -> torch.Tensor:
    tensor = as_tensor_for_reading(values)
    theta, ticks = sampling.theta.to(tensor.device), sampling.ticks(window, tensor.device)
    out = tensor.new_empty((len(tensor), *map(len, ticks)), dtype=dtype)
    source = tensor.to(theta.dtype) if sampling.is_linear else tensor
    planes = max(_SLAB_VOXELS // math.prod(out.shape[2:]), 1) if tensor.is_cpu else out.shape[1]
    for first, slab in zip(ticks[0].split(planes), out.split(planes, 1)):
        grids = torch.meshgrid([first, *ticks[1:]], indexing="ij")
        base = torch.stack([*grids[::-1], torch.ones_like(grids[0])], -1)
        places = base.view(1, -1, len(ticks) + 1).bmm(theta.transpose(1, 2)).view(1, *grids[0].shape, -1)
        if sampling.is_linear:
            slab.copy_(_grid_sample(source[None], places, sampling)[0])
        else:
            slab.copy_(_gathered(source, places, sampling))
    return out


def _grid_sample(batch: torch.Tensor, places: torch.Tensor, sampling: Sampling) -> torch.Tensor:
    mode, padding = "bilinear" if sampling.is_linear else "nearest", "border" if sampling.pads_border else "zeros"
    return functional.grid_sample(batch, places, mode, padding, sampling.align_corners)


def _gathered(source: torch.Tensor, places: torch.Tensor, sampling: Sampling) -> torch.Tensor:
    """Torch picks from the numbers along each axis, so no channel of `source` has to be converted for it."""
    picks: list[Any] = []
    for axis, length in enumerate(source.shape[1:], 1):
        numbers = torch.arange(1, length + 1, dtype=places.dtype, device=places.device)
        ramp = numbers.view(-1, *[1] * (source.ndim - 1 - axis)).expand(source.shape[1:])
        picks.append(_grid_sample(ramp[None, None], places, sampling)[0, 0].long() - 1)
    values = source[(slice(None), *picks)]
    return values if sampling.pads_border else values.masked_fill_(picks[0] < 0, 0)


def _on_kernels(coded: Coded, sampling: Sampling, window: Window, is_fused: bool, fill: int = 0) -> np.ndarray:
    """The result has the layout of the source, which keeps reads in order."""
    ticks = tuple(line.numpy().copy() for line in sampling.ticks(window, torch.device("cpu")))
    grid = _KernelSampling(
        sampling.theta[0].numpy().copy(), ticks, sampling.align_corners, sampling.pads_border, is_fused
    )
    if coded.table is not None:
        coded = coded._replace(table=coded.table.astype(grid.theta.dtype))
    order = memory_order(coded.voxels[0])
    dtype = np.dtype(np.float32) if sampling.is_linear else coded.voxels.dtype
    out = np.empty((coded.shape[0], *(len(ticks[axis]) for axis in order)), dtype)

    def sample(task: tuple[int, tuple[int, int]]) -> None:
        (voxels, table), kernels = coded.channel(task[0]), volume_kernels()
        kernel, last = (
            (kernels.sample_linear, table) if sampling.is_linear else (kernels.sample_nearest, dtype.type(fill))
        )
        kernel(
            *flat_view(voxels),
            voxels.shape,
            grid,
            order,
            task[1],
            kernels.new_scratch(ticks[order[2]]),
            out[task[0]],
            last,
        )

    map_in_threads(sample, list(itertools.product(range(len(out)), parts_of(out.shape[1]))))
    return out if order == (0, 1, 2) else out.transpose(0, *np.argsort(order) + 1)


@cache
def _is_fused(dtype: torch.dtype) -> bool:
    """Whether the kernels are to fuse products and sums: always, unless torch on this machine is seen not to.

    Where torch rounds in a third way, ties may fall otherwise than its own, as those do between machines. Midway
    between stripes of opposite signs, all that is left of a sum is its rounding, so each bit of that shows.
    """
    shape, size = (23, 25, 27), (22, 24, 26)
    codes = np.tensordot([4, 2, 1], np.indices(shape) % 2, 1).astype(np.uint16)[None]
    stripes = Coded(codes, np.arange(-7, 8, 2, dtype=np.float32)[None])
    noise = np.random.default_rng(0).standard_normal((3, 4)) * torch.finfo(dtype).eps
    theta = torch.from_numpy(np.diag([*np.divide(size, shape)[::-1], 0])[:3] + noise).to(dtype)[None]
    sampling, window = Sampling(theta, size, True, True, False), tuple(slice(0, length) for length in size)
    places = functional.affine_grid(theta, [1, 1, *size], False)
    wanted = _grid_sample(torch.from_numpy(codes[None] * 2.0 - 7).to(dtype), places, sampling)[0].float().numpy()
    return not np.array_equal(_on_kernels(stripes, sampling, window, is_fused=False), wanted)
