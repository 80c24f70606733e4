"""Chains in MONAI's lazy mode, which resamples a run of spatial steps once, as their `overrides` say."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import monai.transforms as mt

from ...ops.moves import Crop, Flip, FlipAnyAxis, QuarterTurns
from ...runtime.compose import is_cacheable
from ...runtime.program import Step

_RESAMPLERS = (
    mt.Affined,
    mt.RandAffined,
    mt.Rotated,
    mt.RandRotated,
    mt.Spacingd,
    mt.SpatialResampled,
    mt.ResampleToMatchd,
)
_RESIZERS = mt.Zoomd, mt.RandZoomd, mt.Resized
_BY_ORDER = {0: "nearest", 1: "bilinear"}


def is_lazy(chain: mt.Compose) -> bool:
    if chain.lazy is not None:
        return bool(chain.lazy)
    return any(
        is_lazy(step) if isinstance(step, mt.Compose) else getattr(step, "lazy", False) for step in chain.transforms
    )


def with_lazy_moves_folded(steps: Sequence[Step], chain: mt.Compose) -> Sequence[Step]:
    """Where all that is lazy after the front only crops, flips and turns, the result is as if it ran at once."""
    front = len(list(itertools.takewhile(lambda step: step.is_fixed, steps)))
    lazy = [step for step in steps[front:] if step.can_be_lazy]
    only_modes = all(
        set(own) <= {"mode", "padding_mode"} for own in (chain.overrides or {}).values() if isinstance(own, dict)
    )
    if not (
        chain.lazy and only_modes and all(isinstance(step.op, (Crop, Flip, FlipAnyAxis, QuarterTurns)) for step in lazy)
    ):
        return steps
    return [replace(step, is_lazy=True) if step in lazy and _defers(step) else step for step in steps]


def _defers(step: Step) -> bool:
    return not isinstance(step.op, Crop) or step.op.cropper.cropper._defers(lazy=True)


def adopt_overrides(chain: mt.Compose) -> None:
    """For running our own copy of a lazy `chain` at once: its warps take the `overrides` as their own options."""
    for at, step in enumerate(chain.transforms):
        if isinstance(step, mt.Compose):
            step.overrides = {**(chain.overrides or {}), **(step.overrides or {})}
            adopt_overrides(step)
        elif chain.overrides and isinstance(step, (*_RESAMPLERS, *_RESIZERS)):
            own: Any = copy.copy(step) if is_cacheable(step) else step  # deterministic steps are shared
            for name in [name for name in ("mode", "padding_mode") if name in vars(own)]:
                given = [
                    chain.overrides.get(key, {}).get(name, value) for key, value in zip(own.keys, getattr(own, name))
                ]
                setattr(own, name, tuple(_BY_ORDER.get(each, each) for each in given))
            if isinstance(step, mt.Resized):  # torch takes no align_corners for other modes
                own.align_corners = tuple(
                    each if "linear" in mode else None for each, mode in zip(own.align_corners, own.mode)
                )
            chain.transforms = (*chain.transforms[:at], own, *chain.transforms[at + 1 :])
