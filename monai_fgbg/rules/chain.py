"""A chain as the rules see it, and where in it each rule can look at the data.

A rule about a step needs that step's input. If the step is random, or comes after the crop, the rule must not wait for
it. So a `Check` moves towards the start of the chain, past each step that keeps what it looks for, until it reaches a
place where the case is prepared.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import Any, NamedTuple

import monai.transforms as mt

from .._core.steps import keys_of, step_name
from .voxels import Voxels


class Change(Enum):
    """What a step does to the values at its keys."""

    NONE = auto()  # it moves, crops, converts or only reads them
    INTENSITY = auto()  # it treats them as those of an image
    DISCRETE = auto()  # it makes classes or a mask of them
    UNKNOWN = auto()


_KEEP_VALUES = {
    *("Identity", "EnsureType", "ToTensor", "ToNumpy", "ToDevice", "CastToType", "ToVolume", "ApplyPending"),
    *("EnsureChannelFirst", "Transpose", "SqueezeDim", "DataStats", "SaveImage", "Invert"),
    *("CopyItems", "DeleteItems", "SelectItems", "FgBgToIndices", "ClassesToIndices", "RandSmoothDeform"),
    *("KeepLargestConnectedComponent", "FillHoles", "RemoveSmallObjects"),
}
_MOVE_PACKAGES = ("monai.transforms.spatial", "monai.transforms.croppad", "monai_fgbg.transforms")
_INTENSITY_PACKAGES = ("monai.transforms.intensity", "monai.transforms.smooth_field")
_REPLACE_VALUES = {"ThresholdIntensity", "MaskIntensity", "ForegroundMask", "ComputeHoVerMaps"}
_OTHER_MOVES = {"Rand2DElastic", "Rand3DElastic", "GridDistortion", "RandGridDistortion", "RandSmoothDeform"}


@dataclass(frozen=True, eq=False)
class Link:
    """One step of a chain that is not a container. An array transform has the one key None."""

    step: Any
    is_users_code: bool
    is_certain: bool = True  # False inside `OneOf` and its kin
    overrides: Mapping[Any, Any] | None = None  # those of its chain, if MONAI's lazy mode runs the step
    shares_one_grid: bool = False  # under `resample_once`, its keys are brought to one grid

    def __str__(self) -> str:
        return step_name(self.step)

    @cached_property
    def _base(self) -> type:
        return next((kind for kind in type(self.step).__mro__ if kind.__module__.startswith("monai")), object)

    @cached_property
    def family(self) -> str:
        """The name of the array form of the transform of MONAI, or of ours, that the step is or derives from."""
        name = self._base.__name__
        return name.removesuffix("d") if isinstance(self.step, mt.MapTransform) else name

    @cached_property
    def keys(self) -> tuple[Hashable, ...]:
        return keys_of(self.step) if isinstance(self.step, mt.MapTransform) else (None,)

    @cached_property
    def change(self) -> Change:
        if self.is_users_code or self.family in _REPLACE_VALUES:
            return Change.UNKNOWN
        if self.family in _KEEP_VALUES or self._base.__module__.startswith(_MOVE_PACKAGES):
            return Change.NONE
        if self.family == "Activations" or self._base.__module__.startswith(_INTENSITY_PACKAGES):
            return Change.INTENSITY
        return Change.DISCRETE if self.family == "AsDiscrete" else Change.UNKNOWN

    @property
    def is_spatial(self) -> bool:
        """Whether the step moves, crops or pads its keys."""
        return isinstance(self.step, mt.LazyTrait) or self.family in _OTHER_MOVES

    @property
    def is_random(self) -> bool:
        return not self.is_certain or isinstance(self.step, mt.RandomizableTrait)

    @property
    def can_fire(self) -> bool:
        return getattr(self.step, "prob", 1) != 0

    def touches(self, key: Hashable) -> bool:
        """Whether the step may change `key`. One that names no keys may change any, unless we know it."""
        return key in self.keys or (self.keys in ((), (None,)) and self.change is Change.UNKNOWN)

    def option(self, name: str, key: Hashable = None) -> Any:
        """The step's argument of this `name` for `key`, or None. The step may keep it in an inner transform."""
        found = getattr(self.step, name, None)
        if isinstance(found, (list, tuple)) and key is not None and len(found) == len(self.keys):
            found = found[self.keys.index(key)]
        inner = (part for part in vars(self.step).values() if isinstance(part, mt.Transform))
        options = (Link(part, self.is_users_code).option(name) for part in inner)
        return found if found is not None else next((each for each in options if each is not None), None)

    def sources(self) -> dict[Hashable, Hashable]:
        """For each key that the step makes, the key whose place in the world and whose trace it takes over."""
        if self.family == "CopyItems":
            return dict(zip(self.step.names, self.keys * self.step.times))
        return {self.step.name: self.keys[0]} if self.family == "ConcatItems" else {}


class Site(NamedTuple):
    """One `link` of a chain, with those `before` and `after` it."""

    before: Sequence[Link]
    link: Link
    after: Sequence[Link]


class Case(NamedTuple):
    """A `sample` on its way through a chain. `voxels` gives those at a key, or None if it has no array there."""

    sample: Mapping[Hashable, Any]
    voxels: Callable[[Hashable], Voxels | None]


Passing = Callable[[Link, Hashable], bool | None]


def unchanged(link: Link, key: Hashable) -> bool | None:
    """The `Passing` of a check that is about the values of a label."""
    if link.change is Change.DISCRETE and link.option("argmax", key) and link.option("to_onehot", key) is None:
        return None
    return None if link.change is Change.UNKNOWN else link.change is Change.NONE


def never(link: Link, key: Hashable) -> None:
    """The `Passing` of a check that needs the very input of its step."""


class Check(NamedTuple):
    """`apply` takes the `Voxels` at `keys`, or without keys the whole `Case`, and raises if it refuses them.

    `passing` is asked about each earlier step that touches one of the keys. It gives True if the check means the same
    before that step, False if that step makes it needless, and None if only the result of that step can tell.
    """

    apply: Callable[..., None]
    keys: tuple[Hashable, ...] = ()
    passing: Passing = unchanged
    is_of_result: bool = False  # it looks at the result of its step, and not at the input
    passed: tuple[Link, ...] | None = None  # if not None, `apply` also takes the steps on its keys that are yet to come

    def __call__(self, case: Case) -> None:
        given = list(map(case.voxels, self.keys)) if self.keys else [case]
        if None not in given:
            self.apply(*given, *([] if self.passed is None else [self.passed]))


Finder = Callable[[Site], Iterable[Check]]


def placed(
    links: Sequence[Link], finders: Iterable[Finder], first: int, free: Collection[int], spare: Collection[int] = ()
) -> dict[int, list[Check]]:
    """The checks for the steps from `first` on, by the position of the step before which each is to run.

    Each goes to the nearest of the `free` positions. One that cannot get there goes to a `spare` one, if it can.
    """
    found: dict[int, list[Check]] = {}
    for at in range(first, len(links)):
        site = Site(links[:at], links[at], links[at + 1 :])
        for check in (check for finder in finders for check in finder(site)):
            stops = list(_moved_back(check, links, at + check.is_of_result, free))
            is_needless = stops[-1][1] is None
            usable = [stop for stop in stops if stop[0] in free or stop[0] in spare]
            if not is_needless and usable and (moved := usable[-1][1]) is not None:
                found.setdefault(usable[-1][0], []).append(moved)
    return found


def _moved_back(
    check: Check, links: Sequence[Link], start: int, free: Collection[int]
) -> Iterator[tuple[int, Check | None]]:
    """`check` at each position that it can reach from `start`. The last is None if a step has made it needless."""
    for at in range(start, -1, -1):
        yield at, check
        if at in free or not at or (check.passing is never and not check.keys):
            return
        link = links[at - 1]
        sources = link.sources()
        verdicts = [check.passing(link, key) for key in check.keys if link.touches(key) and not sources]
        if False in verdicts:
            yield -1, None
        if not all(verdicts) or (link.family == "ConcatItems" and not sources.keys().isdisjoint(check.keys)):
            return
        if verdicts and check.passed is not None:
            check = check._replace(passed=(link, *check.passed))
        check = check._replace(keys=tuple(sources.get(key, key) for key in check.keys))
