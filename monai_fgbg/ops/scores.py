"""`Activations` and `AsDiscrete`, in their dictionary and array forms."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import monai.transforms as mt
import torch

from .._core.arrays import as_tensor_for_reading, torch_dtype
from .._core.checks import require
from ..arrays.actions import TO_FLOAT, Action, Cast, Eager, Effect, Pointwise
from ..arrays.scores import activation, argmax
from ..arrays.values import Mapped, OneHot
from ..arrays.views import View
from ..arrays.volumes import narrow_values, narrowed
from ..geometry.grid import Shape
from ..kernels.job import AT_LEAST, PointOp
from .op import ArraySpec, ArraySpecs, Effects, Generators, KeyedOp, Kind, TestInput
from .registry import ReadContext, folds, numbers

_ARRAY_FORM = "it is in array form"


@dataclass(frozen=True, kw_only=True)
class Activate(KeyedOp):
    """The op of `Activationsd`: for each key a softmax over the channels, or else a sigmoid."""

    is_softmax: Mapping[Hashable, bool]

    kind = Kind.POINT

    def why_not_for_patches(self) -> str | None:
        return _ARRAY_FORM if self.keys == (None,) else None

    def obstacle(self, specs: ArraySpecs) -> str | None:
        return (
            None if all(spec.dtype.is_floating_point for spec in specs.values()) else "its input is not floating-point"
        )

    def draw(self, generators: Generators, specs: ArraySpecs) -> Effects:
        return {
            key: Effect((activation(self.is_softmax[key], spec.channels, spec.dtype),)) for key, spec in specs.items()
        }


class Discretization(NamedTuple):
    """What `AsDiscrete` does to one key, in this order."""

    takes_argmax: bool | None
    classes: int | None  # of a one-hot encoding
    threshold: float | None
    rounding: str | None


@dataclass(frozen=True, kw_only=True)
class Discretize(KeyedOp):
    """The op of `AsDiscreted`. Without a `dtype`, its result has that of its input."""

    by_key: Mapping[Hashable, Discretization]
    dtype: torch.dtype | None = torch.float32
    is_exact: bool = field(default=False, repr=False)

    kind = Kind.POINT

    def why_not_for_patches(self) -> str | None:
        is_plain = not any(each.takes_argmax or each.rounding for each in self.by_key.values())
        if not (is_plain and self.dtype is torch.float32):
            return "it has argmax, rounding or a dtype"
        return _ARRAY_FORM if self.keys == (None,) else None

    def exact(self, step: Any) -> Discretize:
        return replace(self, is_exact=True)

    def test_input(self, key: Hashable, shape: Shape) -> TestInput:
        _, classes, threshold, _ = self.by_key[key]
        return TestInput(shape, 1, bool(classes), () if threshold is None else (threshold,))

    def obstacle(self, specs: ArraySpecs) -> str | None:
        for key, spec in specs.items():
            takes_argmax, classes, threshold, _ = self.by_key[key]
            if classes is not None and spec.channels > (classes if takes_argmax else 1):
                return "its input has more channels than classes" if takes_argmax else "its input has several channels"
            is_other_float = spec.dtype.is_floating_point and spec.dtype is not torch.float32
            if threshold is not None and is_other_float and not self.is_exact:
                return "its input is not float32; cast it first"
        return None

    def draw(self, generators: Generators, specs: ArraySpecs) -> Effects:
        actions = self._on_a_volume if self.is_exact else self._on_a_patch
        return {key: Effect(tuple(actions(self.by_key[key], spec))) for key, spec in specs.items()}

    def _on_a_patch(self, how: Discretization, spec: ArraySpec) -> list[Action]:
        first: Action = TO_FLOAT if how.classes is None else OneHot(how.classes)
        return [first] if how.threshold is None else [first, Pointwise((PointOp(AT_LEAST, how.threshold),))]

    def _on_a_volume(self, how: Discretization, spec: ArraySpec) -> list[Action]:
        actions: list[Action] = []
        dtype, held, channels = self.dtype or spec.dtype, spec.dtype, spec.channels  # MONAI holds values in `held`
        if how.takes_argmax:
            actions, held, channels = [Eager(argmax)], torch.int64, 1
        if how.classes is not None:
            encoding = OneHot(how.classes)
            actions += [*[Eager(partial(_with_classes_checked, encoding))] * (not how.takes_argmax), encoding]
            held, channels = dtype, how.classes
        if how.threshold is not None:
            actions.append(Mapped(partial(torch.ge, other=how.threshold), held, channels, torch.bool))
        elif how.rounding is not None and held.is_floating_point and how.classes is None:
            actions.append(Mapped(torch.round, held, channels, held))
        return [*actions, Cast(dtype)]


def _with_classes_checked(encoding: OneHot, view: View) -> View:
    view = narrowed(view)
    encoding.require_classes(*torch.stack(as_tensor_for_reading(narrow_values(view)).aminmax()).tolist())
    return view


@folds(
    mt.Activationsd,
    mt.Activations,
    examples={
        "softmax": lambda _: mt.Activationsd("image", softmax=True),
        "sigmoid": lambda _: mt.Activationsd("image", sigmoid=True),
    },
)
def _read_activations(step: Any, context: ReadContext) -> Activate:
    inner, basics = getattr(step, "converter", step), context.basics(step)
    given = [(False, False, None)] if inner is step else zip(step.sigmoid, step.softmax, step.other)
    is_softmax = {}
    for key, (sigmoid, softmax, other) in zip(basics["keys"], given):
        require(other is None and inner.other is None, "it has a function of its own")
        is_softmax[key] = bool(softmax or inner.softmax)
        is_one = bool(sigmoid or inner.sigmoid) != is_softmax[key]
        require(is_one and inner.kwargs.get("dim", 0) == 0, "it is not one activation over channels")
    return Activate(**basics, is_softmax=is_softmax)


@folds(
    mt.AsDiscreted,
    mt.AsDiscrete,
    examples={"threshold": lambda _: mt.AsDiscreted("label", threshold=1.5)},
    whole_examples={
        "argmax": lambda _: mt.AsDiscreted(["image", "label"], argmax=(True, False), to_onehot=3),
        "rounding": lambda _: mt.AsDiscreted("image", rounding="torchrounding", dtype=torch.int16),
    },
)
def _read_discretize(step: Any, context: ReadContext) -> Discretize:
    inner, basics = getattr(step, "converter", step), context.basics(step)
    require(inner.kwargs.get("dim", 0) == 0 and inner.kwargs.get("keepdim", True), "it has dim or keepdim")
    defaults = inner.argmax, inner.to_onehot, inner.threshold, inner.rounding
    given = [defaults] if inner is step else zip(step.argmax, step.to_onehot, step.threshold, step.rounding)
    by_key = {
        key: Discretization(*(default if option is None else option for option, default in zip(options, defaults)))
        for key, options in zip(basics["keys"], given)
    }
    for _, classes, threshold, rounding in by_key.values():
        require(
            rounding in (None, "torchrounding") and (classes is None or type(classes) is int), "it has other options"
        )
        require(threshold is None or numbers(threshold), "its threshold is an array")
    dtype = inner.kwargs.get("dtype", torch.float32)
    return Discretize(**basics, by_key=by_key, dtype=None if dtype is None else torch_dtype(dtype))
