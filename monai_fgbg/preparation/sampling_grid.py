"""Torch's `affine_grid` and `grid_sample` in one pass over a scan, with every rounding of theirs.

A change of spacing often puts new voxels on old ones, or midway between two. There the last bit of a coordinate decides
a label, and whether an image is exactly zero, and with that the indices and the seeded centers of a later cropper.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from monai.data import MetaTensor
from torch.nn import functional

from .._core.arrays import numpy_if_on_host
from .._core.checks import UnsupportedError, require
from .._core.compiled import flat_view, has_numba, is_compilable
from .._core.threads import map_in_threads
from ..geometry.grid import Shape
from ..geometry.plan import Window
from .scan import Scan, kernels, memory_order, parts_of


class Grid(NamedTuple):
    """What the kernels know of a grid. `ticks` are the coordinates, from -1 to 1, along each axis of the result."""

    theta: np.ndarray
    ticks: tuple[np.ndarray, ...]
    align_corners: bool
    pads_border: bool
    is_fused: bool  # whether torch's matrix product rounds a product and a sum only once


class Sampling(NamedTuple):
    """The arguments with which MONAI calls `affine_grid` and `grid_sample`. They work in the dtype of `theta`."""

    theta: torch.Tensor
    size: Shape
    mode: str
    padding_mode: str
    align_corners: bool

    @classmethod
    def of(cls, call: Mapping[str, Any]) -> Sampling:
        return cls(call["theta"], call["size"], call["mode"], call["padding_mode"], bool(call["align_corners"]))

    def ticks(self, device: torch.device) -> list[torch.Tensor]:
        """Along each axis of the result, the coordinates from -1 to 1 that `affine_grid` multiplies by `theta`."""
        identity = torch.eye(2, 3, dtype=self.theta.dtype, device=device)[None]
        return [functional.affine_grid(identity, [1, 1, 2, own], self.align_corners)[0, 0, :, 0] for own in self.size]


def require_known(sampling: Sampling) -> None:
    """Raise an `UnsupportedError` for a mode, a padding or a matrix that the kernels lack."""
    require(sampling.mode in ("bilinear", "nearest"), f"its mode is {sampling.mode}")
    require(sampling.padding_mode in ("border", "zeros"), f"its padding_mode is {sampling.padding_mode}")
    is_float = sampling.theta.dtype in (torch.float32, torch.float64)
    require(is_float and sampling.theta.isfinite().all(), "its matrix is not as we know it")


def _grid(sampling: Sampling, is_fused: bool, window: Window | None = None) -> Grid:
    lines = zip(sampling.ticks(torch.device("cpu")), window or [slice(None)] * 3)
    ticks, pads_border = tuple(line.numpy()[own].copy() for line, own in lines), sampling.padding_mode == "border"
    return Grid(sampling.theta[0].numpy().copy(), ticks, sampling.align_corners, pads_border, is_fused)


def resampled(scan: Scan, sampling: Sampling) -> Scan:
    """`scan` after the `sampling`, as float32."""
    require_known(sampling)
    dtype = sampling.theta.dtype
    require(scan.dtype.itemsize <= 4 or dtype is torch.float64, "it works in a narrower dtype than its input has")
    if (is_fused := _is_fused(dtype)) is None:
        raise UnsupportedError("this build of torch rounds its coordinates in a way of its own")
    return (_linear if sampling.mode == "bilinear" else _nearest)(scan, _grid(sampling, is_fused))


def sampled_window(values: torch.Tensor, sampling: Sampling, window: Window) -> torch.Tensor:
    """A `window` of the channel-first `values` after a `sampling` by nearest neighbor, on any device."""
    theta, voxels = sampling.theta.to(values.device), numpy_if_on_host(values)
    if values.ndim == 4 and is_compilable(voxels) and has_numba() and (is_fused := _is_fused(theta.dtype)) is not None:
        scan, grid = Scan(MetaTensor([]), cast(np.ndarray, voxels), None), _grid(sampling, is_fused, window)
        return torch.from_numpy(_sampled(scan, grid, scan.dtype, scan.dtype.type(0)))
    ticks = torch.meshgrid([line[own] for line, own in zip(sampling.ticks(values.device), window)], indexing="ij")
    base = torch.stack([*ticks[::-1], torch.ones_like(ticks[0])], -1)
    places = base.view(1, -1, len(ticks) + 1).bmm(theta.transpose(1, 2)).view(1, *ticks[0].shape, -1)
    options = sampling.mode, sampling.padding_mode, sampling.align_corners
    channels = (functional.grid_sample(own.to(theta.dtype)[None, None], places, *options)[0] for own in values)
    return torch.cat([channel.float() for channel in channels])


def _nearest(scan: Scan, grid: Grid) -> Scan:
    fill = 0
    if scan.table is not None and not grid.pads_border:
        zeros = np.flatnonzero((scan.table == 0).all(axis=0))
        require(len(zeros), "it pads with zeros, which no stored value of its input stands for")
        fill = zeros[0]
    voxels = _sampled(scan._replace(table=None), grid, scan.voxels.dtype, scan.voxels.dtype.type(fill))
    if scan.table is None:
        return scan._replace(voxels=voxels.astype(np.float32, copy=False))
    return scan._replace(voxels=voxels, table=scan.table.astype(np.float32))


def _linear(scan: Scan, grid: Grid) -> Scan:
    table = None if scan.table is None else scan.table.astype(grid.theta.dtype)
    return Scan(scan.header, _sampled(scan._replace(table=table), grid, np.dtype(np.float32), None), None)


def _sampled(scan: Scan, grid: Grid, dtype: np.dtype, fill: np.generic | None) -> np.ndarray:
    """Linearly, unless there is a `fill`. The result has the layout of the source, which keeps reads in order."""
    order = memory_order(scan.voxels[0])
    out = np.empty((scan.shape[0], *(len(grid.ticks[axis]) for axis in order)), dtype)

    def sample(task: tuple[int, tuple[int, int]]) -> None:
        voxels, table = scan.channel(task[0])
        kernel, last = (kernels().sample_linear, table) if fill is None else (kernels().sample_nearest, fill)
        kernel(*flat_view(voxels), voxels.shape, grid, order, task[1], out[task[0]], last)

    map_in_threads(sample, list(itertools.product(range(len(out)), parts_of(out.shape[1]))))
    return out if order == (0, 1, 2) else out.transpose(0, *np.argsort(order) + 1)


@cache
def _is_fused(dtype: torch.dtype) -> bool | None:
    """Which of the two roundings gives torch's bits on this machine, or None unless exactly one does.

    Midway between stripes of opposite signs, all that is left of a sum is its rounding, so each bit of that shows.
    """
    shape, size = (23, 25, 27), (22, 24, 26)
    codes = np.tensordot([4, 2, 1], np.indices(shape) % 2, 1).astype(np.uint16)[None]
    stripes = Scan(MetaTensor([]), codes, np.arange(-7, 8, 2, dtype=np.float32)[None])
    noise = np.random.default_rng(0).standard_normal((3, 4)) * torch.finfo(dtype).eps
    theta = torch.from_numpy(np.diag([*np.divide(size, shape)[::-1], 0])[:3] + noise).to(dtype)[None]
    values, grid = (
        torch.from_numpy(codes[None] * 2.0 - 7).to(dtype),
        functional.affine_grid(theta, [1, 1, *size], False),
    )
    wanted = functional.grid_sample(values, grid, "bilinear", "border", False)[0].float().numpy()
    plain, fused = (
        np.array_equal(
            _linear(stripes, _grid(Sampling(theta, size, "bilinear", "border", False), is_fused)).voxels, wanted
        )
        for is_fused in (False, True)
    )
    return None if plain == fused else fused
