"""Steps that resample."""

from __future__ import annotations

import inspect
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import monai.transforms as mt
import numpy as np
import torch
from monai.data import MetaTensor
from monai.transforms.utils import scale_affine
from monai.utils import LazyAttr, MetaKeys, ensure_tuple, fall_back_tuple, issequenceiterable

from ..._core.arrays import to_numpy, torch_dtype
from ..._core.checks import require
from ...arrays.padding import PADDINGS
from ...geometry.grid import Shape
from ...geometry.maps import with_rank
from ...ops import elastic, resizing, warps
from ...ops.op import ArraySpecs, Mode, Range
from .rule import ReadContext, Rule, numbers

_MODES = {"bilinear", "trilinear", "linear", "nearest", "nearest-exact"}
_GRID_MODES, _GRID_PADDINGS = {"bilinear", "trilinear", "linear", "nearest"}, {"zeros", "border", "reflection"}
_ZOOM_PADDINGS = {"constant", "edge", "replicate", "reflect", "symmetric"}
_AFFINE_ALIGNS_CORNERS = "align_corners" in inspect.signature(scale_affine).parameters


def _modes(step: Any, further: Iterable[str] = (), dtype: Any = None) -> dict[Hashable, Mode]:
    count = len(step.keys)
    paddings, aligned = (
        getattr(step, "padding_mode", ["border"] * count),
        getattr(step, "align_corners", [False] * count),
    )
    for mode, padding in zip(map(str, step.mode), map(str, paddings)):
        require(mode in {*_MODES, *further}, f"the kernels lack the mode {mode!r}; pass mode='bilinear' or 'nearest'")
        require(
            padding in PADDINGS,
            f"the kernels lack the padding_mode {padding!r}; pad with zeros, the border or a reflection",
        )
    dtypes = [None if own is None else torch_dtype(own) for own in getattr(step, "dtype", [dtype] * count)]
    return dict(zip(step.keys, map(Mode, step.mode, paddings, aligned, dtypes)))


def _on_a_grid(modes: dict[Hashable, Mode], device: Any = None) -> dict[str, Any]:
    """The fields of a warp that MONAI does with `grid_sample`."""
    inexact = None
    if any(str(mode.name) not in _GRID_MODES or str(mode.padding) not in _GRID_PADDINGS for mode in modes.values()):
        inexact = "its mode or padding_mode is not one of grid_sample's"
    elif device is not None and torch.device(device).type != "cpu":
        inexact = "it has a device; leave that out, and give the device to PatchLoader"
    return {"modes": modes, "inexact": inexact}


def _ranges(grid: mt.RandAffineGrid) -> warps.Ranges:
    def bounds(given: Any) -> Range:
        low, high = given if issequenceiterable(given) else (-given, given)
        return float(low), float(high)

    ranges = grid.rotate_range, grid.shear_range, grid.translate_range, grid.scale_range
    return tuple(tuple(bounds(each) for each in own if each is not None) for own in ranges)


def _random_affine(step: mt.RandAffined, context: ReadContext) -> warps.Affine:
    inner = step.rand_affine
    fields = _on_a_grid(_modes(step, dtype=inner.resampler.dtype), inner.resampler.device)
    ranges = _ranges(inner.rand_affine_grid)
    return warps.Affine(**context.basics(step, step, inner), **fields, size=inner.spatial_size, ranges=ranges)


def _affine(step: Any, context: ReadContext) -> warps.Affine:
    inner, grid = step.affine, step.affine.affine_grid
    require(not grid.align_corners, "the kernels lack its align_corners; leave that out")
    fields = _on_a_grid(_modes(step, dtype=inner.resampler.dtype), inner.resampler.device)
    if grid.dtype is not torch.float32:
        fields["inexact"] = "its dtype is not float32"
    parameters = grid.rotate_params, grid.shear_params, grid.translate_params, grid.scale_params
    fixed: Any = warps.Parameters(*parameters, getattr(grid, "rotate_order", "XYZ"))
    if grid.affine is not None:
        fixed = np.asarray(to_numpy(torch.as_tensor(grid.affine)), float)
    return warps.Affine(**context.basics(step, inner), **fields, size=inner.spatial_size, fixed=fixed)


def _random_rotation(step: mt.RandRotated, context: ReadContext) -> warps.Rotate:
    inner, fields = step.rand_rotate, _on_a_grid(_or_default(_modes(step), step.rand_rotate))
    ranges: Any = inner.range_x, inner.range_y, inner.range_z
    return warps.Rotate(
        **context.basics(step, step, inner, "Rotate"), **fields, keeps_size=inner.keep_size, ranges=ranges
    )


def _rotation(step: mt.Rotated, context: ReadContext) -> warps.Rotate:
    inner = step.rotator
    fields = _on_a_grid(_or_default(_modes(step), inner))
    fields["rotate_order"] = getattr(inner, "rotate_order", "XYZ")
    return warps.Rotate(**context.basics(step, inner), **fields, keeps_size=inner.keep_size, angles=inner.angle)


def _or_default(modes: dict[Hashable, Mode], inner: Any) -> dict[Hashable, Mode]:
    """An option that is None is left to the array form."""
    return {
        key: replace(
            mode,
            align_corners=inner.align_corners if mode.align_corners is None else mode.align_corners,
            dtype=mode.dtype or (inner.dtype and torch_dtype(inner.dtype)),
        )
        for key, mode in modes.items()
    }


def _resizing(step: Any, inner: Any) -> dict[str, Any]:
    modes, inexact = _or_default(_modes(step, ["area"]), inner), None
    if any(mode.align_corners is not None and not mode.linear for mode in modes.values()):
        inexact = "torch takes align_corners only with a linear mode"
    if any(str(mode.padding) not in _ZOOM_PADDINGS for mode in modes.values()) and not isinstance(step, mt.Resized):
        inexact = "its padding_mode is not one of np.pad's"
    return {"modes": modes, "inexact": inexact, "affine_aligns_corners": _AFFINE_ALIGNS_CORNERS}


def _zoom(step: Any, context: ReadContext) -> resizing.Zoom:
    is_random = isinstance(step, mt.RandZoomd)
    inner = step.rand_zoom if is_random else step.zoomer
    require(not inner.kwargs, "the kernels lack further padding arguments; leave them out")
    given: Any = {"ranges": tuple(zip(inner.min_zoom, inner.max_zoom))} if is_random else {"factors": inner.zoom}
    basics = context.basics(step, step, inner, "Zoom") if is_random else context.basics(step, inner)
    return resizing.Zoom(**basics, **_resizing(step, inner), **given, keeps_size=inner.keep_size)


def _resize(step: mt.Resized, context: ReadContext) -> resizing.Resize:
    inner: Any = step.resizer
    require(not any(step.anti_aliasing), "the kernels lack anti_aliasing")
    longest = inner.spatial_size if inner.size_mode == "longest" else None
    require(longest is None or numbers(longest), "its spatial_size is not one number")
    size = ensure_tuple(inner.spatial_size) if longest is None else None
    return resizing.Resize(**context.basics(step, inner), **_resizing(step, inner), size=size, longest=longest)


def _elastic(step: Any, inner: Any, context: ReadContext) -> dict[str, Any]:
    # The step notes the device of its first input there, so only another one than the CPU can have been asked for.
    fields = _on_a_grid(_modes(step, dtype=inner.resampler.dtype), inner.device)
    return context.basics(step) | fields | {"size": inner.spatial_size, "ranges": _ranges(inner.rand_affine_grid)}


def _elastic_3d(step: mt.Rand3DElasticd, context: ReadContext) -> elastic.SmoothedElastic:
    inner = step.rand_3d_elastic
    fields = _elastic(step, inner, context)
    return elastic.SmoothedElastic(**fields, rank=3, magnitudes=inner.magnitude_range, sigmas=inner.sigma_range)


def _elastic_2d(step: mt.Rand2DElasticd, context: ReadContext) -> elastic.SplineElastic:
    inner = step.rand_2d_elastic
    grid, fields = inner.deform_grid, _elastic(step, inner, context)
    spacing = fall_back_tuple(grid.spacing, (1.0, 1.0))
    return elastic.SplineElastic(**fields, rank=2, magnitudes=grid.magnitude, spacing=spacing)


def _regrid(step: Any, context: ReadContext) -> warps.Regrid:
    is_spacing = isinstance(step, mt.Spacingd)
    require(
        not (is_spacing and step.spacing_transform.recompute_affine), "the kernels lack recompute_affine; leave it out"
    )
    inexact = "folding it changes its values, so pass resample_once=True to allow that"
    modes = _modes(step) if is_spacing else {}
    if is_spacing:
        inner = step.spacing_transform
        arguments = {name: tuple(getattr(inner, name).tolist()) for name in ("pixdim", "min_pixdim", "max_pixdim")}
        arguments |= {
            name: getattr(step, name) for name in ("mode", "align_corners", "scale_extent", "ensure_same_shape")
        }
        arguments |= {"diagonal": inner.diagonal}
    else:
        arguments = {name: getattr(step.ornt_transform, name) for name in ("as_closest_canonical", "axcodes", "labels")}
    grids = partial(_lazy_grids, type(step), {"keys": step.keys, **arguments})
    return warps.Regrid(**context.basics(step), modes=modes, inexact=inexact, grids=grids)


def _lazy_grids(
    kind: type, arguments: Mapping[str, Any], specs: ArraySpecs
) -> dict[Hashable, tuple[np.ndarray, Shape]]:
    """The map and the size for each key, which the lazy mode of a new step of `kind` works out on a single voxel."""
    step, stand_ins = kind(**arguments, allow_missing_keys=True), {}
    for key, spec in specs.items():
        ndim, space = len(spec.size) + 1, {name: spec.meta[name] for name in [MetaKeys.SPACE] if name in spec.meta}
        stand_ins[key] = MetaTensor(torch.zeros((1,) * ndim), meta=space | {MetaKeys.AFFINE: spec.affine})
        stand_ins[key].push_pending_operation({LazyAttr.SHAPE: spec.size, LazyAttr.AFFINE: torch.eye(ndim).double()})
    pending = {key: result.pending_operations[-1] for key, result in step(stand_ins, lazy=True).items()}
    return {
        key: (with_rank(to_numpy(own[LazyAttr.AFFINE]), len(specs[key].size)), tuple(map(int, own[LazyAttr.SHAPE])))
        for key, own in pending.items()
    }


def _low_resolution(step: mt.RandSimulateLowResolutiond, context: ReadContext) -> resizing.LowResolution:
    inner: Any = step.sim_lowres_tfm
    modes = [Mode(str(name)) for name in (inner.downsample_mode, inner.upsample_mode)]
    require({mode.name for mode in modes} <= {*_MODES, "area"}, "the kernels lack its downsample_mode or upsample_mode")
    down, up = (replace(mode, align_corners=mode.linear and inner.align_corners) for mode in modes)
    return resizing.LowResolution(**context.basics(step), factors=inner.zoom_range, down=down, up=up)


def _generators(inner: str, *parts: str) -> tuple[str, ...]:
    return (inner, *(f"{inner}.{part}" for part in parts))


WARPS: dict[type, Rule] = {
    mt.Affined: Rule(_affine, joins=True),
    mt.RandAffined: Rule(_random_affine, _generators("rand_affine", "rand_affine_grid"), joins=True),
    mt.Rotated: Rule(_rotation, joins=True),
    mt.RandRotated: Rule(_random_rotation, ("rand_rotate",), joins=True),
    mt.Zoomd: Rule(_zoom, joins=True),
    mt.RandZoomd: Rule(_zoom, ("rand_zoom",), joins=True),
    mt.Spacingd: Rule(_regrid, joins=True),
    mt.Orientationd: Rule(_regrid, joins=True),
    mt.Resized: Rule(_resize),
    mt.Rand2DElasticd: Rule(_elastic_2d, _generators("rand_2d_elastic", "rand_affine_grid", "deform_grid")),
    mt.Rand3DElasticd: Rule(_elastic_3d, _generators("rand_3d_elastic", "rand_affine_grid")),
    mt.RandSimulateLowResolutiond: Rule(_low_resolution, ("sim_lowres_tfm",)),
}
