"""Steps that give each voxel from itself alone, in MONAI's order of arithmetic."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import monai.transforms as mt
import numpy as np
import torch

from .._core.checks import require
from .._core.names import digits
from ..arrays.actions import TO_FLOAT, Action, Effect, Pointwise
from ..arrays.deferred import IntensityMap
from ..arrays.views import Block, Input, Pass, Turn, View
from ..geometry.grid import Shape
from ..geometry.plan import Window
from ..kernels.job import ADD, AT_LEAST, CLIP, DIVIDE, IS_CLASS, MULTIPLY, PointOp
from ..kernels.operations import check_when_ready, measured
from ..kernels.tasks import LOW
from .op import ArraySpecs, Effects, Generators, KeyedOp, Kind, Range, TestInput, first_of, for_all
from .registry import NOT_FLOAT32, ReadContext, folds, is_float32, numbers


@dataclass(frozen=True, kw_only=True)
class IntensityMapOp(KeyedOp):
    """A linear map and a clip. A fixed one can be noted on a Volume as its `intensity_map`."""

    kind = Kind.POINT
    needs_float32 = True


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


@dataclass(frozen=True)
class OneHot(Pass):
    """Turns one channel of class numbers into one channel for each of so many `classes`."""

    classes: int

    def output_spec(self, given: View) -> tuple[int, Shape, torch.dtype]:
        return self.classes, given.size, torch.float32

    def run(self, given: Input, window: Window, out: torch.Tensor | None) -> Block:
        labels = given.values(window)
        check_when_ready(measured(labels, moments=False), self._require_classes)
        shape = (self.classes, *labels.shape[1:])
        repeated = np.broadcast_to(labels, shape) if isinstance(labels, np.ndarray) else labels.expand(shape)
        return Block(repeated, (PointOp(IS_CLASS, np.arange(self.classes)),))

    def _require_classes(self, found: np.ndarray) -> None:
        for extreme in found[0, LOW:].tolist():
            if not -1 < extreme < self.classes:
                raise ValueError(f"to_onehot={self.classes} has no class for the label value {digits(extreme)}.")

    def turned(self, turn: Turn, size: Shape) -> Pass:
        return self


@dataclass(frozen=True, kw_only=True)
class Discretize(KeyedOp):
    """The op of `AsDiscreted`, for one-hot encoding and thresholds."""

    classes: Mapping[Hashable, int | None]
    thresholds: Mapping[Hashable, float | None]
    kind = Kind.POINT

    def draw(self, generators: Generators, specs: ArraySpecs) -> Effects:
        effects = {}
        for key in specs:
            classes, threshold = self.classes[key], self.thresholds[key]
            actions: list[Action] = [TO_FLOAT if classes is None else OneHot(classes)]
            effects[key] = Effect(
                (*actions, *([] if threshold is None else [Pointwise((PointOp(AT_LEAST, threshold),))]))
            )
        return effects

    def test_input(self, key: Hashable, shape: Shape) -> TestInput:
        threshold = self.thresholds[key]
        return TestInput(shape, 1, bool(self.classes[key]), () if threshold is None else (threshold,))

    def obstacle(self, specs: ArraySpecs) -> str | None:
        for key, spec in specs.items():
            if self.classes[key] is not None and spec.channels > 1:
                return "its input has several channels"
            if self.thresholds[key] is not None and spec.dtype.is_floating_point and spec.dtype is not torch.float32:
                return "its input is not float32; cast it first"
        return None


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
def _read_window(step: Any, context: ReadContext) -> IntensityWindow:
    inner = step.scaler
    low, high = wanted = inner.b_min, inner.b_max
    require(numbers(inner.a_min, inner.a_max, *[end for end in wanted if end is not None]), "its bounds are arrays")
    require(inner.a_min != inner.a_max and not (inner.clip and low is high is None), "its range is empty or missing")
    require(inner.dtype is None or is_float32(inner.dtype), NOT_FLOAT32)
    bounds = low if inner.clip and low is not None else -math.inf, high if inner.clip and high is not None else math.inf
    wanted = (0, 1) if None in wanted else wanted
    return IntensityWindow(**context.basics(step), given=(inner.a_min, inner.a_max), wanted=wanted, bounds=bounds)


@folds(mt.AsDiscreted, examples={"threshold": lambda _: mt.AsDiscreted("label", threshold=1.5)})
def _read_discretize(step: mt.AsDiscreted, context: ReadContext) -> Discretize:
    require(
        not (any(step.argmax) or any(step.rounding) or step.converter.kwargs),
        "it has argmax, rounding or further arguments",
    )
    classes, thresholds = (dict(zip(step.keys, own)) for own in (step.to_onehot, step.threshold))
    return Discretize(**context.basics(step), classes=classes, thresholds=thresholds)
