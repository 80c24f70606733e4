"""Torch's `affine_grid` and `grid_sample` in one pass over a volume, with every rounding of theirs.

A change of spacing often puts new voxels on old ones, or midway between two. There the last bit of a coordinate decides
a label, and whether an image is exactly zero, and with that the indices and the seeded centers of a later cropper. With
the general kernel, 1% of the labels would differ at such spacings.
"""

from __future__ import annotations

import itertools
import math
from fractions import Fraction
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import functional

from .._core.arrays import Array, as_tensor_for_reading, memory_order, numpy_if_on_host
from .._core.compiled import flat_view, has_numba, is_compilable
from .._core.compiling import on_kernels_if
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
        return Coded(_on_host(coded, sampling, window))
    if coded.table is None or sampling.pads_border:
        return coded._replace(voxels=_on_host(Coded(coded.voxels), sampling, window))
    if not len(zeros := np.flatnonzero((coded.table == 0).all(axis=0))):
        return resampled(Coded(decoded(coded)), sampling)
    return coded._replace(voxels=_on_host(Coded(coded.voxels), sampling, window, int(zeros[0])))


def picked(values: Array, sampling: Sampling, window: Window) -> Array:
    """A `window` of the channel-first `values` after a `sampling` by nearest neighbor, on their device."""
    if isinstance(voxels := numpy_if_on_host(values), np.ndarray):
        return _on_host(Coded(voxels), sampling, window)
    return _in_torch(voxels, sampling, window, 0)


def _on_host(coded: Coded, sampling: Sampling, window: Window, fill: int = 0) -> np.ndarray:
    """Nearest neighbor finds `fill` beyond the source. The result has the source's layout, so reads stay in order."""
    dtype = np.dtype(np.float32) if sampling.is_linear else coded.voxels.dtype
    order, size = memory_order(coded.voxels[0]), [axis.stop - axis.start for axis in window]
    in_order = np.empty((coded.shape[0], *(size[axis] for axis in order)), dtype)
    out = in_order if list(order) == sorted(order) else in_order.transpose(0, *np.argsort(order) + 1)

    def sample(on_kernels: bool) -> None:
        if on_kernels:
            _on_kernels(coded, sampling, window, fill, in_order)
        else:
            source = coded.voxels if coded.table is None else decoded(coded)
            out[...] = _in_torch(source, sampling, window, fill).numpy()

    suits_kernels = coded.voxels.ndim == 4 and is_compilable(coded.voxels) and has_numba()
    if suits_kernels and _fuses(sampling.theta.dtype) is None:  # torch's values would not be the kernels'
        sample(True)
    else:
        on_kernels_if(suits_kernels, sample)
    return out


def _in_torch(values: Array, sampling: Sampling, window: Window, fill: int) -> torch.Tensor:
    tensor = as_tensor_for_reading(values)
    theta, ticks = sampling.theta.to(tensor.device), sampling.ticks(window, tensor.device)
    out = tensor.new_empty((len(tensor), *map(len, ticks)), dtype=torch.float32 if sampling.is_linear else None)
    source = tensor.to(theta.dtype) if sampling.is_linear else tensor
    planes = max(_SLAB_VOXELS // math.prod(out.shape[2:]), 1) if tensor.is_cpu else out.shape[1]
    for first, slab in zip(ticks[0].split(planes), out.split(planes, 1)):
        grids = torch.meshgrid([first, *ticks[1:]], indexing="ij")
        base = torch.stack([*grids[::-1], torch.ones_like(grids[0])], -1)
        places = base.view(1, -1, len(ticks) + 1).bmm(theta.transpose(1, 2)).view(1, *grids[0].shape, -1)
        if sampling.is_linear:
            slab.copy_(_grid_sample(source[None], places, sampling)[0])
        else:
            slab.copy_(_gathered(source, places, sampling, fill))
    return out


def _grid_sample(batch: torch.Tensor, places: torch.Tensor, sampling: Sampling) -> torch.Tensor:
    mode, padding = "bilinear" if sampling.is_linear else "nearest", "border" if sampling.pads_border else "zeros"
    return functional.grid_sample(batch, places, mode, padding, sampling.align_corners)


def _gathered(source: torch.Tensor, places: torch.Tensor, sampling: Sampling, fill: int) -> torch.Tensor:
    """Torch picks from the numbers along each axis, so no channel of `source` has to be converted for it."""
    picks: list[Any] = []
    for axis, length in enumerate(source.shape[1:], 1):
        numbers = torch.arange(1, length + 1, dtype=places.dtype, device=places.device)
        ramp = numbers.view(-1, *[1] * (source.ndim - 1 - axis)).expand(source.shape[1:])
        picks.append(_grid_sample(ramp[None, None], places, sampling)[0, 0].long() - 1)
    values = source[(slice(None), *picks)]
    return values if sampling.pads_border else values.masked_fill_(picks[0] < 0, fill)


def _on_kernels(coded: Coded, sampling: Sampling, window: Window, fill: int, out: np.ndarray) -> None:
    """The spatial axes of the contiguous `out` are in the source's memory order."""
    ticks = tuple(line.numpy().copy() for line in sampling.ticks(window, torch.device("cpu")))
    is_fused = _fuses(sampling.theta.dtype) is not False
    grid = _KernelSampling(
        sampling.theta[0].numpy().copy(), ticks, sampling.align_corners, sampling.pads_border, is_fused
    )
    if coded.table is not None:
        coded = coded._replace(table=coded.table.astype(grid.theta.dtype))
    order, kernels = memory_order(coded.voxels[0]), volume_kernels()

    def sample(task: tuple[int, tuple[int, int]]) -> None:
        (voxels, table), scratch = coded.channel(task[0]), kernels.new_scratch(ticks[order[2]])
        arguments = *flat_view(voxels), voxels.shape, grid, order, task[1], scratch, out[task[0]]
        if sampling.is_linear:
            kernels.sample_linear(*arguments, table)
        else:
            kernels.sample_nearest(*arguments, out.dtype.type(fill))

    map_in_threads(sample, list(itertools.product(range(len(out)), parts_of(out.shape[1]))))


@cache
def _fuses(dtype: torch.dtype) -> bool | None:
    """Whether torch on this machine rounds a product and a sum of its grid only once, or None if it has a third way.

    The kernels then fuse them, and ties may fall otherwise than torch's own, as those do between machines. This repeats
    their arithmetic in NumPy, for some points in one cell, so that they need not be compiled for it.
    """
    random, size = np.random.default_rng(0), (22, 24, 26)
    theta = torch.from_numpy(random.uniform(-0.12, 0.12, (1, 3, 4))).to(dtype)
    cell = torch.from_numpy(random.standard_normal((1, 1, 2, 2, 2))).to(dtype)
    sampling, points = Sampling(theta, size, True, True, False), tuple(random.integers(size, size=(64, 3)).T)
    places = functional.affine_grid(theta, [1, 1, *size], False)
    wanted = np.column_stack([places[0].numpy()[points], _grid_sample(cell, places, sampling)[0, 0].numpy()[points]])
    z, y, x = (ticks.numpy()[at] for ticks, at in zip(sampling.ticks((slice(None),) * 3, cell.device), points))
    for is_fused in (True, False):
        add_product = partial(_add_product, is_fused)
        grid = [add_product(add_product(x * a, y, b), z, c) + d for a, b, c, d in theta[0].numpy()]
        along_x, along_y, along_z = ((1 - share, share) for share in (((axis + 1) * 2 - 1) / 2 for axis in grid))
        corners = np.ndenumerate(cell[0, 0].numpy())
        blended = sum(along_x[i] * along_y[j] * along_z[k] * value for (k, j, i), value in corners)
        if np.array_equal(np.column_stack([*grid, blended]), wanted):
            return is_fused
    return None


def _add_product(is_fused: bool, totals: np.ndarray, values: np.ndarray, factor: np.floating) -> np.ndarray:
    if not is_fused:
        return totals + values * factor
    exact = np.frompyfunc(lambda number: Fraction(float(number)), 1, 1)
    return np.array(exact(totals) + exact(values) * exact(factor), np.float64).astype(totals.dtype)
