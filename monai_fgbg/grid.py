"""The voxel grid of an input, and the checks that two inputs share one."""

from __future__ import annotations

import itertools
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from monai.data import MetaTensor
from monai.utils import MetaKeys, issequenceiterable

from ._arrays import to_numpy
from ._naming import describe
from .volumes.volume import Volume, no_voxels

Source = np.ndarray | torch.Tensor | Volume
Shape = tuple[int, ...]
Affine = tuple[float, ...]  # a matrix, row by row

TOLERANCE_IN_VOXELS = 0.1


class Grid(NamedTuple):
    """A spatial shape, and its place in the world where metadata tells it."""

    shape: Shape
    affine: Affine | None = None


def spatial_shape(data: Source, role: str) -> Shape:
    """The spatial shape of channel-first `data`, after any pending lazy operations."""
    if isinstance(data, MetaTensor):
        if data.pending_operations:
            return tuple(data.peek_pending_shape())
        shape = data.as_tensor().shape
    elif isinstance(data, (np.ndarray, torch.Tensor, Volume)):
        shape = data.shape  # type: ignore[assignment]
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


def resolve_size(spatial_size: Any, shape: Shape, role: str = "label") -> Shape:
    """One patch length per axis of `shape`. As in MONAI, None and lengths below 1 stand for the whole axis."""
    sizes = (
        spatial_size
        if type(spatial_size) is tuple or issequenceiterable(spatial_size)
        else (spatial_size,) * len(shape)
    )
    if len(sizes) != len(shape):
        raise ValueError(
            f"spatial_size {tuple(sizes)} has {len(sizes)} axes, but the {describe(role)} has spatial shape "
            f"{shape} after its first axis is taken as channels. If it has no channel axis, apply EnsureChannelFirstd."
        )
    return tuple([int(size) if size and size > 0 else length for size, length in zip(sizes, shape)])


def header_of(data: Source) -> MetaTensor:
    """The MetaTensor that carries the metadata of `data`, or MONAI's default metadata. It must not be changed."""
    if isinstance(data, MetaTensor):
        return data
    return data._header if isinstance(data, Volume) else default_header(data.ndim)


@cache
def default_header(ndim: int) -> MetaTensor:
    return MetaTensor(no_voxels(ndim))


def affine_of(header: MetaTensor) -> np.ndarray:
    affine = header.meta.get(MetaKeys.AFFINE)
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


def require_shape(data: Source, role: str, shape: Shape, other_role: str) -> None:
    """Refuse `data` unless it has the spatial `shape` of the input in `other_role`."""
    found = spatial_shape(data, role)
    if found != shape:
        hint = "Bring them to one grid first, for example with ResampleToMatchd."
        if len(found) != len(shape):
            hint = "If one lacks its channel axis, apply EnsureChannelFirstd to it."
        raise ValueError(
            f"The {describe(role, data)} has spatial shape {found}, but the {describe(other_role)} has {shape}. {hint}"
        )


def require_current(indexed: Grid, current: Grid, data: Source | None, role: str) -> None:
    """Refuse indices that were made on the grid `indexed`, now that `data` lies on `current`."""
    if indexed.shape != current.shape:
        change = f"spatial shape {indexed.shape}, and it now has {current.shape}"
    elif data is not None and _has_moved(indexed, current, header_of(data)):
        before = "no affine" if indexed.affine is None else f"the affine {_rounded(indexed.affine)}"
        change = f"{before}, and it now has {_rounded(current.affine)}"
    else:
        return
    raise ValueError(
        f"The indices for the {describe(role, data)} are stale: they were made for {change}. "
        "Put flips, rotations, pads and resampling before the indexer or after the cropper."
    )


def _has_moved(indexed: Grid, current: Grid, header: MetaTensor) -> bool:
    if current.affine is None:
        return False
    now = _matrix(current.affine)
    identity = np.eye(len(now))
    if indexed.affine is None:
        # A bare array starts at the identity. Without a trace, the affine was attached rather than changed.
        traced = bool(header.applied_operations or header.pending_operations)
        return traced and displacement(identity, now, current.shape) > TOLERANCE_IN_VOXELS
    if np.array_equal(now, identity) and MetaKeys.ORIGINAL_AFFINE not in header.meta:
        return False  # a cache dropped the metadata, and a later transform put the default in its place
    return displacement(_matrix(indexed.affine), now, current.shape) > TOLERANCE_IN_VOXELS


def displacement(first: np.ndarray, second: np.ndarray, shape: Shape) -> float:
    """How far apart two affines put a corner of the grid, in voxels of the first."""
    rank = min(len(first) - 1, len(second) - 1, len(shape))
    world = min(len(first), len(second)) - 1
    corners = np.array(list(itertools.product(*((0, length) for length in shape[:rank]))), dtype=float).T
    ends = [affine[:world, :rank] @ corners + affine[:world, -1:] for affine in (first, second)]
    voxel = np.linalg.norm(first[:world, :rank], axis=0).min()
    return float(np.linalg.norm(ends[0] - ends[1], axis=0).max() / (voxel or 1.0))


def _matrix(affine: Any) -> np.ndarray:
    return np.reshape(affine, (round(len(affine) ** 0.5), -1))


def _rounded(affine: Any) -> list[list[float]]:
    return _matrix(affine)[:-1].round(3).tolist()
