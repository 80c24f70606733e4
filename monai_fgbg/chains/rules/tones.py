"""Shifts, scalings and windows of intensity, which become one multiply, add and clip inside the copy."""

from __future__ import annotations

import math
from numbers import Real
from typing import Any

import monai.transforms as mt
import numpy as np
import torch

from ..._core.arrays import torch_dtype
from ...patches.views import View
from .rule import TONE, Rule, Views, first_view


def _toned(step: Any, views: Views, *tone: Any) -> Views:
    return {key: views[key].toned(*tone) for key in step.key_iterator(views)}


def _draws(step: Any, inner: Any, views: Views) -> View | None:
    """Draw as the random intensity steps do; the first view, if the step applies."""
    step.randomize(None)
    first = first_view(step, views)
    if first is None or not step._do_transform:
        return None
    inner.randomize(first)
    return first


def shift(step: mt.ShiftIntensityd, views: Views) -> Views:
    return _toned(step, views, 1, step.shifter.offset)


def rand_shift(step: mt.RandShiftIntensityd, views: Views) -> Views:
    return _by_channel(step, views, 1, step.shifter._offset) if _draws(step, step.shifter, views) else {}


def scale(step: mt.ScaleIntensityd, views: Views) -> Views:
    return _toned(step, views, 1 + (step.scaler.factor or 0), 0)


def rand_scale(step: mt.RandScaleIntensityd, views: Views) -> Views:
    return _by_channel(step, views, np.add(1, step.scaler.factor), 0) if _draws(step, step.scaler, views) else {}


def _by_channel(step: Any, views: Views, *tone: Any) -> Views:
    """Factors are drawn for the channels of the first key, and a key with fewer takes the first of them."""
    return {
        key: views[key].toned(*(each[: views[key].channels] if np.ndim(each) else each for each in tone))
        for key in step.key_iterator(views)
    }


def scale_range(step: Any, views: Views) -> Views:
    window = step.scaler
    bounded = window.b_min is not None and window.b_max is not None
    factor = (window.b_max - window.b_min if bounded else 1) / (window.a_max - window.a_min)
    low = window.b_min if window.clip and window.b_min is not None else -math.inf
    high = window.b_max if window.clip and window.b_max is not None else math.inf
    return _toned(step, views, factor, (window.b_min if bounded else 0) - window.a_min * factor, low, high)


def _shift_obstacle(step: Any) -> str | None:
    shifter = getattr(step.shifter, "_shifter", step.shifter)
    plain_offset = isinstance(shifter.offset, Real) and not shifter.safe
    return None if plain_offset and set(step.factor_key) == {None} else "it has safe, factor_key or an array as offset"


def _scale_obstacle(step: Any) -> str | None:
    scaler = step.scaler
    if getattr(scaler, "minv", None) is not None or getattr(scaler, "maxv", None) is not None:
        return "it needs the minimum and the maximum of its input"
    if not all(
        isinstance(getattr(scaler, name, None), (Real, type(None))) for name in ("a_min", "a_max", "b_min", "b_max")
    ):
        return "its bounds are arrays"
    if isinstance(scaler, mt.ScaleIntensityRange) and (
        scaler.a_min == scaler.a_max or (scaler.clip and scaler.b_min is scaler.b_max is None)
    ):
        return "its range is empty or missing"
    return None if scaler.dtype is None or torch_dtype(scaler.dtype) is torch.float32 else "its dtype is not float32"


TONE_RULES = {
    mt.ShiftIntensityd: Rule(TONE, shift, _shift_obstacle),
    mt.RandShiftIntensityd: Rule(TONE, rand_shift, _shift_obstacle),
    mt.ScaleIntensityd: Rule(TONE, scale, _scale_obstacle),
    mt.RandScaleIntensityd: Rule(TONE, rand_scale, _scale_obstacle),
    mt.ScaleIntensityRanged: Rule(TONE, scale_range, _scale_obstacle),
}
