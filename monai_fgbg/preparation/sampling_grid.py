"""Torch's `affine_grid` and `grid_sample` in one pass over a scan, with every rounding of theirs.

A change of spacing often puts new voxels on old ones, or midway between two. There the last bit of a coordinate decides
a label, and whether an image is exactly zero, and with that the indices and the seeded centers of a later cropper.
"""

from __future__ import annotations

import itertools
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from monai.data import MetaTensor
from torch.nn import functional

from .._core.checks import UnsupportedError, require
from .._core.compiled import flat_view
from .._core.threads import map_in_threads
from ..geometry.grid import Shape
from .scan import Scan, kernels, memory_order, parts_of


class Grid(NamedTuple):
    """What the kernels know of a grid. `ticks` are the coordinates, from -1 to 1, along each axis of the result."""

    theta: np.ndarray
    ticks: tuple[np.ndarray, ...]
    align_corners: bool
    pads_border: bool
    is_fused: bool  # whether torch's matrix product rounds a product and a sum only once


def _grid(theta: torch.Tensor, size: Shape, align_corners: bool, pads_border: bool, is_fused: bool) -> Grid:
    identity = torch.eye(2, 3, dtype=theta.dtype)[None]
    lines = [functional.affine_grid(identity, [1, 1, 2, length], align_corners)[0, 0, :, 0] for length in size]
    ticks = tuple(line.numpy().copy() for line in lines)
    return Grid(theta[0].numpy().copy(), ticks, align_corners, pads_border, is_fused)


def resampled(scan: Scan, theta: torch.Tensor, size: Shape, mode: str, padding_mode: str, align_corners: bool) -> Scan:
    """`scan` as float32, as `grid_sample` gives it on the `affine_grid` of `theta`, in the dtype of that."""
    require(mode in ("bilinear", "nearest"), f"its mode is {mode}")
    require(padding_mode in ("border", "zeros"), f"its padding_mode is {padding_mode}")
    require(theta.dtype in (torch.float32, torch.float64) and theta.isfinite().all(), "its matrix is not as we know it")
    require(scan.dtype.itemsize <= 4 or theta.dtype is torch.float64, "it works in a narrower dtype than its input has")
    if (is_fused := _is_fused(theta.dtype)) is None:
        raise UnsupportedError("this build of torch rounds its coordinates in a way of its own")
    grid = _grid(theta, size, align_corners, padding_mode == "border", is_fused)
    return _linear(scan, grid) if mode == "bilinear" else _nearest(scan, grid)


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
        np.array_equal(_linear(stripes, _grid(theta, size, False, True, is_fused)).voxels, wanted)
        for is_fused in (False, True)
    )
    return None if plain == fused else fused
