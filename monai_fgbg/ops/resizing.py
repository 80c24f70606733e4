"""Zooms, resizing and low resolution, which treat one axis after the other as torch's `interpolate` does."""

from __future__ import annotations

import inspect
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import monai.transforms as mt
import numpy as np
import torch
from monai.transforms.utils import scale_affine
from monai.utils import TraceKeys, ensure_tuple, ensure_tuple_rep

from .._core.checks import require
from .._core.limits import within_patch_limit
from ..arrays.actions import TO_FLOAT, Action, Effect, Warp
from ..arrays.metadata import TraceId, record_of
from ..arrays.resampling import Resample, resizing
from ..geometry.grid import Shape
from ..geometry.maps import resize_map
from ..kernels.job import CONSTANT, EDGED, Taps, folded
from .moves import cropping, middle
from .op import ArraySpec, ArraySpecs, Effects, Generators, KeyedOp, Kind, Mode, Range, Size, first_of
from .pads import fitting_info, padding
from .registry import KEYS, ReadContext, folds, linear_mode, numbers
from .warp_options import KERNEL_MODES, modes_of, with_defaults
from .warps import WarpOp, result_size

_ZOOM_PADDINGS = {"constant", "edge", "replicate", "reflect", "symmetric"}
_AFFINE_ALIGNS_CORNERS = "align_corners" in inspect.signature(scale_affine).parameters
_FITTING = tuple(TraceId(name, TraceKeys.NONE) for name in ("ResizeWithPadOrCrop", "CenterSpatialCrop", "SpatialPad"))


def resampling(before: Shape, size: Shape, mode: Mode) -> Resample:
    """The pass that resizes an input of the size `before` to `size` in this `mode`."""
    return resizing(before, size, str(mode.name), bool(mode.align_corners), mode.dtype is torch.float64)


@dataclass(frozen=True, kw_only=True)
class ResizingOp(WarpOp):
    """The base of the ops that MONAI carries out with torch's `interpolate`."""

    affine_aligns_corners: bool = True  # MONAI 1.5 leaves that out of the affine

    is_traceable = True

    def affine_of(self, key: Hashable, before: Shape, size: Shape) -> np.ndarray:
        align_corners = bool(self.modes[key].align_corners) and (self.affine_aligns_corners or self.merges)
        if not align_corners or self.merges:
            return resize_map(before, size, align_corners)
        return np.diag([*[(old - 1) / (new - 1) if new > 1 else float(old == 1) for old, new in zip(before, size)], 1])


@dataclass(frozen=True, kw_only=True)
class Resize(ResizingOp):
    """The op of `Resized`: to a `size`, or so that the `longest` axis has that length."""

    size: Size
    longest: int | None  # the length that the longest axis gets, in place of `size`
    can_merge = False  # only after a crop

    def draw(self, generators: Generators, specs: ArraySpecs) -> Effects:
        effects = {}
        for key, spec in specs.items():
            size, mode = self._size_for(spec.size), self.modes[key]
            matrix = self.affine_of(key, spec.size, size)
            action: Action = TO_FLOAT if size == spec.size else resampling(spec.size, size, mode)
            record = self.record(spec.size, {**mode.noted(spec), "new_dim": 0})
            effects[key] = self.merging(key, matrix, size) if self.merges else Effect((action,), record, matrix)
        return effects

    def _size_for(self, before: Shape) -> Shape:
        if self.longest is None:
            return result_size(self.size, before)
        return within_patch_limit(tuple(round(n * (self.longest / max(before))) for n in before), "spatial_size")

    def obstacle(self, specs: ArraySpecs) -> str | None:
        for spec in specs.values():
            if isinstance(self.size, Sequence) and len(self.size) != len(spec.size):
                return "its spatial_size has another number of axes than its input"
        return None


@dataclass(frozen=True, kw_only=True)
class Zoom(ResizingOp):
    """The op of `Zoomd` and `RandZoomd`."""

    keeps_size: bool
    ranges: tuple[Range, ...] = ()
    factors: Sequence[float] | float = 1.0
    value: float = 0.0

    def draw(self, generators: Generators, specs: ArraySpecs) -> Effects:
        if not specs:
            return {}
        fires, factors = self.fires(generators), self.factors
        if self.prob is not None:
            generators[1].random_sample()
            drawn, rank = [generators[1].uniform(*own) for own in self.ranges], len(first_of(specs).size)
            factors = drawn[:1] * (rank - 1) + drawn[-1:] if len(drawn) < 3 else drawn
        return {key: self._effect(key, spec, factors) for key, spec in specs.items()} if fires else self.unfired(specs)

    def _effect(self, key: Hashable, spec: ArraySpec, factors: Sequence[float] | float) -> Effect:
        before, mode = spec.size, self.modes[key]
        zoomed = tuple(math.floor(n * factor) for n, factor in zip(before, ensure_tuple_rep(factors, len(before))))
        if min(zoomed) < 1:
            raise ValueError(f"A zoom of {factors} leaves nothing of the spatial shape {before}.")
        size = before if self.keeps_size else within_patch_limit(zoomed, "zoom")
        crop = cropping(zoomed, middle(size, zoomed))
        lacking = np.subtract(size, crop[0].size).tolist()
        widths = ((0, 0), *[(width // 2, width - width // 2) for width in lacking])
        pad = padding(crop[0].size, widths, str(mode.padding), self.value, "zoom")
        matrix = self.affine_of(key, before, zoomed) @ crop[0].matrix @ pad[0].matrix
        if self.merges:  # up to the edges of its input, a zoom shows no padding
            beyond = EDGED if mode.beyond == CONSTANT else mode.beyond
            return Effect((Warp(matrix, size, mode.linear, beyond, merges=True),), None, matrix)

        whole, taps = resampling(before, zoomed, mode), []
        is_filled = pad[0].padding is not None and mode.beyond == CONSTANT
        for own, start, kept, (low, high) in zip(whole.taps, crop[0].matrix[:-1, -1], crop[0].size, widths[1:]):
            shown = np.arange(kept) if is_filled else folded(np.arange(-low, kept + high), kept, mode.beyond)
            taps.append(Taps(*(part[int(start) + shown] for part in own)))
        fitting = (
            record_of(_FITTING[0], zoomed, fitting_info(_FITTING[1:], zoomed, crop, pad)) if size != zoomed else {}
        )
        record = self.record(before, {**mode.noted(spec), "do_padcrop": bool(fitting), "padcrop": fitting})
        return Effect((Resample(tuple(taps), whole.mode), *[pad[0]] * is_filled), record, matrix)


@dataclass(frozen=True, kw_only=True)
class LowResolution(KeyedOp):
    """The op of `RandSimulateLowResolutiond`."""

    factors: Range
    down: Mode
    up: Mode
    kind = Kind.FILTER

    def draw(self, generators: Generators, specs: ArraySpecs) -> Effects:
        if not (specs and self.fires(generators)):
            return self.skipped(specs, TO_FLOAT)
        effects = {}
        for key, spec in specs.items():
            _, factor = generators[1].random_sample(), generators[1].uniform(*self.factors)
            coarse = within_patch_limit(tuple(max(round(n * factor), 1) for n in spec.size), "zoom_range")
            effects[key] = Effect((resampling(spec.size, coarse, self.down), resampling(coarse, spec.size, self.up)))
        return effects


def _resizing(step: Any, inner: Any) -> dict[str, Any]:
    modes, inexact = with_defaults(modes_of(step, ["area"]), inner), None
    if any(mode.align_corners is not None and not mode.linear for mode in modes.values()):
        inexact = "torch takes align_corners only with a linear mode"
    if any(str(mode.padding) not in _ZOOM_PADDINGS for mode in modes.values()) and not isinstance(step, mt.Resized):
        inexact = "its padding_mode is not one of np.pad's"
    return {"modes": modes, "inexact": inexact, "affine_aligns_corners": _AFFINE_ALIGNS_CORNERS}


@folds(
    mt.Zoomd,
    mt.RandZoomd,
    examples={
        "area zoom": lambda _: mt.RandZoomd(KEYS, 0.8, 0.7, 1.4, ("area", "nearest")),
        "linear zoom": lambda rank: mt.RandZoomd(
            KEYS, 0.8, 0.7, 1.4, (linear_mode(rank), "nearest"), "constant", (True, None)
        ),
        "fixed zoom": lambda rank: mt.Zoomd(KEYS, 1.3, (linear_mode(rank), "nearest-exact"), keep_size=False),
    },
    generators=("rand_zoom",),
)
def _read_zoom(step: Any, context: ReadContext) -> Zoom:
    is_random = isinstance(step, mt.RandZoomd)
    inner = step.rand_zoom if is_random else step.zoomer
    require(not inner.kwargs, "the kernels lack further padding arguments; leave them out")
    given: Any = {"ranges": tuple(zip(inner.min_zoom, inner.max_zoom))} if is_random else {"factors": inner.zoom}
    basics = context.basics(step, step, inner, "Zoom") if is_random else context.basics(step, inner)
    return Zoom(**basics, **_resizing(step, inner), **given, keeps_size=inner.keep_size)


@folds(
    mt.Resized,
    examples={
        "resize": lambda rank: mt.Resized(KEYS, (13, 5, 8)[:rank], mode=(linear_mode(rank), "nearest")),
        "longest resize": lambda _: mt.Resized(KEYS, 11, "longest", ("area", "nearest-exact")),
    },
)
def _read_resize(step: mt.Resized, context: ReadContext) -> Resize:
    inner: Any = step.resizer
    require(not any(step.anti_aliasing), "the kernels lack anti_aliasing")
    longest = inner.spatial_size if inner.size_mode == "longest" else None
    require(longest is None or numbers(longest), "its spatial_size is not one number")
    size = ensure_tuple(inner.spatial_size) if longest is None else None
    return Resize(**context.basics(step, inner), **_resizing(step, inner), size=size, longest=longest)


@folds(
    mt.RandSimulateLowResolutiond,
    examples={
        "low resolution": lambda rank: mt.RandSimulateLowResolutiond("image", 0.7, upsample_mode=linear_mode(rank))
    },
    generators=("sim_lowres_tfm",),
)
def _read_low_resolution(step: mt.RandSimulateLowResolutiond, context: ReadContext) -> LowResolution:
    inner: Any = step.sim_lowres_tfm
    modes = [Mode(str(name)) for name in (inner.downsample_mode, inner.upsample_mode)]
    require(
        {mode.name for mode in modes} <= {*KERNEL_MODES, "area"},
        "the kernels lack its downsample_mode or upsample_mode",
    )
    down, up = (replace(mode, align_corners=mode.linear and inner.align_corners) for mode in modes)
    return LowResolution(**context.basics(step), factors=inner.zoom_range, down=down, up=up)
