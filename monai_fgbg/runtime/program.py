"""A step of a chain as all but the readers see it, and the groups in which steps draw."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np

from ..ops.bookkeeping import Choice
from ..ops.moves import Crop
from ..ops.op import Generators, Kind, Op
from ..patches.boxes import BoxKeys
from ..sampling.controls import DEFAULT_DRAW, DrawOptions

Transform = Callable[[Any], Any]


class HasGenerator(Protocol):
    R: np.random.RandomState


@dataclass(frozen=True, eq=False)
class Step:
    """Our own copy of a user's `transform`, and the `op` that describes it. Without an op it is opaque."""

    name: str
    transform: Transform
    keys: tuple[Hashable, ...] = ()
    op: Op | None = None
    why_opaque: str = ""
    children: tuple[Step, ...] = ()
    generators: tuple[HasGenerator, ...] = ()  # in the order of the op's dice
    user_ids: tuple[int, ...] = ()  # of the user's objects for which the traceable parts of `transform` stand
    joins: bool = False  # it draws along with the crop before it; see `Group`
    is_fixed: bool = False  # the same at every fetch, as far as it says
    is_users_code: bool = False
    is_plain_function: bool = False  # which no cache keeps
    is_spatial: bool = False
    discretizes: bool = False
    can_be_lazy: bool = False
    is_lazy: bool = False  # folded, with the records and the dtype of MONAI's lazy mode
    may_write: bool = True  # to its input
    crops: bool = False  # the steps after it get patches
    scans: bool = False  # a whole volume, in order to crop
    boxes: BoxKeys | None = None  # that it keeps in line with its patches
    labels: frozenset[Hashable] = field(default_factory=frozenset)  # those of its keys that should stay labels

    @property
    def moves_voxels(self) -> bool:
        return self.op is not None and self.op.kind.moves_voxels

    def leaves(self) -> Iterator[Step]:
        """Itself, or the steps inside it."""
        if not self.children:
            yield self
        for child in self.children:
            yield from child.leaves()

    def changing_leaves(self, change: Callable[[Step], Step]) -> Step:
        if not self.children:
            return change(self)
        return replace(self, children=tuple(child.changing_leaves(change) for child in self.children))


def leaves_of(steps: Iterable[Step]) -> Iterator[Step]:
    return (leaf for step in steps for leaf in step.leaves())


def crops_in(steps: Iterable[Step]) -> list[Crop]:
    return [leaf.op for leaf in leaves_of(steps) if isinstance(leaf.op, Crop)]


@dataclass(frozen=True, eq=False)
class Group:
    """Steps that draw for one sample before any of them draws for the next.

    In a loader all steps share one generator, so the groups decide the seeded batches, and must stay as they are. They
    do not decide what is merged. Only under `resample_once` are they also the reach of one resampling.
    """

    steps: tuple[Step, ...]
    boxes: BoxKeys | None = None  # that follow the steps
    resample_once: bool = False
    on_source: bool = False  # its crop draws voxels of the group's input, and carries them through the steps before it
    clipped_first: frozenset[Hashable] = frozenset()  # keys whose deferred window comes before their deferred warp

    @property
    def name(self) -> str:
        return ", ".join(step.name for step in self.steps)

    @property
    def keys(self) -> list[Hashable]:
        return [key for step in self.steps for key in step.keys]

    @property
    def crop_at(self) -> int | None:
        return next((at for at, step in enumerate(self.steps) if isinstance(step.op, Crop)), None)

    @property
    def has_warps(self) -> bool:
        return self.on_source or any(leaf.op and leaf.op.kind is Kind.WARP for leaf in leaves_of(self.steps))

    @property
    def is_a_choice(self) -> bool:
        return isinstance(self.steps[0].op, Choice)


class GeneratorSource(Protocol):
    """What one run of folded steps draws with."""

    def generators(self, step: Step) -> Generators: ...

    def order(self, step: Step) -> DrawOptions:
        """For the cropper of `step`."""

    def live(self, step: Step) -> Transform:
        """The transform of `step` or a copy of it, for input that its op does not take."""


class StepGenerators:
    """Each step draws from the generators of its transform, which are seeded as in any `Compose`."""

    def generators(self, step: Step) -> Generators:
        return [part.R for part in step.generators]

    def order(self, step: Step) -> DrawOptions:
        return DEFAULT_DRAW

    def live(self, step: Step) -> Transform:
        return step.transform
