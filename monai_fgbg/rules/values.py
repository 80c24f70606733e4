"""Values that a step of arithmetic turns into nonsense."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator
from functools import partial
from numbers import Real

import numpy as np
import torch

from .chain import Change, Check, Link, Site
from .labels import stated_mode
from .rule import rule
from .voxels import Voxels

_MEASURE = {
    *("ScaleIntensityRangePercentiles", "ClipIntensityPercentiles", "HistogramNormalize", "RandHistogramShift"),
    *("StdShiftIntensity", "RandStdShiftIntensity", "AdjustContrast", "RandAdjustContrast"),
    *("ScaleIntensityFixedMean", "RandScaleIntensityFixedMean", "RandSmoothFieldAdjustContrast"),
    *("GibbsNoise", "RandGibbsNoise", "KSpaceSpikeNoise", "RandKSpaceSpikeNoise"),
}
_CHANGE_DTYPE = {"CastToType", "EnsureType", "ToTensor", "ToNumpy"}


def checks(site: Site) -> Iterator[Check]:
    """Those of this module that concern the step at `site`."""
    link = site.link
    if link.family == "RandWeightedCrop" and (weights_key := link.option("w_key")) is not None:
        yield Check(not_finite_weights, (weights_key,), _keeps_nan)
    for key in link.keys if link.can_fire else ():
        if measures(link) and not _is_known_to_be_finite(site, key):
            yield Check(partial(not_finite, link), (key,), _keeps_nan)
        if link.family in ("ShiftIntensity", "RandShiftIntensity") and not link.option("safe"):
            offsets = np.ravel(link.option("offset") if link.family == "ShiftIntensity" else link.option("offsets"))
            if all(isinstance(offset, Real) for offset in offsets) and link.option("factor_key", key) is None:
                yield Check(partial(wrapped_integers, link, offsets.min(), offsets.max()), (key,), _keeps_dtype)


def measures(link: Link) -> bool:
    """Whether each value of the step's result depends on all of its input."""
    if link.family == "NormalizeIntensity":
        return link.option("subtrahend") is None or link.option("divisor") is None
    if link.family == "ScaleIntensity":
        return link.option("minv") is not None or link.option("maxv") is not None
    return link.family in _MEASURE


def _is_known_to_be_finite(site: Site, key: Hashable) -> bool:
    """Whether an earlier step has measured `key`, and so had it checked, and no unknown step has come since."""
    for link in reversed(site.before):
        if link.touches(key) and (link.change is Change.UNKNOWN or (measures(link) and link.can_fire)):
            return link.change is not Change.UNKNOWN
    return False


def _keeps_nan(link: Link, key: Hashable) -> bool | None:
    return None if link.change is Change.UNKNOWN else link.change is not Change.DISCRETE


def _keeps_dtype(link: Link, key: Hashable) -> bool | None:
    """A step that resamples gives floats, and so do most that change intensities."""
    if link.change is Change.UNKNOWN or (link.family in _CHANGE_DTYPE and link.option("dtype", key) is not None):
        return None
    if link.change is Change.INTENSITY:
        return link.is_random  # it may not fire
    return link.change is Change.NONE and stated_mode(link, key) is None and link.overrides is None


@rule("not-finite")
def not_finite(link: Link, voxels: Voxels) -> str | None:
    if voxels.is_finite:
        return None
    has_nan = math.isnan(voxels.extremes[0])
    if not has_nan and "Percentiles" in link.family and link.option("clip") is not False:
        return None
    return (
        f"{voxels} holds {'NaN' if has_nan else 'an infinity'}, and {link} measures all of it, so that would spread to "
        "every voxel. Put SignalFillEmptyd before it, or mend the file."
    )


@rule("not-finite-weights")
def not_finite_weights(voxels: Voxels) -> str | None:
    """The weight map of a cropper must be finite."""
    if voxels.is_finite:
        return None
    return (
        f"The weight map {voxels} holds NaN or an infinity, so its weights would be ignored and centers drawn "
        "uniformly. Put SignalFillEmptyd before the cropper, or mend the file."
    )


@rule("wrapped-integers")
def wrapped_integers(link: Link, lowest: float, highest: float, voxels: Voxels) -> str | None:
    if voxels.dtype.is_floating_point or voxels.dtype.is_complex or voxels.dtype is torch.bool:
        return None
    limits, (low, high) = torch.iinfo(voxels.dtype), voxels.extremes
    if limits.min - 1 < low + lowest and high + highest < limits.max + 1:
        return None
    return (
        f"{voxels} holds {voxels.dtype} values from {low:g} to {high:g}, which wrap around when {link} adds "
        f"{highest if high + highest > limits.max else lowest:g}. Put CastToTyped(keys, 'float32') before it."
    )
