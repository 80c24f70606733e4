"""What every op has, and what its draw returns."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import ClassVar, NamedTuple, Protocol

import numpy as np
import torch
from monai.utils import TraceKeys

from ..geometry.grid import Shape
from ..kernels.job import Displacement, PointOps, SamplingGrid
from ..patches.padding import Padding
from ..patches.records import Record
from ..patches.views import Pass

Generators = Sequence[np.random.RandomState]  # the generator of a step, and then those of the steps that it wraps
Range = tuple[float, float]

_CLASS, _ID, _TRACING, _FIRED = TraceKeys.CLASS_NAME, TraceKeys.ID, TraceKeys.TRACING, TraceKeys.DO_TRANSFORM
_SIZE, _LAZY, _EXTRA = TraceKeys.ORIG_SIZE, TraceKeys.LAZY, TraceKeys.EXTRA_INFO


class Kind(Enum):
    """On what a voxel of the result depends."""

    MOVE = auto()  # one voxel
    PAD = auto()  # one voxel, or none
    WARP = auto()  # the neighbors of a mapped point
    POINT = auto()  # the same voxel
    STATISTIC = auto()  # the same voxel, and sums or extremes of all
    FILTER = auto()  # a neighborhood
    BOOKKEEPING = auto()

    @property
    def moves_voxels(self) -> bool:
        return self in (Kind.MOVE, Kind.PAD, Kind.WARP)


class ArraySpec(Protocol):
    """All that a draw may know of one key."""

    @property
    def channels(self) -> int: ...
    @property
    def size(self) -> Shape: ...
    @property
    def dtype(self) -> torch.dtype: ...
    @property
    def affine(self) -> np.ndarray: ...
    @property
    def meta(self) -> Mapping[str, object]: ...


ArraySpecs = Mapping[Hashable, ArraySpec]


class Move(NamedTuple):
    """Each `matrix` leads from a voxel of the result to one of the input."""

    matrix: np.ndarray
    size: Shape
    padding: Padding | None = None  # for a result that reaches beyond the input


class Warp(NamedTuple):
    matrix: np.ndarray | None  # None if it did not fire; its mode still tells a label from an image
    size: Shape
    linear: bool
    padding: int
    merges: bool = False  # it sees past the edges of a crop, and shares one resampling with the other warps
    path: Displacement | SamplingGrid | None = None


class Pointwise(NamedTuple):
    point_ops: PointOps


class Cast(NamedTuple):
    dtype: torch.dtype


class Retype(NamedTuple):
    """The result has metadata, or it has none from here on. Either way it may lose its trace."""

    has_metadata: bool
    keeps_trace: bool


Action = Move | Warp | Pointwise | Cast | Retype | Pass
TO_FLOAT = Cast(torch.float32)


class Effect(NamedTuple):
    """What a draw does to one key: to its voxels, its trace and its affine."""

    actions: tuple[Action, ...] = ()
    record: Record | None = None
    matrix: np.ndarray | None = None


Effects = dict[Hashable, Effect]


class TraceId(NamedTuple):
    """How the trace names a step."""

    name: str
    id: int | str


@dataclass(frozen=True, kw_only=True)
class Op:
    keys: tuple[Hashable, ...]
    trace_ids: tuple[TraceId, ...] = ()  # of the step, and of those whose records lie inside its own
    prob: float | None = None  # None for a fixed step

    kind: ClassVar[Kind]

    def record(self, size: Shape, extra_info: Record) -> Record | None:
        for trace_id in reversed(self.trace_ids):
            extra_info = record_of(trace_id, size, extra_info)
        return extra_info if self.trace_ids else None


@dataclass(frozen=True, kw_only=True)
class KeyedOp(Op):
    """One that changes the arrays at its `keys`."""

    needs_float32: ClassVar[bool] = False

    def draw(self, generators: Generators, specs: ArraySpecs) -> Effects:
        """Use `generators` just as the step would. `specs` has those of `keys` that the sample has."""
        raise NotImplementedError

    def obstacle(self, specs: ArraySpecs) -> str | None:
        """Why it cannot stand in for its step on these inputs. This is asked before anything is drawn."""
        if self.needs_float32 and any(spec.dtype is not torch.float32 for spec in specs.values()):
            return "its input is not float32; cast it first"
        return None

    def whole_volume_work(self) -> str | None:
        """What it does with all of its input, even where a later crop shows only a part."""
        return "it measures all of its input" if self.kind is Kind.STATISTIC else None

    def fires(self, generators: Generators) -> bool:
        return self.prob is None or generators[0].random_sample() < self.prob

    def fires_inside(self, generators: Generators, has_input: bool = True) -> bool:
        """For a step that leaves its work to an inner one, which tosses a coin of its own that always wins."""
        if (fires := self.fires(generators) and has_input) and self.prob is not None:
            generators[1].random_sample()
        return fires

    def skipped(self, specs: ArraySpecs, *actions: Action) -> Effects:
        return {
            key: Effect(actions, record_of(self.trace_ids[0], spec.size, {}, fired=False) if self.trace_ids else None)
            for key, spec in specs.items()
        }


def record_of(trace_id: TraceId, size: Shape, extra_info: Record, fired: bool = True) -> Record:
    return {
        _CLASS: trace_id.name,
        _ID: trace_id.id,
        _TRACING: True,
        _FIRED: fired,
        _SIZE: size,
        _LAZY: False,
        _EXTRA: extra_info,
    }


def for_all(specs: ArraySpecs, *actions: Action) -> Effects:
    return dict.fromkeys(specs, Effect(actions))


def first_of(specs: ArraySpecs) -> ArraySpec:
    return next(iter(specs.values()))
