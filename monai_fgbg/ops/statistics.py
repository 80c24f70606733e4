"""Steps that first measure their input. Most then leave only points, which join the pass that reads them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from .._core.arrays import Array, numpy_if_on_host, to_numpy
from ..arrays.actions import TO_FLOAT, Effect
from ..arrays.metadata import Record
from ..arrays.renderer import with_point_ops
from ..arrays.views import Block, Input, Pass
from ..geometry.grid import Shape
from ..geometry.plan import Window
from ..kernels.job import ADD, CLIP, DIVIDE, MULTIPLY, STANDARDIZE_NONZERO, PointOp, PointOps
from ..kernels.operations import as_float32, combine, derived, holds, measured
from ..kernels.tasks import COUNT, HIGH, LOW, MEAN, PIECEWISE, POWER, VARIANCE, Numbers
from ..kernels.transfers import FetchedOnUse
from .op import ArraySpecs, Effects, Generators, KeyedOp, Kind, Range, TestInput, first_of, for_all


@dataclass(frozen=True)
class Measured(Pass):
    """A pass whose `work` needs statistics of its whole input."""

    work: Callable[[Array], Block]  # of all values, which it must not change
    needs_whole_input = True

    def run(self, given: Input, window: Window, out: torch.Tensor | None) -> Block:
        return self.work(given.values(window))


def _groups(block: Array, by_channel: bool) -> list[Array]:
    return [block[at : at + 1] for at in range(len(block))] if by_channel else [block]


@dataclass(frozen=True, kw_only=True)
class Normalize(KeyedOp):
    """The op of `NormalizeIntensityd`. Without given `means` and `deviations`, it uses those of the input."""

    means: Sequence[float] | None
    deviations: Sequence[float] | None
    nonzero: bool
    by_channel: bool
    kind = Kind.STATISTIC

    def draw(self, generators: Generators, specs: ArraySpecs) -> Effects:
        effects = {}
        for key, spec in specs.items():
            info: Record = {"channel_wise": self.by_channel, "nonzero": self.nonzero}
            effects[key] = Effect((TO_FLOAT, Measured(partial(self._measure, info))), self.record(spec.size, info))
        return effects

    def test_input(self, key: Hashable, shape: Shape) -> TestInput:
        return TestInput(shape, len(self.means or self.deviations or (0, 0)) if self.by_channel else 2)

    def _measure(self, info: Record, block: Array) -> Block:
        """The record learns what was measured, since inversion needs that."""
        given = np.full((len(block) if self.by_channel else 1, 2), np.nan)
        for column, own in zip(given.T, (self.means, self.deviations)):
            column[:] = own[: len(given)] if own else np.nan
        needs_none = not (self.nonzero or np.isnan(given).any())
        found = (
            np.ones((len(given), 5)) if needs_none else measured(block, self.by_channel, self.nonzero, extremes=False)
        )
        means, negated, deviations = derived(_standardizing, 3, found, given)

        def vanished() -> list[torch.Tensor]:
            groups = zip(_groups(block, self.by_channel), means.tolist()) if self.trace_ids else ()
            return [torch.from_numpy(_places_of(*each)) for each in groups]

        noted = {"sub": means.tolist, "div": deviations.tolist} | ({"zeroed_idx": vanished} if self.nonzero else {})
        for name, fetch in noted.items():
            info[name] = (
                FetchedOnUse(block.device, fetch) if isinstance(block, torch.Tensor) and block.is_cuda else fetch()
            )
        if self.nonzero:
            return Block(block, (PointOp(STANDARDIZE_NONZERO, means, deviations),))
        return Block(block, (PointOp(ADD, negated), PointOp(DIVIDE, deviations)))

    def obstacle(self, specs: ArraySpecs) -> str | None:
        counts = {len(own) for own in (self.means, self.deviations) if own is not None}
        fits = not self.by_channel or all(counts <= {spec.channels} for spec in specs.values())
        return None if fits else "its subtrahend or divisor does not have one number for each channel"


def _standardizing(xp: Any, found: Numbers, given: Numbers) -> Sequence[Numbers]:
    measures = (found[COUNT] == 0) | xp.isnan(given)
    mean = xp.where(measures[0], as_float32(found[MEAN]), given[0])
    deviation = xp.where(measures[1], as_float32(found[VARIANCE] ** 0.5), given[1])
    return mean, -mean, deviation + (deviation == 0)


def _places_of(values: Array, value: float) -> np.ndarray:
    """The flat positions of a `value` that is not zero. Nearly always there are none."""
    may_occur = value and (
        float(value).is_integer() or not (isinstance(values, np.ndarray) and values.dtype.kind != "f")
    )
    if not may_occur or not holds(values, value):
        return np.empty(0, np.int64)
    return np.flatnonzero(to_numpy(values) == np.float32(value))


@dataclass(frozen=True, kw_only=True)
class ScaleToRange(KeyedOp):
    """The op of `ScaleIntensityd` by the minimum and the maximum. A constant input is multiplied by `if_constant`."""

    wanted: Range
    if_constant: float
    by_channel: bool
    kind = Kind.STATISTIC

    def draw(self, generators: Generators, specs: ArraySpecs) -> Effects:
        return for_all(specs, TO_FLOAT, Measured(self._measure))

    def _measure(self, block: Array) -> Block:
        found = measured(block, self.by_channel, moments=False)
        given = np.tile(np.array([*self.wanted, self.if_constant], np.float64), (len(found), 1))
        return Block(block, tuple(map(PointOp, (ADD, DIVIDE, MULTIPLY, ADD), derived(_to_range, 4, found, given))))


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
    for group, gamma in zip(_groups(numpy_if_on_host(values), by_channel), gammas.tolist()):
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
