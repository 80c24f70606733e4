"""Steps that convert, copy, drop or choose, and compute nothing."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

import torch
from monai.data import get_track_meta

from ..arrays.actions import Action, Cast, Effect, Retype
from ..arrays.metadata import Record
from .op import ArraySpecs, Effects, Generators, KeyedOp, Kind, Op


@dataclass(frozen=True, kw_only=True)
class Convert(KeyedOp):
    """The op of the steps that change a type or a dtype.

    It treats each key alone, so those that are not patches can be left to its step.
    """

    dtypes: Mapping[Hashable, torch.dtype | None]
    retype: Retype | None = None
    kind = Kind.CONVERT

    @property
    def casts(self) -> Mapping[Hashable, torch.dtype]:
        return {key: dtype for key, dtype in self.dtypes.items() if dtype is not None}

    def draw(self, generators: Generators, specs: ArraySpecs) -> Effects:
        effects = {}
        for key, spec in specs.items():
            dtype, record = self.dtypes[key], self.record(spec.size, {})
            actions: list[Action | None] = [None if dtype is None else Cast(dtype), self.retype]
            record = record and {name: value for name, value in record.items() if value != {}}
            effects[key] = Effect(tuple(filter(None, actions)), record)
        return effects

    def obstacle(self, specs: ArraySpecs) -> str | None:
        is_odd = self.retype is not None and self.retype.has_metadata and not get_track_meta()
        return "it was made before set_track_meta(False); pass it track_meta=False" if is_odd else None


@dataclass(frozen=True, kw_only=True)
class Rearrange(Op):
    """Adds `copies`, each a key and its new name; or else keeps only its `keys`, or drops them."""

    copies: tuple[tuple[Hashable, Hashable], ...] = ()
    drops: bool = False
    kind = Kind.REKEY

    @property
    def copied_keys(self) -> Sequence[tuple[Hashable, Hashable]]:
        return self.copies

    def origins(self, present: Sequence[Hashable]) -> dict[Hashable, Hashable]:
        """For each key of the result, that of the input whose value it has."""
        if not self.copies:
            kept = [key for key in present if key not in self.keys] if self.drops else self.keys
            return {key: key for key in kept if key in present}
        origins = {key: key for key in present}
        for key, name in self.copies:
            if key in origins:
                if name in origins:
                    raise KeyError(f"The key {name!r} is in the sample already, so {key!r} cannot be copied to it.")
                origins[name] = origins[key]
        return origins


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
