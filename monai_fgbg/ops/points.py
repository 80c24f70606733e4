"""Steps that give each voxel from itself alone, in MONAI's order of arithmetic."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass

import numpy as np
import torch

from .._core.names import digits
from ..geometry.grid import Shape
from ..geometry.plan import Window
from ..kernels.backends.triton.queue import require
from ..kernels.job import ADD, AT_LEAST, CLIP, DIVIDE, IS_CLASS, MULTIPLY, Point
from ..kernels.operations import measured
from ..kernels.tasks import LOW
from ..patches.deferred import Tone
from ..patches.views import Input, Pass, Pulled, Turn, View
from .op import TO_FLOAT, Action, Dice, Effect, Effects, Forms, KeyedOp, Kind, Pointwise, Range, first_of, for_all


@dataclass(frozen=True, kw_only=True)
class ToneOp(KeyedOp):
    """A linear map and a clip. A fixed one can be noted on a Volume as its `tone`."""

    kind = Kind.POINT
    needs_float32 = True

    @property
    def tone(self) -> Tone:
        raise NotImplementedError


def _drawn(op: KeyedOp, dice: Dice, forms: Forms, code: int, base: float, bounds: Range, by_channel: bool) -> Effects:
    """Numbers are drawn for the channels of the first key, and a key with fewer takes the first of them."""
    if not op.fires_inside(dice, bool(forms)):
        return {}
    if not by_channel:
        return for_all(
            forms, Pointwise((Point(code, base + (bounds[0] if op.prob is None else dice[1].uniform(*bounds))),))
        )
    numbers = base + dice[1].uniform(*bounds, first_of(forms).channels)
    return {key: Effect((Pointwise((Point(code, numbers[[*range(form.channels)]]),)),)) for key, form in forms.items()}


@dataclass(frozen=True, kw_only=True)
class Shift(ToneOp):
    offsets: Range
    by_channel: bool = False

    @property
    def tone(self) -> Tone:
        return Tone(1, self.offsets[0])

    def draw(self, dice: Dice, forms: Forms) -> Effects:
        return _drawn(self, dice, forms, ADD, 0, self.offsets, self.by_channel)


@dataclass(frozen=True, kw_only=True)
class Scale(ToneOp):
    factors: Range  # less one
    by_channel: bool = False

    @property
    def tone(self) -> Tone:
        return Tone(1 + self.factors[0], 0)

    def draw(self, dice: Dice, forms: Forms) -> Effects:
        return _drawn(self, dice, forms, MULTIPLY, 1, self.factors, self.by_channel)


@dataclass(frozen=True, kw_only=True)
class IntensityWindow(ToneOp):
    given: Range
    wanted: Range = (0, 1)
    bounds: Range = (-math.inf, math.inf)

    @property
    def tone(self) -> Tone:
        factor = (self.wanted[1] - self.wanted[0]) / (self.given[1] - self.given[0])
        return Tone(factor, self.wanted[0] - self.given[0] * factor, *self.bounds)

    def draw(self, dice: Dice, forms: Forms) -> Effects:
        points = [Point(ADD, -self.given[0]), Point(DIVIDE, self.given[1] - self.given[0])]
        if self.wanted != (0, 1):
            points += [Point(MULTIPLY, self.wanted[1] - self.wanted[0]), Point(ADD, self.wanted[0])]
        if self.bounds != (-math.inf, math.inf):
            points.append(Point(CLIP, *self.bounds))
        return for_all(forms, Pointwise(tuple(points)))


@dataclass(frozen=True)
class OneHot(Pass):
    classes: int

    def form(self, given: View) -> tuple[int, Shape, torch.dtype]:
        return self.classes, given.size, torch.float32

    def run(self, given: Input, window: Window, out: torch.Tensor | None) -> Pulled:
        labels = given.values(window)
        require(measured(labels, moments=False), self._require_classes)
        shape = (self.classes, *labels.shape[1:])
        repeated = np.broadcast_to(labels, shape) if isinstance(labels, np.ndarray) else labels.expand(shape)
        return Pulled(repeated, (Point(IS_CLASS, np.arange(self.classes)),))

    def _require_classes(self, found: np.ndarray) -> None:
        for extreme in found[0, LOW:].tolist():
            if not -1 < extreme < self.classes:
                raise ValueError(f"to_onehot={self.classes} has no class for the label value {digits(extreme)}.")

    def turned(self, turn: Turn, size: Shape) -> Pass:
        return self


@dataclass(frozen=True, kw_only=True)
class Discretize(KeyedOp):
    classes: Mapping[Hashable, int | None]
    thresholds: Mapping[Hashable, float | None]
    kind = Kind.POINT

    def draw(self, dice: Dice, forms: Forms) -> Effects:
        effects = {}
        for key in forms:
            classes, threshold = self.classes[key], self.thresholds[key]
            actions: list[Action] = [TO_FLOAT if classes is None else OneHot(classes)]
            effects[key] = Effect(
                (*actions, *([] if threshold is None else [Pointwise((Point(AT_LEAST, threshold),))]))
            )
        return effects

    def obstacle(self, forms: Forms) -> str | None:
        for key, form in forms.items():
            if self.classes[key] is not None and form.channels > 1:
                return "its input has several channels"
            if self.thresholds[key] is not None and form.dtype.is_floating_point and form.dtype is not torch.float32:
                return "its input is not float32; cast it first"
        return None
