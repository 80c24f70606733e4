"""Steps that give each voxel from itself alone, in MONAI's order of arithmetic."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import monai.transforms as mt

from .._core.checks import require
from ..arrays.actions import Effect, Pointwise
from ..arrays.deferred import IntensityMap
from ..geometry.grid import Shape
from ..kernels.job import ADD, CLIP, DIVIDE, MULTIPLY, PointOp
from .op import ArraySpecs, Effects, Generators, KeyedOp, Kind, Range, TestInput, first_of, for_all
from .registry import ReadContext, folds, is_float32, numbers
from .value_maps import MapValues


@dataclass(frozen=True, kw_only=True)
class IntensityMapOp(KeyedOp):
    """A linear map and a clip. A fixed one can be noted on a Volume as its `intensity_map`."""

    kind = Kind.POINT
    needs_float32 = True

    def exact(self, step: Any) -> MapValues:
        return MapValues(keys=self.keys, step=step)


def _drawn(
    op: KeyedOp, generators: Generators, specs: ArraySpecs, code: int, base: float, bounds: Range, by_channel: bool
) -> Effects:
    """Numbers are drawn for the channels of the first key, and a key with fewer takes the first of them."""
    if not op.fires_inside(generators, bool(specs)):
        return {}
    if not by_channel:
        return for_all(
            specs,
            Pointwise((PointOp(code, base + (bounds[0] if op.prob is None else generators[1].uniform(*bounds))),)),
        )
    numbers = base + generators[1].uniform(*bounds, first_of(specs).channels)
    return {
        key: Effect((Pointwise((PointOp(code, numbers[[*range(spec.channels)]]),)),)) for key, spec in specs.items()
    }


@dataclass(frozen=True, kw_only=True)
class Shift(IntensityMapOp):
    """The op of the steps that add a fixed or random offset."""

    offsets: Range
    by_channel: bool = False

    @property
    def intensity_map(self) -> IntensityMap:
        return IntensityMap(1, self.offsets[0])

    def obstacle(self, specs: ArraySpecs) -> str | None:
        if any(not spec.dtype.is_floating_point for spec in specs.values()):
            return "its input is not float32, and shifted integers can wrap around; cast it first"
        return super().obstacle(specs)

    def draw(self, generators: Generators, specs: ArraySpecs) -> Effects:
        return _drawn(self, generators, specs, ADD, 0, self.offsets, self.by_channel)


@dataclass(frozen=True, kw_only=True)
class Scale(IntensityMapOp):
    """The op of the steps that multiply by one plus a fixed or random factor."""

    factors: Range  # less one
    by_channel: bool = False

    @property
    def intensity_map(self) -> IntensityMap:
        return IntensityMap(1 + self.factors[0], 0)

    def draw(self, generators: Generators, specs: ArraySpecs) -> Effects:
        return _drawn(self, generators, specs, MULTIPLY, 1, self.factors, self.by_channel)


@dataclass(frozen=True, kw_only=True)
class IntensityWindow(IntensityMapOp):
    """The op of `ScaleIntensityRanged`: it maps the `given` range to the `wanted` one, and clips to `bounds`."""

    given: Range
    wanted: Range = (0, 1)
    bounds: Range = (-math.inf, math.inf)

    @property
    def intensity_map(self) -> IntensityMap:
        factor = (self.wanted[1] - self.wanted[0]) / (self.given[1] - self.given[0])
        return IntensityMap(factor, self.wanted[0] - self.given[0] * factor, *self.bounds)

    def test_input(self, key: Hashable, shape: Shape) -> TestInput:
        return TestInput(shape, values=self.given)

    def draw(self, generators: Generators, specs: ArraySpecs) -> Effects:
        point_ops = [PointOp(ADD, -self.given[0]), PointOp(DIVIDE, self.given[1] - self.given[0])]
        if self.wanted != (0, 1):
            point_ops += [PointOp(MULTIPLY, self.wanted[1] - self.wanted[0]), PointOp(ADD, self.wanted[0])]
        if self.bounds != (-math.inf, math.inf):
            point_ops.append(PointOp(CLIP, *self.bounds))
        return for_all(specs, Pointwise(tuple(point_ops)))


@folds(
    mt.ShiftIntensityd,
    mt.RandShiftIntensityd,
    examples={
        "shift": lambda _: mt.RandShiftIntensityd("image", 0.3, prob=0.6, channel_wise=True),
        "fixed shift": lambda _: mt.ShiftIntensityd("image", 1),
    },
    generators=("shifter",),
)
def _read_shift(step: Any, context: ReadContext) -> Shift:
    inner = step.shifter
    shifter = getattr(inner, "_shifter", inner)
    require(
        numbers(shifter.offset) and not shifter.safe and set(step.factor_key) == {None},
        "it has safe, factor_key or an array as offset",
    )
    offsets = getattr(inner, "offsets", (shifter.offset,) * 2)
    return Shift(**context.basics(step), offsets=offsets, by_channel=getattr(inner, "channel_wise", False))


@folds(
    mt.ScaleIntensityRanged, examples={"window": lambda _: mt.ScaleIntensityRanged("image", -1, 1.5, 0, 2, clip=True)}
)
def _read_window(step: Any, context: ReadContext) -> IntensityWindow | MapValues:
    inner = step.scaler
    low, high = wanted = inner.b_min, inner.b_max
    require(numbers(inner.a_min, inner.a_max, *[end for end in wanted if end is not None]), "its bounds are arrays")
    require(inner.a_min != inner.a_max and not (inner.clip and low is high is None), "its range is empty or missing")
    if not (inner.dtype is None or is_float32(inner.dtype)):
        return MapValues(keys=step.keys, step=step)
    bounds = low if inner.clip and low is not None else -math.inf, high if inner.clip and high is not None else math.inf
    wanted = (0, 1) if None in wanted else wanted
    return IntensityWindow(**context.basics(step), given=(inner.a_min, inner.a_max), wanted=wanted, bounds=bounds)
