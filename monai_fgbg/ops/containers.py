"""`OneOf` and its kin, which choose among the steps inside them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import monai.transforms as mt

from .._core.checks import require
from ..arrays.metadata import Record
from .op import Generators, Kind, Op
from .registry import KEYS, ReadContext, folds


@dataclass(frozen=True, kw_only=True)
class Choice(Op):
    """Runs some of `count` steps: by default all of them, in order."""

    count: int
    takes_lists: bool  # one choice serves all the patches of a case, and leaves no record
    kind = Kind.CHOICE

    def choose(self, generators: Generators) -> tuple[Sequence[int], Record]:
        return range(self.count), {}


@dataclass(frozen=True, kw_only=True)
class ChooseOne(Choice):
    """The op of `OneOf`: it runs one of its steps, chosen by their `weights`."""

    weights: tuple[float, ...]

    def choose(self, generators: Generators) -> tuple[Sequence[int], Record]:
        chosen = generators[0].multinomial(1, self.weights).argmax()
        return [int(chosen)], {"index": chosen}


@dataclass(frozen=True, kw_only=True)
class ChooseSome(Choice):
    """The op of `SomeOf`: it runs a random number of its steps."""

    bounds: tuple[int, int]
    repeats: bool
    weights: tuple[float, ...] | None

    def choose(self, generators: Generators) -> tuple[Sequence[int], Record]:
        size = generators[0].randint(self.bounds[0], self.bounds[1] + 1)
        chosen = generators[0].choice(self.count, size, self.repeats, self.weights).tolist()
        return chosen, {"applied_order": chosen}


@dataclass(frozen=True, kw_only=True)
class Shuffle(Choice):
    """The op of `RandomOrder`: it runs all its steps in a random order."""

    def choose(self, generators: Generators) -> tuple[Sequence[int], Record]:
        order = generators[0].permutation(self.count)
        return order.tolist(), {"applied_order": order}


@cache
def _containers_take_lists() -> bool:
    """MONAI 1.6 hands a container the whole list of a case's patches, and 1.5 each patch."""
    return not isinstance(mt.apply_transform(_Peek(), [None]), list)


class _Peek(mt.Compose):
    """A `Compose` that does nothing when it is called."""

    def __call__(self, *_: Any, **__: Any) -> None:
        return None


def _example_steps() -> list[Any]:
    return [mt.RandFlipd(KEYS, 0.7, 0), mt.RandRotate90d(KEYS, 0.7), mt.RandShiftIntensityd("image", 1, prob=1)]


@folds(
    mt.Compose,
    mt.OneOf,
    mt.SomeOf,
    mt.RandomOrder,
    examples={
        "one of": lambda _: mt.OneOf(_example_steps(), (1, 2, 3)),
        "some of": lambda _: mt.SomeOf(_example_steps(), num_transforms=(1, 3)),
        "any order": lambda _: mt.RandomOrder([*_example_steps(), mt.Compose(_example_steps())]),
    },
)
def _read_choice(step: Any, context: ReadContext) -> Choice:
    require(
        step.transforms and step.map_items == 1 and not step.unpack_items,
        "it is empty, or has map_items or unpack_items",
    )
    require(step.lazy is False, "MONAI's lazy mode runs it")
    given = context.basics(step, *[step] * (type(step) is not mt.Compose))
    given |= {"count": len(step.transforms), "takes_lists": _containers_take_lists()}
    if isinstance(step, mt.OneOf):
        return ChooseOne(**given, weights=step.weights)
    if isinstance(step, mt.SomeOf):
        bounds = step.min_num_transforms, step.max_num_transforms
        return ChooseSome(**given, bounds=bounds, repeats=step.replace, weights=step.weights)
    return Shuffle(**given) if isinstance(step, mt.RandomOrder) else Choice(**given)
