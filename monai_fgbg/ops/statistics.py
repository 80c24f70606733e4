"""Steps that first measure their input. Most then leave only points, which join the pass that reads them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import monai.transforms as mt
import numpy as np
import torch

from .._core.arrays import Array, numpy_if_on_host
from .._core.checks import require
from ..arrays.actions import TO_FLOAT, Eager, Pointwise, merged
from ..arrays.renderer import with_point_ops
from ..arrays.values import view_of_coded
from ..arrays.views import Block, Input, Pass, View
from ..arrays.volumes import coded_of
from ..geometry.plan import Window
from ..kernels.coded import extremes
from ..kernels.job import ADD, CLIP, DIVIDE, MULTIPLY, STANDARDIZE_NONZERO, PointOp, PointOps
from ..kernels.operations import as_float32, combine, derived, measured
from ..kernels.tasks import COUNT, HIGH, LOW, MEAN, PIECEWISE, POWER, VARIANCE, Numbers
from .intensities import Scale
from .op import ArraySpecs, Effects, Generators, KeyedOp, Kind, Range, first_of, for_all
from .registry import KEYS, NOT_FLOAT32, ReadContext, folds, is_float32, numbers


@dataclass(frozen=True)
class Measured(Pass):
    """A pass whose `work` needs statistics of its whole input."""

    work: Callable[[Array], Block]  # of all values, which it must not change
    needs_whole_input = True

    def run(self, given: Input, window: Window, out: torch.Tensor | None) -> Block:
        return self.work(given.values(window))


def channel_groups(block: Array, by_channel: bool) -> list[Array]:
    """Each channel of `block`, or all of it."""
    return [block[at : at + 1] for at in range(len(block))] if by_channel else [block]


def on_a_copy(step: Any) -> mt.Compose:
    """For the example of a `step` that MONAI does in place, on patches that may overlap."""
    return mt.Compose([mt.Flipd(KEYS), step])


@dataclass(frozen=True, kw_only=True)
class ScaleToRange(KeyedOp):
    """The op of `ScaleIntensityd` by the minimum and the maximum. A constant input is multiplied by `if_constant`."""

    wanted: Range
    if_constant: float
    by_channel: bool
    is_exact: bool = field(default=False, repr=False)
    kind = Kind.STATISTIC

    def draw(self, generators: Generators, specs: ArraySpecs) -> Effects:
        return for_all(specs, TO_FLOAT, Eager(self._as_stored) if self.is_exact else Measured(self._measure))

    def exact(self, step: Any) -> ScaleToRange:
        return replace(self, is_exact=True)

    def _measure(self, block: Array) -> Block:
        return Block(block, self._point_ops(measured(block, self.by_channel, moments=False)))

    def _as_stored(self, view: View) -> View:
        ends = extremes(coded := coded_of(view))
        found = np.zeros((len(ends) if self.by_channel else 1, HIGH + 1))
        found[:, LOW:] = ends if self.by_channel else (ends.min(), ends.max())
        return merged(view_of_coded(coded), Pointwise(self._point_ops(found)))

    def _point_ops(self, found: Numbers) -> PointOps:
        given = np.tile(np.array([*self.wanted, self.if_constant], np.float64), (len(found), 1))
        return tuple(map(PointOp, (ADD, DIVIDE, MULTIPLY, ADD), derived(_to_range, 4, found, given)))


def _to_range(xp: Any, found: Numbers, given: Numbers) -> Sequence[Numbers]:
    varies, span = found[HIGH] != found[LOW], as_float32(found[HIGH] - found[LOW])
    return -found[LOW] * varies, span + ~varies, xp.where(varies, given[1] - given[0], given[2]), given[0] * varies


@dataclass(frozen=True, kw_only=True)
class ShiftByDeviation(KeyedOp):
    """The op of `RandStdShiftIntensityd`."""

    factors: Range
    nonzero: bool
    by_channel: bool
    kind = Kind.STATISTIC

    def draw(self, generators: Generators, specs: ArraySpecs) -> Effects:
        if not self.fires_inside(generators):
            return {}
        return for_all(specs, TO_FLOAT, Measured(partial(self._measure, generators[1].uniform(*self.factors))))

    def _measure(self, factor: float, block: Array) -> Block:
        found = measured(block, self.by_channel, self.nonzero, extremes=False)
        (offsets,) = derived(_deviations_times, 1, found, np.full((len(found), 1), -factor if self.nonzero else factor))
        return Block(block, (PointOp(STANDARDIZE_NONZERO, offsets, 1) if self.nonzero else PointOp(ADD, offsets),))


def _deviations_times(xp: Any, found: Numbers, factors: Numbers) -> Sequence[Numbers]:
    return (found[VARIANCE] ** 0.5 * factors[0],)


@dataclass(frozen=True, kw_only=True)
class ScaleAboutMean(KeyedOp):
    """The op of `RandScaleIntensityFixedMeand`."""

    factors: Range
    keeps_mean: bool
    keeps_range: bool
    by_channel: bool
    kind = Kind.STATISTIC
    needs_float32 = True

    def draw(self, generators: Generators, specs: ArraySpecs) -> Effects:
        if not self.fires_inside(generators, bool(specs)):
            return {}
        factors = 1 + generators[1].uniform(*self.factors, first_of(specs).channels if self.by_channel else 1)
        return for_all(specs, Measured(partial(scaled_about_mean, factors, self.keeps_mean, self.keeps_range)))


def scaled_about_mean(factors: np.ndarray, keeps_mean: bool, keeps_range: bool, block: Array) -> Block:
    """`block`, scaled about its mean. There is one of `factors` for all channels, or one for each."""
    found = measured(block, len(factors) > 1, moments=keeps_mean, extremes=keeps_range)
    point_ops: PointOps = (PointOp(MULTIPLY, factors[[*range(len(found))]]),)
    if keeps_mean:
        point_ops = (PointOp(ADD, *derived(_negated_mean, 1, found)), *point_ops, PointOp(ADD, found[:, MEAN]))
    if keeps_range:
        point_ops += (PointOp(CLIP, found[:, LOW], found[:, HIGH]),)
    return Block(block, point_ops)


def _negated_mean(xp: Any, found: Numbers) -> Sequence[Numbers]:
    return (-found[MEAN],)


@dataclass(frozen=True, kw_only=True)
class Gamma(KeyedOp):
    """The op of `RandAdjustContrastd`."""

    gammas: Range
    inverts: bool
    keeps_moments: bool
    kind = Kind.STATISTIC
    needs_float32 = True

    def draw(self, generators: Generators, specs: ArraySpecs) -> Effects:
        if not self.fires_inside(generators):
            return {}
        gammas, signs = np.array([generators[1].uniform(*self.gammas)]), np.array([[-1.0 if self.inverts else 1.0]])
        return for_all(specs, Measured(partial(with_gamma, gammas, signs, self.keeps_moments)))


def with_gamma(gammas: np.ndarray, signs: np.ndarray, keeps_moments: bool, block: Array) -> Block:
    """Values and point operations that apply a gamma curve to `block`.

    There is one of `gammas` for all channels or one for each, with a row of `signs` that is -1 to invert.
    """
    before = measured(block, by_channel := len(gammas) > 1, moments=keeps_moments)
    start, negated, span, divisor = derived(_unit_range, 4, before, signs)
    values = with_point_ops(block, (PointOp(ADD, negated), PointOp(DIVIDE, divisor)))
    for group, gamma in zip(channel_groups(numpy_if_on_host(values), by_channel), gammas.tolist()):
        combine(POWER, group, gamma)
    if not keeps_moments:
        return Block(values, (PointOp(MULTIPLY, span), PointOp(ADD, start)))
    negated, factor = derived(_restoring, 2, before, measured(values, by_channel, extremes=False), signs)
    return Block(values, (PointOp(ADD, negated), PointOp(MULTIPLY, factor), PointOp(ADD, before[:, MEAN])))


def _unit_range(xp: Any, found: Numbers, signs: Numbers) -> Sequence[Numbers]:
    """Inverting twice is counting from the top with a negative span, which rounds alike."""
    start, span = xp.where(signs[0] < 0, found[HIGH], found[LOW]), as_float32(found[HIGH] - found[LOW])
    return start, -start, signs[0] * span, signs[0] * (span + 1e-7)


def _restoring(xp: Any, before: Numbers, after: Numbers, signs: Numbers) -> Sequence[Numbers]:
    span, unbiased = as_float32(before[HIGH] - before[LOW]), before[COUNT] / (before[COUNT] - 1).clip(1)
    wanted, present = (before[VARIANCE] * unbiased) ** 0.5, (after[VARIANCE] * unbiased) ** 0.5
    return -after[MEAN], signs[0] * span / (span * present + 1e-8) * wanted


@dataclass(frozen=True, kw_only=True)
class HistogramShift(KeyedOp):
    """The op of `RandHistogramShiftd`."""

    knot_counts: tuple[int, int]
    kind = Kind.STATISTIC
    needs_float32 = True

    def draw(self, generators: Generators, specs: ArraySpecs) -> Effects:
        if not self.fires_inside(generators):
            return {}
        heights = np.linspace(0, 1, generators[1].randint(self.knot_counts[0], self.knot_counts[1] + 1))
        for at in range(1, len(heights) - 1):
            heights[at] = generators[1].uniform(heights[at - 1], heights[at + 1])
        return for_all(specs, Measured(partial(_shift_histogram, heights.astype(np.float32))))


def _shift_histogram(heights: np.ndarray, block: Array) -> Block:
    values = with_point_ops(block, ())
    combine(PIECEWISE, values, *measured(block, moments=False).T[LOW:], tables=[heights])
    return Block(values)


@folds(
    mt.ScaleIntensityd,
    mt.RandScaleIntensityd,
    examples={
        "scale": lambda _: mt.RandScaleIntensityd("image", (-2, 1), prob=0.6),
        "fixed scale": lambda _: mt.ScaleIntensityd("image", None, None, -3),
        "to a range": lambda _: mt.ScaleIntensityd("image", -1, 2, channel_wise=True),
    },
    generators=("scaler",),
)
def _read_scale(step: Any, context: ReadContext) -> Scale | ScaleToRange:
    inner = step.scaler
    require(inner.dtype is None or is_float32(inner.dtype), NOT_FLOAT32)
    if isinstance(step, mt.RandScaleIntensityd):
        return Scale(**context.basics(step), factors=inner.factors, by_channel=inner.channel_wise)
    if inner.minv is None and inner.maxv is None:
        return Scale(**context.basics(step), factors=(inner.factor or 0,) * 2)
    require(is_float32(inner.dtype), NOT_FLOAT32)
    wanted = (0, 1) if None in (inner.minv, inner.maxv) else (inner.minv, inner.maxv)
    require(numbers(*wanted), "its bounds are arrays")
    given: Any = {"wanted": wanted, "if_constant": 1 if inner.minv is None else inner.minv}
    return ScaleToRange(**context.basics(step), **given, by_channel=inner.channel_wise)


@folds(
    mt.RandStdShiftIntensityd,
    examples={"deviation shift": lambda _: on_a_copy(mt.RandStdShiftIntensityd("image", 0.5, 0.7, channel_wise=True))},
    generators=("shifter",),
)
def _read_shift_by_deviation(step: mt.RandStdShiftIntensityd, context: ReadContext) -> ShiftByDeviation:
    inner = step.shifter
    require(is_float32(inner.dtype), NOT_FLOAT32)
    given: Any = {"factors": inner.factors, "nonzero": inner.nonzero, "by_channel": inner.channel_wise}
    return ShiftByDeviation(**context.basics(step), **given)


@folds(
    mt.RandScaleIntensityFixedMeand,
    examples={"fixed mean": lambda _: mt.RandScaleIntensityFixedMeand("image", 0.3, preserve_range=True, prob=0.7)},
    generators=("scaler",),
)
def _read_scale_about_mean(step: mt.RandScaleIntensityFixedMeand, context: ReadContext) -> ScaleAboutMean:
    inner = step.scaler
    require(inner.dtype is None or is_float32(inner.dtype), NOT_FLOAT32)
    given: Any = {"factors": inner.factors, "keeps_mean": inner.fixed_mean, "keeps_range": inner.preserve_range}
    return ScaleAboutMean(**context.basics(step), **given, by_channel=getattr(inner, "channel_wise", False))


@folds(
    mt.RandAdjustContrastd,
    examples={
        "contrast": lambda _: mt.RandAdjustContrastd("image", 0.7, (0.9, 2.5)),
        "retained contrast": lambda _: mt.RandAdjustContrastd("image", 1, (0.9, 1.5), True, True),
    },
    generators=("adjuster",),
)
def _read_gamma(step: mt.RandAdjustContrastd, context: ReadContext) -> Gamma:
    gammas, inner = step.adjuster.gamma, step.adjuster.adjust_contrast
    require(min(gammas) > 0, "its gamma can be zero or less")
    return Gamma(**context.basics(step), gammas=gammas, inverts=inner.invert_image, keeps_moments=inner.retain_stats)


@folds(
    mt.RandHistogramShiftd,
    examples={"histogram": lambda _: mt.RandHistogramShiftd("image", (4, 9), 0.7)},
    generators=("shifter",),
)
def _read_histogram_shift(step: mt.RandHistogramShiftd, context: ReadContext) -> HistogramShift:
    return HistogramShift(**context.basics(step), knot_counts=step.shifter.num_control_points)
