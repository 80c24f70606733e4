"""The shape, grid and metadata of a source: an array, a tensor or a Volume."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from monai.utils import MetaKeys

from .._core.arrays import to_numpy
from .._core.interop import shape_of
from .._core.names import describe
from ..geometry.grid import Grid, Shape
from .header import no_voxels
from .volume import Volume

_AFFINE = MetaKeys.AFFINE  # looking up a member of an enum is slow

Source = np.ndarray | torch.Tensor | Volume


def spatial_shape(data: Source, role: str) -> Shape:
    """The spatial shape of channel-first `data`, after any pending lazy operations."""
    shape: Any
    if type(data) is Volume:
        shape = data._shape
    elif isinstance(data, MetaTensor):
        if data.pending_operations:
            return tuple(data.peek_pending_shape())
        shape = shape_of(data)
    elif isinstance(data, (np.ndarray, torch.Tensor, Volume)):
        shape = data.shape
    else:
        raise TypeError(
            f"The {describe(role)} must be an array, a tensor or a Volume, not {type(data).__name__}. "
            "Load files with LoadImaged or ToVolumed first."
        )
    if len(shape) < 2 or not shape[0]:
        raise ValueError(
            f"The {describe(role, data)} has shape {tuple(shape)}, but needs a channel and at least one spatial axis. "
            "EnsureChannelFirstd adds the channel axis."
        )
    return tuple(shape)[1:]


def header_of(data: Source) -> MetaTensor:
    """The MetaTensor that carries the metadata of `data`, or MONAI's default metadata. It must not be changed."""
    if isinstance(data, MetaTensor):
        return data
    return data._header if isinstance(data, Volume) else default_header(data.ndim)


@cache
def default_header(ndim: int) -> MetaTensor:
    """The header of an array with `ndim` axes that has no metadata."""
    return MetaTensor(no_voxels(ndim))


def affine_of(header: MetaTensor) -> np.ndarray:
    """The affine of `header` as a float64 array, which may share its memory and must not be changed."""
    affine = header.meta.get(_AFFINE)
    if type(affine) is torch.Tensor and affine.dtype is torch.float64:
        return affine.numpy() if affine.is_cpu and not affine.requires_grad else to_numpy(affine)
    if affine is None:
        return np.eye(4)
    return to_numpy(affine) if isinstance(affine, torch.Tensor) else np.asarray(affine)


def grid_of(data: Source, role: str) -> Grid:
    """The grid of `data`, after any pending lazy operations."""
    shape = spatial_shape(data, role)
    if not isinstance(data, (MetaTensor, Volume)):
        return Grid(shape)
    header = header_of(data)
    affine = header.peek_pending_affine() if header.pending_operations else affine_of(header)
    return Grid(shape, tuple(affine.ravel().tolist()))
