"""What a step does to an array, and merging that into its view in as few passes as the values allow."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from .._core.arrays import plain, torch_dtype
from ..geometry.grid import Shape
from ..geometry.maps import as_whole_steps, identity_map
from ..geometry.plan import Window
from ..kernels.job import ADD, CLIP, CONSTANT, DIVIDE, MULTIPLY, Displacement, PointOps, SamplingGrid
from ..volumes.volume import Volume
from .metadata import Record
from .padding import Padding
from .renderer import fill_of
from .views import Block, FusionBarrier, Input, Pass, PassOutput, View, origin_of


class Move(NamedTuple):
    """Crop, pad, flip or turn, with no interpolation.

    Each `matrix` leads from a voxel of the result to one of the input.
    """

    matrix: np.ndarray
    size: Shape
    padding: Padding | None = None  # for a result that reaches beyond the input


class Warp(NamedTuple):
    """Resample to `size`.

    `matrix` leads from a voxel of the result to a place in the input, and a `path` bends that.
    """

    matrix: np.ndarray | None  # None if it did not fire; its mode still tells a label from an image
    size: Shape
    linear: bool
    padding: int
    merges: bool = False  # it sees past the edges of a crop, and shares one resampling with the other warps
    path: Displacement | SamplingGrid | None = None


class Pointwise(NamedTuple):
    """Apply `point_ops` to each voxel."""

    point_ops: PointOps


class Cast(NamedTuple):
    """Convert the voxels to `dtype`."""

    dtype: torch.dtype


class Retype(NamedTuple):
    """Change the type: the result has metadata, or it has none from here on. Either way it may lose its trace."""

    has_metadata: bool
    keeps_trace: bool


@dataclass(frozen=True)
class DropAxis(Pass):
    """Leaves out a spatial `axis` of one voxel."""

    axis: int
    from_affine: bool

    def output_spec(self, given: View) -> tuple[int, Shape, torch.dtype]:
        return given.channels, (*given.size[: self.axis], *given.size[self.axis + 1 :]), given.dtype

    def needs(self, window: Window, size: Shape) -> Window:
        return (*window[: self.axis], slice(0, 1), *window[self.axis :])

    def run(self, given: Input, window: Window, out: torch.Tensor | None) -> Block:
        return Block(given.values(self.needs(window, given.size)).squeeze(1 + self.axis))


class Eager(NamedTuple):
    """Work on a whole volume that is done at once. It may use up the array of its view; see `volumes`."""

    work: Callable[[View], View]


Action = Move | Warp | Pointwise | Cast | Retype | Eager | Pass


TO_FLOAT = Cast(torch.float32)


class Effect(NamedTuple):
    """What a draw does to one key: to its voxels, its trace and its affine."""

    actions: tuple[Action, ...] = ()
    record: Record | None = None
    matrix: np.ndarray | None = None


def merged(view: View, action: Action, merging: bool = False) -> View:
    """`view` after `action`: in the same pass, or in a new one where that would change a value."""
    if isinstance(action, Move):
        if action.padding is not None:
            action.padding.require_fit(view.dtype, origin_of(view))
            view = view.then(FusionBarrier()) if view.is_moved and not merging else view
            view = _padded(view, action.padding.mode, action.padding.value)._replace(is_padded=True)
        return view.moved(action.matrix, action.size)
    if isinstance(action, Pointwise):
        has_blended_edges = view.linear and view.padding == CONSTANT and not merging
        if has_blended_edges and any(own.code not in (ADD, MULTIPLY, DIVIDE) for own in action.point_ops):
            view = view.then(FusionBarrier())
        view = view if view.dtype is torch.float32 else _cast(view, torch.float32)
        return view._replace(point_ops=view.point_ops + action.point_ops)
    if isinstance(action, Warp):
        return _with_warp_merged(view, action) if action.merges else _warped(view, action)
    if isinstance(action, Cast):
        return _cast(view, action.dtype)
    if isinstance(action, Eager):
        return action.work(view)
    return view if isinstance(action, Retype) else view.then(action)


def source_dtype(view: View) -> torch.dtype:
    """The dtype of what `view` reads."""
    source = view.source
    return source.dtype if isinstance(source, (PassOutput, Volume)) else torch_dtype(plain(source).dtype)


def _cast(view: View, dtype: torch.dtype) -> View:
    """A pass converts its source as it reads, so only one that does nothing else can take a further dtype."""
    if view.dtype is dtype:
        return view
    narrows_fill = dtype is not torch.float32 and np.any(view.fill)
    if view.point_ops or view.linear or narrows_fill or view.dtype is not source_dtype(view):
        view = view.then(FusionBarrier())
    return view._replace(dtype=dtype)


def _padded(view: View, mode: int, value: float) -> View:
    return view._replace(padding=mode, fill=value, ops_before_fill=len(view.point_ops))


def _warped(view: View, warp: Warp) -> View:
    assert warp.matrix is not None
    view = _cast(
        view.then(FusionBarrier()) if view.is_moved or (view.point_ops and warp.linear) else view, torch.float32
    )
    how = warp.linear, warp.padding, 0.0, view.is_padded, view.point_ops, len(view.point_ops), warp.path
    return View(view.source, view.matrix @ warp.matrix, warp.size, view.channels, view.dtype, *how)


def _with_warp_merged(view: View, warp: Warp) -> View:
    """Nearest neighbor wins over linear, so that a label gains no new value."""
    view = _cast(view.then(FusionBarrier()) if view.path and warp.path else view, torch.float32)
    view = view._replace(linear=warp.linear and view.linear is not False)
    if warp.matrix is None:
        return view
    if view.linear and view.point_ops and view.path is None and as_whole_steps(view.matrix) is not None:
        view = with_clip_first(view)
    moved = (view if view.is_padded else _padded(view, warp.padding, 0.0)).moved(warp.matrix, warp.size)
    if isinstance(warp.path, Displacement):
        return moved._replace(path=warp.path._replace(pull=view.matrix[:-1, :-1] @ warp.path.pull))
    return moved


def with_clip_first(view: View) -> View:
    """A view that interpolates what its points make of its source. Without a clip, the order makes no difference."""
    if all(point.code != CLIP for point in view.point_ops):
        return view
    source = View(view.source, identity_map(len(view.size)), view.source_size, view.channels, view.dtype)
    clipped = source._replace(point_ops=view.point_ops).then(FusionBarrier())
    return view._replace(source=clipped.source, fill=fill_of(view), point_ops=(), ops_before_fill=0)
