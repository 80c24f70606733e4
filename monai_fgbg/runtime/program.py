"""The types of a compiled chain: a `Program` of steps and of groups of folded steps. All are immutable."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any, Literal, NamedTuple, Protocol, cast

import numpy as np

from .._core.steps import keys_of
from .._core.tables import aligned
from ..ops.moves import Crop
from ..ops.op import Kind, Op
from ..patches.boxes import BoxKeys
from .logs import StepLog

Transform = Callable[[Any], Any]


class HasGenerator(Protocol):
    """A `Randomizable` of MONAI. Seeding replaces its generator, so that is looked up at each draw."""

    R: np.random.RandomState


class Traits(NamedTuple):
    """What the frontend knows of a transform, whether or not it has an op."""

    is_fixed: bool = False  # the same at every fetch, as far as it says
    is_users_code: bool = False
    is_plain_function: bool = False  # which no cache keeps
    is_spatial: bool = False
    can_be_lazy: bool = False
    may_write: bool = True  # to its input
    crops: bool = False  # the steps after it get patches
    crops_boxes: bool = False  # it is MONAI's cropper for detection, which does not say that it crops
    scans: bool = False  # a whole volume, in order to crop
    loads: Literal["arrays", "Volumes", None] = None  # what it makes of files


class BoxPath(NamedTuple):
    """What becomes of a cropper's detection boxes at a step that moves their image and not them."""

    carried: BoxKeys | None = None  # they follow the step if it is folded
    obstacle: str | None = None  # why they cannot
    left_behind: BoxKeys | None = None  # they no longer match the image unless the step is folded


class Placement(Enum):
    """When and how a step outside of any group runs."""

    AS_IT_IS = "run as it is"  # at each fetch, by its `exact` op if it has one
    CACHED = "cached"  # once for each case, in the same way
    DEFERRED = "deferred"  # it is noted on the cached Volumes, and the crop carries it out


@dataclass(frozen=True, eq=False)
class Step:
    """Our own copy of a user's `transform`, and the `op` that describes it, if one does."""

    name: str
    transform: Transform
    keys: tuple[Hashable, ...] = ()
    op: Op | None = None
    traits: Traits = Traits()  # noqa: RUF009 (it is immutable)
    children: tuple[Step, ...] = ()  # of a container
    generators: tuple[HasGenerator, ...] = ()  # in the order in which the op takes them
    user_ids: tuple[int, ...] = ()  # of the user's objects for which the traceable parts of `transform` stand
    boxes: BoxKeys | None = None  # that it keeps in line with its patches
    # The passes of the compiler decide the rest.
    reason: str = ""  # why it is not folded, or why the compiler has added it
    placement: Placement = Placement.AS_IT_IS
    wrapper: Transform | None = None  # what runs in the place of `transform`
    indexed: Transform | None = None  # a copy of a cropper that takes the `late_index_keys` of its op
    box_path: BoxPath = BoxPath()  # noqa: RUF009
    is_lazy: bool = False  # folded, with the records and the dtype of MONAI's lazy mode
    is_added: bool = False  # by the compiler
    exact: Op | None = None  # that folds it on whole volumes, outside of any group
    log: StepLog = field(default_factory=StepLog, repr=False)  # the one thing that changes at run time

    @property
    def crop(self) -> Crop | None:
        """The op, if this is a random crop that can be folded."""
        return cast(Crop, self.op) if self.op is not None and self.op.kind is Kind.RANDOM_CROP else None

    @property
    def kind(self) -> Kind | None:
        return None if self.op is None else self.op.kind

    @property
    def can_merge(self) -> bool:
        return self.op is not None and self.op.can_merge

    @property
    def moves_voxels(self) -> bool:
        return self.op is not None and self.op.kind.moves_voxels

    @property
    def gives_patches(self) -> bool:
        """Whether the steps after it work on patches: it is a crop, or a warp to a size of its own."""
        return self.traits.crops or (self.op is not None and self.op.gives_patches)

    def leaves(self) -> Iterator[Step]:
        """Itself, or the steps inside it."""
        if not self.children:
            yield self
        for child in self.children:
            yield from child.leaves()

    def with_leaves(self, change: Callable[[Step], Step]) -> Step:
        """This step with a `change` of each of its `leaves`."""
        if not self.children:
            return change(self)
        return replace(self, children=tuple(child.with_leaves(change) for child in self.children))


def leaves_of(steps: Iterable[Step]) -> Iterator[Step]:
    """`steps`, with the steps inside each container in its place."""
    return (leaf for step in steps for leaf in step.leaves())


def crops_in(steps: Iterable[Step]) -> list[Crop]:
    """The ops of the random crops among `steps` and inside them."""
    return [leaf.crop for leaf in leaves_of(steps) if leaf.crop is not None]


@dataclass(frozen=True, eq=False)
class Group:
    """Folded steps that follow each other, with at most one random crop among them.

    Under `resample_once` a group is the reach of one resampling, and detection `boxes` are moved once for each group.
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
        """The position of its random crop."""
        return next((at for at, step in enumerate(self.steps) if step.crop is not None), None)

    @property
    def has_warps(self) -> bool:
        return self.on_source or any(leaf.kind is Kind.WARP for leaf in leaves_of(self.steps))

    def with_leaves(self, change: Callable[[Step], Step]) -> Group:
        """This group with a `change` of each step that is not a container."""
        return replace(self, steps=tuple(step.with_leaves(change) for step in self.steps))


Node = Step | Group


def steps_of(nodes: Iterable[Node]) -> list[Step]:
    """`nodes`, with the steps of each group in its place."""
    return [step for node in nodes for step in (node.steps if isinstance(node, Group) else [node])]


def is_in_front(node: Node) -> bool:
    """Whether `node` runs only once for each case."""
    return isinstance(node, Step) and node.placement is not Placement.AS_IT_IS


@dataclass(frozen=True)
class Program:
    """A chain as `nodes` that run in order. Print it to see them."""

    nodes: tuple[Node, ...]
    resample_once: bool = False
    is_lazy: bool = False  # MONAI's lazy mode runs the chain
    folds_lazy_moves: bool = False  # its settings are such that lazy crops, flips and turns give what eager ones would
    obstacle: str | None = None  # what keeps every step from being folded, if anything does

    @property
    def steps(self) -> list[Step]:
        return steps_of(self.nodes)

    @property
    def has_cached_front(self) -> bool:
        """Whether steps follow its front. A chain of only fixed steps may as well be post-processing."""
        return not all(map(is_in_front, self.nodes))

    def with_nodes(self, nodes: Iterable[Node]) -> Program:
        return replace(self, nodes=tuple(nodes))

    def __str__(self) -> str:
        rows = []
        for node in self.nodes:
            if isinstance(node, Step):
                is_cached = node.placement is Placement.DEFERRED or (is_in_front(node) and self.has_cached_front)
                when = node.placement.value if is_cached else "whole" if node.exact else Placement.AS_IT_IS.value
                rows.append((when, node.name, _keys_text(node), str(node.exact or "")))
            for at, step in enumerate(node.steps if isinstance(node, Group) else ()):
                rows.append(("" if at else "group", step.name, _keys_text(step), str(step.op)))
        return "\n".join(aligned(rows))


def _keys_text(step: Step) -> str:
    return ", ".join(map(str, step.keys))


def nodes_by_stage(program: Program) -> list[list[Node]]:
    """The nodes of each stage: all groups that follow each other, steps that share a wrapper, or else one step."""
    stages: list[list[Node]] = []
    for shared, nodes in itertools.groupby(program.nodes, lambda node: isinstance(node, Group) or node.wrapper):
        run = list(nodes)
        stages += [[node] for node in run] if shared is None else [run]
    return stages


def count_fixed(steps: Sequence[Step]) -> int:
    """How many of `steps`, from the first, are the same at every fetch."""
    return next((at for at, step in enumerate(steps) if not step.traits.is_fixed), len(steps))


def has_patches(nodes: Iterable[Node]) -> bool:
    """Whether `nodes`, after their cached front, have cut patches, so that what follows gets no whole volumes."""
    return any(
        node.traits.crops if isinstance(node, Step) else any(step.gives_patches for step in node.steps)
        for node in nodes
        if not is_in_front(node)
    )


def added_step(name: str, transform: Transform, purpose: str, placement: Placement = Placement.AS_IT_IS) -> Step:
    """A step that the compiler adds for a `purpose`. Its name stands in parentheses."""
    keys = keys_of(transform)
    return Step(f"({name})", transform, keys, reason=f"added, {purpose}", placement=placement, is_added=True)
