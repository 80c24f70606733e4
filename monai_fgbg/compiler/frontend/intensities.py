"""Steps that change values and move no voxel."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import monai.transforms as mt
from monai.transforms import InvertibleTransform

from ..._core.checks import require
from ...ops import fields, filters, intensities, statistics
from .rule import ReadContext, Rule, is_float32, numbers

_NOT_FLOAT32 = "its dtype is not float32"


def _shift(step: Any, context: ReadContext) -> intensities.Shift:
    inner = step.shifter
    shifter = getattr(inner, "_shifter", inner)
    require(
        numbers(shifter.offset) and not shifter.safe and set(step.factor_key) == {None},
        "it has safe, factor_key or an array as offset",
    )
    offsets = getattr(inner, "offsets", (shifter.offset,) * 2)
    return intensities.Shift(**context.basics(step), offsets=offsets, by_channel=getattr(inner, "channel_wise", False))


def _scale(step: Any, context: ReadContext) -> intensities.Scale | statistics.ScaleToRange:
    inner = step.scaler
    require(inner.dtype is None or is_float32(inner.dtype), _NOT_FLOAT32)
    if isinstance(step, mt.RandScaleIntensityd):
        return intensities.Scale(**context.basics(step), factors=inner.factors, by_channel=inner.channel_wise)
    if inner.minv is None and inner.maxv is None:
        return intensities.Scale(**context.basics(step), factors=(inner.factor or 0,) * 2)
    require(is_float32(inner.dtype), _NOT_FLOAT32)
    wanted = (0, 1) if None in (inner.minv, inner.maxv) else (inner.minv, inner.maxv)
    require(numbers(*wanted), "its bounds are arrays")
    given: Any = {"wanted": wanted, "if_constant": 1 if inner.minv is None else inner.minv}
    return statistics.ScaleToRange(**context.basics(step), **given, by_channel=inner.channel_wise)


def _window(step: Any, context: ReadContext) -> intensities.IntensityWindow:
    inner = step.scaler
    low, high = wanted = inner.b_min, inner.b_max
    require(numbers(inner.a_min, inner.a_max, *[end for end in wanted if end is not None]), "its bounds are arrays")
    require(inner.a_min != inner.a_max and not (inner.clip and low is high is None), "its range is empty or missing")
    require(inner.dtype is None or is_float32(inner.dtype), _NOT_FLOAT32)
    bounds = low if inner.clip and low is not None else -math.inf, high if inner.clip and high is not None else math.inf
    wanted = (0, 1) if None in wanted else wanted
    return intensities.IntensityWindow(
        **context.basics(step), given=(inner.a_min, inner.a_max), wanted=wanted, bounds=bounds
    )


def _discretize(step: mt.AsDiscreted, context: ReadContext) -> intensities.Discretize:
    require(
        not (any(step.argmax) or any(step.rounding) or step.converter.kwargs),
        "it has argmax, rounding or further arguments",
    )
    classes, thresholds = (dict(zip(step.keys, own)) for own in (step.to_onehot, step.threshold))
    return intensities.Discretize(**context.basics(step), classes=classes, thresholds=thresholds)


def _noise(step: mt.RandGaussianNoised, context: ReadContext) -> fields.Noise:
    inner = step.rand_gaussian_noise
    require(numbers(inner.mean, inner.std) and inner.std >= 0, "its mean or std is not a plain number")
    require(is_float32(inner.dtype), _NOT_FLOAT32)
    given: Any = {"mean": inner.mean, "deviation": inner.std, "draws_deviation": inner.sample_std}
    return fields.Noise(**context.basics(step), **given, is_counted=context.fast_noise)


def _bias_field(step: mt.RandBiasFieldd, context: ReadContext) -> fields.BiasField:
    inner = step.rand_bias_field
    require(is_float32(inner.dtype), _NOT_FLOAT32)
    return fields.BiasField(**context.basics(step), degree=inner.degree, coefficients=inner.coeff_range)


def _dropout(step: mt.RandCoarseDropoutd, context: ReadContext) -> fields.Dropout:
    inner: Any = step.dropper
    value = inner.fill_value
    return fields.Dropout(
        **context.basics(step),
        counts=(inner.holes, inner.max_holes),
        sizes=(inner.spatial_size, inner.max_spatial_size),
        keeps_holes=not inner.dropout_holes,
        value=float(value) if numbers(value) else value and tuple(value),
    )


def _normalize(step: mt.NormalizeIntensityd, context: ReadContext) -> statistics.Normalize:
    inner: Any = step.normalizer
    require(is_float32(inner.dtype), _NOT_FLOAT32)
    given = [
        own if own is None else list(own) if inner.channel_wise else [own] for own in (inner.subtrahend, inner.divisor)
    ]
    require(
        all(numbers(*own or ()) for own in given), "its subtrahend or divisor is not a plain number for each channel"
    )
    basics = context.basics(step, *[inner] * isinstance(inner, InvertibleTransform))  # since MONAI 1.6
    return statistics.Normalize(
        **basics, means=given[0], deviations=given[1], nonzero=inner.nonzero, by_channel=inner.channel_wise
    )


def _shift_by_deviation(step: mt.RandStdShiftIntensityd, context: ReadContext) -> statistics.ShiftByDeviation:
    inner = step.shifter
    require(is_float32(inner.dtype), _NOT_FLOAT32)
    given: Any = {"factors": inner.factors, "nonzero": inner.nonzero, "by_channel": inner.channel_wise}
    return statistics.ShiftByDeviation(**context.basics(step), **given)


def _scale_about_mean(step: mt.RandScaleIntensityFixedMeand, context: ReadContext) -> statistics.ScaleAboutMean:
    inner = step.scaler
    require(inner.dtype is None or is_float32(inner.dtype), _NOT_FLOAT32)
    given: Any = {"factors": inner.factors, "keeps_mean": inner.fixed_mean, "keeps_range": inner.preserve_range}
    return statistics.ScaleAboutMean(**context.basics(step), **given, by_channel=getattr(inner, "channel_wise", False))


def _gamma(step: mt.RandAdjustContrastd, context: ReadContext) -> statistics.Gamma:
    gammas, inner = step.adjuster.gamma, step.adjuster.adjust_contrast
    require(min(gammas) > 0, "its gamma can be zero or less")
    return statistics.Gamma(
        **context.basics(step), gammas=gammas, inverts=inner.invert_image, keeps_moments=inner.retain_stats
    )


def _histogram_shift(step: mt.RandHistogramShiftd, context: ReadContext) -> statistics.HistogramShift:
    return statistics.HistogramShift(**context.basics(step), knot_counts=step.shifter.num_control_points)


def _approximation(inner: Any) -> str:
    require(inner.approx.lower() in ("erf", "sampled"), "the kernels lack its approx; pass 'erf' or 'sampled'")
    return str(inner.approx.lower())


def _smooth(step: mt.RandGaussianSmoothd, context: ReadContext) -> filters.Smooth:
    inner = step.rand_smooth
    sigmas = inner.sigma_x, inner.sigma_y, inner.sigma_z
    return filters.Smooth(**context.basics(step), sigmas=sigmas, approximation=_approximation(inner))


def _sharpen(step: mt.RandGaussianSharpend, context: ReadContext) -> filters.Smooth:
    inner = step.rand_sharpen
    second: Any = inner.sigma2_x, inner.sigma2_y, inner.sigma2_z
    return filters.Smooth(
        **context.basics(step),
        sigmas=(inner.sigma1_x, inner.sigma1_y, inner.sigma1_z),
        second_sigmas=tuple(tuple(own) if isinstance(own, Iterable) else (own, None) for own in second),
        sharpenings=inner.alpha,
        approximation=_approximation(inner),
    )


def _median(step: mt.MedianSmoothd, context: ReadContext) -> filters.Median:
    radius = step.converter.radius
    radii = tuple(radius) if isinstance(radius, Iterable) else (radius,)
    require(all(type(own) is int and own >= 0 for own in radii), "its radius is not whole numbers")
    return filters.Median(**context.basics(step), radii=radius if isinstance(radius, int) else radii)


INTENSITIES: dict[type, Rule] = {
    mt.ShiftIntensityd: Rule(_shift, joins=True),
    mt.RandShiftIntensityd: Rule(_shift, ("shifter",), joins=True),
    mt.ScaleIntensityd: Rule(_scale, joins=True),
    mt.RandScaleIntensityd: Rule(_scale, ("scaler",), joins=True),
    mt.ScaleIntensityRanged: Rule(_window, joins=True),
    mt.AsDiscreted: Rule(_discretize),
    mt.RandGaussianNoised: Rule(_noise, ("rand_gaussian_noise",)),
    mt.RandBiasFieldd: Rule(_bias_field, ("rand_bias_field",)),
    mt.RandCoarseDropoutd: Rule(_dropout, ("dropper",)),
    mt.NormalizeIntensityd: Rule(_normalize),
    mt.RandStdShiftIntensityd: Rule(_shift_by_deviation, ("shifter",)),
    mt.RandScaleIntensityFixedMeand: Rule(_scale_about_mean, ("scaler",)),
    mt.RandAdjustContrastd: Rule(_gamma, ("adjuster",)),
    mt.RandHistogramShiftd: Rule(_histogram_shift, ("shifter",)),
    mt.RandGaussianSmoothd: Rule(_smooth, ("rand_smooth",)),
    mt.RandGaussianSharpend: Rule(_sharpen, ("rand_sharpen",)),
    mt.MedianSmoothd: Rule(_median),
}
