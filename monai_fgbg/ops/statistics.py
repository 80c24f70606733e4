"""Steps that first measure their input. Most then leave only points, which join the pass that reads them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from .._core.arrays import Array, to_numpy
from ..geometry.plan import Window
from ..kernels import filters
from ..kernels.job import ADD, CLIP, DIVIDE, MULTIPLY, STANDARDIZE_NONZERO, Point, Points
from ..patches.records import Record
from ..patches.rendering import with_points
from ..patches.views import Input, Pass, Pulled
from .op import TO_FLOAT, Dice, Effect, Effects, Forms, KeyedOp, Kind, Range, first_of, for_all


@dataclass(frozen=True)
class Measured(Pass):
    work: Callable[[Array], Pulled]  # of all values, which it must not change
    needs_whole_input = True

    def run(self, given: Input, window: Window, out: torch.Tensor | None) -> Pulled:
        return self.work(given.values(window))


def _groups(block: Array, by_channel: bool) -> list[Array]:
    return [block[at : at + 1] for at in range(len(block))] if by_channel else [block]


@dataclass(frozen=True, kw_only=True)
class Normalize(KeyedOp):
    """By the `means` and `deviations` that are given, one for each group, or else by those of the input."""

    means: Sequence[float] | None
    deviations: Sequence[float] | None
    nonzero: bool
    by_channel: bool
    kind = Kind.STATISTIC

    def draw(self, dice: Dice, forms: Forms) -> Effects:
        effects = {}
        for key, form in forms.items():
            info: Record = {"channel_wise": self.by_channel, "nonzero": self.nonzero}
            effects[key] = Effect((TO_FLOAT, Measured(partial(self._measure, info))), self.record(form.size, info))
        return effects

    def _measure(self, info: Record, block: Array) -> Pulled:
        """The record learns what was measured, since inversion needs that."""
        means, deviations, vanished = [], [], []
        for at, values in enumerate(_groups(block, self.by_channel)):
            is_given = self.means is not None and self.deviations is not None and not self.nonzero
            found = filters.Moments(1, 0.0, 0.0) if is_given else filters.moments(values, self.nonzero)
            mean = float(np.float32(found.mean)) if self.means is None or not found.voxels else self.means[at]
            deviation = (
                self.deviations[at] if self.deviations and found.voxels else float(np.float32(found.deviation()))
            )
            means.append(mean)
            deviations.append(deviation or 1.0)
            if self.nonzero and self.stamps:
                vanished.append(torch.from_numpy(_places_of(values, mean)))
        info |= {"sub": means, "div": deviations} | ({"zeroed_idx": vanished} if self.nonzero else {})
        if self.nonzero:
            return Pulled(block, (Point(STANDARDIZE_NONZERO, means, deviations),))
        return Pulled(block, (Point(ADD, np.negative(means)), Point(DIVIDE, deviations)))

    def obstacle(self, forms: Forms) -> str | None:
        counts = {len(own) for own in (self.means, self.deviations) if own is not None}
        fits = not self.by_channel or all(counts <= {form.channels} for form in forms.values())
        return None if fits else "its subtrahend or divisor does not have one number for each channel"


def _places_of(values: Array, value: float) -> np.ndarray:
    """The flat positions of a `value` that is not zero. Nearly always there are none."""
    may_occur = value and (
        float(value).is_integer() or not (isinstance(values, np.ndarray) and values.dtype.kind != "f")
    )
    if not may_occur or not filters.holds(values, value):
        return np.empty(0, np.int64)
    return np.flatnonzero(to_numpy(values) == np.float32(value))


@dataclass(frozen=True, kw_only=True)
class ShiftByDeviation(KeyedOp):
    factors: Range
    nonzero: bool
    by_channel: bool
    kind = Kind.STATISTIC

    def draw(self, dice: Dice, forms: Forms) -> Effects:
        if not self.fires_inside(dice):
            return {}
        return for_all(forms, TO_FLOAT, Measured(partial(self._measure, dice[1].uniform(*self.factors))))

    def _measure(self, factor: float, block: Array) -> Pulled:
        offsets = [factor * filters.moments(own, self.nonzero).deviation() for own in _groups(block, self.by_channel)]
        return Pulled(
            block, (Point(STANDARDIZE_NONZERO, np.negative(offsets), 1) if self.nonzero else Point(ADD, offsets),)
        )


@dataclass(frozen=True, kw_only=True)
class ScaleAboutMean(KeyedOp):
    factors: Range
    keeps_mean: bool
    keeps_range: bool
    by_channel: bool
    kind = Kind.STATISTIC
    needs_float32 = True

    def draw(self, dice: Dice, forms: Forms) -> Effects:
        if not self.fires_inside(dice, bool(forms)):
            return {}
        factors = 1 + dice[1].uniform(*self.factors, first_of(forms).channels if self.by_channel else 1)
        return for_all(forms, Measured(partial(self._measure, factors)))

    def _measure(self, factors: np.ndarray, block: Array) -> Pulled:
        groups = _groups(block, self.by_channel)
        points: Points = (Point(MULTIPLY, factors[[*range(len(groups))]]),)
        if self.keeps_mean:
            means = np.array([filters.moments(own).mean for own in groups])
            points = (Point(ADD, -means), *points, Point(ADD, means))
        if self.keeps_range:
            points += (Point(CLIP, *np.transpose([filters.extremes(own) for own in groups])),)
        return Pulled(block, points)


@dataclass(frozen=True, kw_only=True)
class Gamma(KeyedOp):
    gammas: Range
    inverts: bool
    keeps_moments: bool
    kind = Kind.STATISTIC
    needs_float32 = True

    def draw(self, dice: Dice, forms: Forms) -> Effects:
        if not self.fires_inside(dice):
            return {}
        return for_all(forms, Measured(partial(self._measure, dice[1].uniform(*self.gammas))))

    def _measure(self, gamma: float, block: Array) -> Pulled:
        """Inverting twice is counting from the top with a negative span, which rounds alike."""
        low, high = filters.extremes(block)
        start, sign = (high, -1) if self.inverts else (low, 1)
        values = with_points(block, (Point(ADD, -start), Point(DIVIDE, sign * (high - low + np.float32(1e-7)))))
        filters.power(values, gamma)
        span = sign * float(high - low)
        if not self.keeps_moments:
            return Pulled(values, (Point(MULTIPLY, span), Point(ADD, start)))
        before, after = filters.moments(block), filters.moments(values)
        factor = span / (abs(span) * after.deviation(unbiased=True) + 1e-8) * before.deviation(unbiased=True)
        return Pulled(values, (Point(ADD, -after.mean), Point(MULTIPLY, factor), Point(ADD, before.mean)))


@dataclass(frozen=True, kw_only=True)
class HistogramShift(KeyedOp):
    knot_counts: tuple[int, int]
    kind = Kind.STATISTIC
    needs_float32 = True

    def draw(self, dice: Dice, forms: Forms) -> Effects:
        if not self.fires_inside(dice):
            return {}
        knots = np.linspace(0, 1, dice[1].randint(self.knot_counts[0], self.knot_counts[1] + 1))
        heights = knots.copy()
        for at in range(1, len(knots) - 1):
            heights[at] = dice[1].uniform(heights[at - 1], heights[at + 1])
        return for_all(forms, Measured(partial(_shift_histogram, knots, heights)))


def _shift_histogram(knots: np.ndarray, heights: np.ndarray, block: Array) -> Pulled:
    low, high = filters.extremes(block)
    if low == high:
        return Pulled(block)
    values = with_points(block, ())
    filters.piecewise(values, *(own.astype(np.float32) * (high - low) + low for own in (knots, heights)))
    return Pulled(values)
