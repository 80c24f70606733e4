"""Steps that resample. Each becomes a matrix, with the meaning that MONAI gives its parameters."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import monai.transforms as mt
import numpy as np
import torch
from monai.data import MetaTensor
from monai.transforms.utils import create_rotate, create_scale, create_shear, create_translate
from monai.utils import LazyAttr, MetaKeys, ensure_tuple_rep

from ..._core.arrays import to_numpy
from ...geometry.grid import Shape, resolve_size
from ...geometry.maps import about_centers, identity_map, resize_map, shift_map, with_rank
from ...patches.kernels.job import BORDER, CONSTANT, MIRROR, SYMMETRIC
from ...patches.views import PADDINGS, View
from ...volumes.sources import header_of
from .rule import WARP, Rule, Views, first_view

_LINEAR = {"bilinear": True, "trilinear": True, "linear": True, "nearest": False, "nearest-exact": False}
_PADDINGS = {"zeros": CONSTANT, "border": BORDER, "reflection": SYMMETRIC, "replicate": BORDER, "symmetric": SYMMETRIC}
_PADDINGS |= PADDINGS

Geometry = Callable[[Hashable, View, bool], tuple[np.ndarray, Shape]]  # its last argument is align_corners


def _warped(step: Any, views: Views, geometry: Geometry) -> Views:
    aligned = getattr(step, "align_corners", (False,) * len(step.keys))
    warped = {}
    for key, mode, padding, align in step.key_iterator(views, step.mode, step.padding_mode, aligned):
        beyond = MIRROR if align and str(padding) == "reflection" else _PADDINGS[str(padding)]
        warped[key] = views[key].warped(*geometry(key, views[key], bool(align)), _LINEAR[str(mode)], beyond)
    return warped


def _as_float(step: Any, views: Views) -> Views:
    """What a random warp does when it does not apply. Its mode still tells a label from an image."""
    return {
        key: views[key]._replace(dtype=torch.float32, linear=_LINEAR[str(mode)] and views[key].linear is not False)
        for key, mode in step.key_iterator(views, step.mode)
    }


def _affine_geometry(matrix: np.ndarray, spatial_size: Any) -> Geometry:
    def geometry(_: Hashable, view: View, __: bool) -> tuple[np.ndarray, Shape]:
        size = resolve_size(spatial_size, view.size, "input")
        return about_centers(with_rank(matrix, len(size)), view.size, size), size

    return geometry


def _matrix_of(grid: Any, rank: int) -> np.ndarray:
    """Of an `AffineGrid`, or of the latest draw of a `RandAffineGrid`."""
    matrix = np.eye(rank + 1)
    parameters = (grid.rotate_params, grid.shear_params, grid.translate_params, grid.scale_params)
    for create, values in zip((partial(_rotation, grid), create_shear, create_translate, create_scale), parameters):
        if values:
            matrix = matrix @ create(rank, values)  # type: ignore[operator]
    return matrix


def _rotation(owner: Any, rank: int, angles: Any) -> Any:
    order = {"rotate_order": owner.rotate_order} if hasattr(owner, "rotate_order") else {}
    return create_rotate(rank, angles, **order)


def affine(step: Any, views: Views) -> Views:
    if (first := first_view(step, views)) is None:
        return {}
    grid = step.affine.affine_grid
    matrix = (
        _matrix_of(grid, len(first.size))
        if grid.affine is None
        else np.asarray(to_numpy(torch.as_tensor(grid.affine)), float)
    )
    return _warped(step, views, _affine_geometry(matrix, step.affine.spatial_size))


def rand_affine(step: Any, views: Views) -> Views:
    if (first := first_view(step, views)) is None:
        return {}
    inner, rank = step.rand_affine, len(first.size)
    step.randomize(None)
    inner.randomize()
    matrix = identity_map(rank)
    if step._do_transform:
        inner.rand_affine_grid.randomize()
        matrix = _matrix_of(inner.rand_affine_grid, rank)
    elif resolve_size(inner.spatial_size, first.size, "input") == first.size:
        return _as_float(step, views)
    for _ in step.key_iterator(views):
        inner.randomize()  # MONAI draws these and drops them; the next patch then has its parameters too
    return _warped(step, views, _affine_geometry(matrix, inner.spatial_size))


def _rotate_geometry(rotator: Any, angles: Callable[[int], Any]) -> Geometry:
    def geometry(_: Hashable, view: View, __: bool) -> tuple[np.ndarray, Shape]:
        rank = len(view.size)
        matrix = _rotation(rotator, rank, ensure_tuple_rep(angles(rank), 1 if rank == 2 else 3))
        size = (
            view.size if rotator.keep_size else tuple((np.abs(matrix[:-1, :-1]) @ view.size + 0.5).astype(int).tolist())
        )
        return about_centers(matrix, view.size, size), size

    return geometry


def rotate(step: Any, views: Views) -> Views:
    return _warped(step, views, _rotate_geometry(step.rotator, lambda _: step.rotator.angle))


def rand_rotate(step: Any, views: Views) -> Views:
    inner = step.rand_rotate
    step.randomize(None)
    inner.randomize()
    if not step._do_transform:
        return _as_float(step, views)
    return _warped(
        step, views, _rotate_geometry(inner, lambda rank: inner.x if rank == 2 else (inner.x, inner.y, inner.z))
    )


def _zoom_geometry(factors: Any, keep_size: bool) -> Geometry:
    def geometry(_: Hashable, view: View, align_corners: bool) -> tuple[np.ndarray, Shape]:
        zoomed = tuple(
            math.floor(n * factor) for n, factor in zip(view.size, ensure_tuple_rep(factors, len(view.size)))
        )
        if min(zoomed) < 1:
            raise ValueError(f"A zoom of {factors} leaves nothing of the spatial shape {view.size}.")
        matrix = resize_map(view.size, zoomed, align_corners)
        if not keep_size:
            return matrix, zoomed
        return matrix @ shift_map(
            [z // 2 - n // 2 if z > n else -((n - z) // 2) for n, z in zip(view.size, zoomed)]
        ), view.size

    return geometry


def zoom(step: Any, views: Views) -> Views:
    return _warped(step, views, _zoom_geometry(step.zoomer.zoom, step.zoomer.keep_size))


def rand_zoom(step: Any, views: Views) -> Views:
    if (first := first_view(step, views)) is None:
        return {}
    step.randomize(None)
    step.rand_zoom.randomize(first)
    if not step._do_transform:
        return _as_float(step, views)
    return _warped(step, views, _zoom_geometry(step.rand_zoom._zoom, step.rand_zoom.keep_size))


def _lazy_geometry(step: Any, views: Views) -> Geometry:
    """Where a step depends on the affine, MONAI's own lazy mode works out its grid, here on a single voxel."""
    stand_ins = {}
    for key in step.key_iterator(views):
        view = views[key]
        space = {name: value for name, value in header_of(view.source).meta.items() if name == MetaKeys.SPACE}
        stand_ins[key] = MetaTensor(torch.zeros((1,) * view.ndim), meta=space | {MetaKeys.AFFINE: view.affine})
        stand_ins[key].push_pending_operation(
            {LazyAttr.SHAPE: view.size, LazyAttr.AFFINE: torch.eye(view.ndim).double()}
        )
    results = step(stand_ins, lazy=True)

    def geometry(key: Hashable, view: View, _: bool) -> tuple[np.ndarray, Shape]:
        pending = results[key].pending_operations[-1]
        return with_rank(to_numpy(pending[LazyAttr.AFFINE]), len(view.size)), tuple(map(int, pending[LazyAttr.SHAPE]))

    return geometry


def spacing(step: Any, views: Views) -> Views:
    return _warped(step, views, _lazy_geometry(step, views))


def orientation(step: Any, views: Views) -> Views:
    geometry = _lazy_geometry(step, views)
    return {key: views[key].moved(*geometry(key, views[key], False), None) for key in step.key_iterator(views)}


def _obstacle(step: Any) -> str | None:
    if lacking := [str(mode) for mode in step.mode if str(mode) not in _LINEAR]:
        return f"the kernels lack the mode {lacking[0]!r}; pass mode='bilinear' or 'nearest'"
    if lacking := [str(mode) for mode in step.padding_mode if str(mode) not in _PADDINGS]:
        return f"the kernels lack the padding_mode {lacking[0]!r}; pad with zeros, the border or a reflection"
    parts = [part for part in vars(step).values() if isinstance(part, mt.Transform)]
    if any(getattr(part, "kwargs", None) or getattr(part, "recompute_affine", False) for part in parts):
        return "the kernels lack recompute_affine and further padding arguments; leave them out"
    if isinstance(step, mt.Affined) and step.affine.affine_grid.align_corners:
        return "the kernels lack its align_corners; leave that out"
    return None


WARP_RULES = {
    mt.Affined: Rule(WARP, affine, _obstacle),
    mt.RandAffined: Rule(WARP, rand_affine, _obstacle),
    mt.Rotated: Rule(WARP, rotate, _obstacle),
    mt.RandRotated: Rule(WARP, rand_rotate, _obstacle),
    mt.Zoomd: Rule(WARP, zoom, _obstacle),
    mt.RandZoomd: Rule(WARP, rand_zoom, _obstacle),
    mt.Spacingd: Rule(WARP, spacing, _obstacle),
    mt.Orientationd: Rule(WARP, orientation),
}
