"""Flips, turns, pads, fixed crops and squeezing."""

from __future__ import annotations

from typing import Any

import monai.transforms as mt
from monai.utils import ensure_tuple

from ..._core.checks import require
from ...ops import moves
from .rule import ReadContext, Rule, numbers

_PAD_MODES = {"constant", "edge", "replicate", "reflect", *moves.EXTREMES}


def _flip(step: Any, context: ReadContext) -> moves.Flip:
    traced = (step, step.flipper) if isinstance(step, mt.RandFlipd) else (step.flipper,)
    return moves.Flip(**context.basics(step, *traced), axes=step.flipper.spatial_axis)


def _flip_any_axis(step: mt.RandAxisFlipd, context: ReadContext) -> moves.FlipAnyAxis:
    return moves.FlipAnyAxis(**context.basics(step, step, step.flipper, step.flipper.flipper))


def _turns(step: mt.Rotate90d, context: ReadContext) -> moves.QuarterTurns:
    turner = step.rotator
    return moves.QuarterTurns(**context.basics(step, turner), plane=tuple(turner.spatial_axes), turns=int(turner.k))


def _random_turns(step: mt.RandRotate90d, context: ReadContext) -> moves.QuarterTurns:
    return moves.QuarterTurns(
        **context.basics(step, step, "Rotate90"), plane=tuple(step.spatial_axes), turns=step.max_k
    )


def _pad(step: Any, context: ReadContext) -> moves.Pad:
    fits = isinstance(step, mt.ResizeWithPadOrCropd)
    padder, modes = step.padder.padder if fits else step.padder, tuple(map(str, step.mode))
    is_valued = set(padder.kwargs) in ({"value"}, {"constant_values"} if type(step) is not mt.SpatialPadd else None)
    value = next(iter(padder.kwargs.values()), 0)
    require(
        set(modes) <= _PAD_MODES
        and (not padder.kwargs or (is_valued and set(modes) == {"constant"} and numbers(value))),
        "the kernels pad only with a constant `value`, 'edge', 'reflect', 'minimum' or 'maximum'",
    )
    extent: dict[str, Any] = {"size": getattr(padder, "spatial_size", None), "divisor": getattr(padder, "k", None)}
    if isinstance(step, mt.BorderPadd):
        widths = ensure_tuple(padder.spatial_border)
        require(all(isinstance(width, int) for width in widths), "its spatial_border is not whole numbers")
        extent = {"border": tuple(max(width, 0) for width in widths)}
    return moves.Pad(
        **context.basics(step, step.padder),
        **extent,
        at_end=getattr(padder, "method", None) == "end",
        crops_too=fits,
        modes=modes,
        value=float(value),
        name=type(step).__name__,
        part_trace_ids=context.basics(step, step.padder.cropper, padder)["trace_ids"] if fits else (),
    )


def _center_crop(step: Any, context: ReadContext) -> moves.FixedCrop:
    return moves.FixedCrop(**context.basics(step, step.cropper), size=step.cropper.roi_size)


def _crop(step: Any, context: ReadContext) -> moves.FixedCrop:
    require(not step.requires_current_data, "it takes its box from the sample")
    return moves.FixedCrop(**context.basics(step, step.cropper), slices=tuple(step.cropper.slices))


def _squeeze(step: mt.SqueezeDimd, context: ReadContext) -> moves.Squeeze:
    dimension = step.converter.dim
    require(dimension in (1, 2, 3, -1, -2, -3), "its dim is not a spatial axis")
    return moves.Squeeze(**context.basics(step), dimension=dimension or 0, updates_affine=step.converter.update_meta)


MOVES: dict[type, Rule] = {
    mt.Flipd: Rule(_flip, joins=True),
    mt.RandFlipd: Rule(_flip, joins=True),
    mt.RandAxisFlipd: Rule(_flip_any_axis, ("flipper",), joins=True),
    mt.Rotate90d: Rule(_turns, joins=True),
    mt.RandRotate90d: Rule(_random_turns, joins=True),
    mt.SpatialPadd: Rule(_pad, joins=True),
    mt.BorderPadd: Rule(_pad),
    mt.DivisiblePadd: Rule(_pad),
    mt.ResizeWithPadOrCropd: Rule(_pad),
    mt.CenterSpatialCropd: Rule(_center_crop),
    mt.SpatialCropd: Rule(_crop),
    mt.SqueezeDimd: Rule(_squeeze),
}
