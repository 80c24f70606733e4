"""What every op has, and what its draw returns."""

from __future__ import annotations

import textwrap
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from enum import Enum, auto
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np
import torch
from monai.utils import TraceKeys

from .._core.codec import dtype_name
from ..arrays.actions import Action, Effect
from ..arrays.deferred import IntensityMap
from ..arrays.metadata import Record, TraceId, record_of
from ..arrays.padding import PADDINGS
from ..arrays.samples import Sample
from ..arrays.whole import require_liftable
from ..geometry.grid import Shape
from ..kernels.job import MIRROR

Generators = Sequence[np.random.RandomState]  # the generator of a step, and then those of the steps that it wraps
Range = tuple[float, float]
Size = int | Sequence[int | None] | None  # as MONAI takes a spatial size


class Kind(Enum):
    """On what a voxel of the result depends."""

    MOVE = auto()  # one voxel
    RANDOM_CROP = auto()  # one voxel, at a place that a cropper draws
    PAD = auto()  # one voxel, or none
    WARP = auto()  # the neighbors of a mapped point
    POINT = auto()  # the same voxel
    STATISTIC = auto()  # the same voxel, and sums or extremes of all
    FILTER = auto()  # a neighborhood
    CONVERT = auto()  # the same voxel, in another dtype or container
    REKEY = auto()  # the same voxel, under another key
    SAMPLE = auto()  # anything in the sample, or in a file
    CHOICE = auto()  # whatever it does for the steps that are chosen

    @property
    def moves_voxels(self) -> bool:
        return self in (Kind.MOVE, Kind.RANDOM_CROP, Kind.PAD, Kind.WARP)

    @property
    def is_bookkeeping(self) -> bool:
        """Whether an op of this kind computes nothing itself."""
        return self in (Kind.CONVERT, Kind.REKEY, Kind.CHOICE)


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


class Notes(Protocol):
    """What an op can tell the report."""

    def fall_back(self, reason: str) -> None:
        """A part of the work was left to MONAI."""

    def correct(self, how: str) -> None:
        """The result departs from MONAI's, which would be wrong."""


ArraySpecs = Mapping[Hashable, ArraySpec]


Effects = dict[Hashable, Effect]


@dataclass(frozen=True)
class Mode:
    """How one key is resampled, in the user's words."""

    name: str
    padding: str = "border"
    align_corners: bool | None = False
    dtype: torch.dtype | None = torch.float32  # in which MONAI computes

    @cached_property
    def linear(self) -> bool:
        return str(self.name).endswith("linear")

    @cached_property
    def blends(self) -> bool:
        """Whether it makes values that the input does not have."""
        return not str(self.name).startswith("nearest")

    @cached_property
    def beyond(self) -> int:
        """The kernels' code for its padding."""
        return MIRROR if self.align_corners and str(self.padding) == "reflection" else PADDINGS[str(self.padding)]

    def noted(self, spec: ArraySpec) -> dict[str, object]:
        aligned = TraceKeys.NONE if self.align_corners is None else self.align_corners
        return {"mode": self.name, "align_corners": aligned, "dtype": dtype_name(self.dtype or spec.dtype)}


class TestInput(NamedTuple):
    """What the self-check must give an op so that all its arguments have an effect."""

    shape: Shape
    channels: int = 2
    is_label: bool = False
    values: tuple[float, ...] = ()  # that the arguments name


@dataclass(frozen=True, kw_only=True)
class Op:
    """An immutable description of one step. The compiler learns what it needs from the members below."""

    keys: tuple[Hashable, ...]
    trace_ids: tuple[TraceId, ...] = ()  # of the step, and of those whose records lie inside its own
    prob: float | None = None  # None for a fixed step

    kind: ClassVar[Kind]
    only_reorients: ClassVar[bool] = False  # it flips or turns by quarters
    is_affine: ClassVar[bool] = True  # one matrix, of the input's rank, says where each voxel goes

    @property
    def is_traceable(self) -> bool:
        """Whether its step and the inverse of that change voxels only by the calls that `tracing` knows."""
        return self.kind in (Kind.MOVE, Kind.PAD) and self.is_affine

    @property
    def gives_metadata(self) -> bool:
        """Whether it makes a MetaTensor of a plain tensor."""
        return True

    @property
    def key_modes(self) -> Mapping[Hashable, Mode]:
        """How it resamples each key."""
        return {}

    @property
    def can_merge(self) -> bool:
        """Whether it can share one resampling with warps. If it is fixed, it can then be deferred on a Volume."""
        return self.only_reorients or self.intensity_map is not None

    @property
    def is_merged(self) -> bool:
        """Whether it shares one resampling with the other warps of its group."""
        return False

    def merged(self) -> Op | None:
        """The op that shares one resampling with other warps, if it can."""
        return None

    def why_inexact(self) -> str | None:
        """Why it cannot give MONAI's values, so that it serves only when it is merged."""
        return None

    def why_not_for_patches(self) -> str | None:
        """Why it cannot join a group, so that only its `exact` form serves."""
        return None

    def exact(self, step: Any) -> Op:
        """The op for its fixed `step` on whole volumes, where every rounding is MONAI's, or an `UnsupportedError`.

        A later step may threshold or index the result, so a difference in the last bit could move the seeded crops.
        """
        return self

    def before_a_scan_of(self, keys: frozenset[Hashable]) -> Op:
        """The op for a chain in which a later cropper draws its centers from `keys`."""
        return self

    @property
    def gives_patches(self) -> bool:
        """Whether it resamples to a size that it was given, as a crop would cut."""
        return False

    @property
    def intensity_map(self) -> IntensityMap | None:
        """What it does to the values, if that is a linear map and a clip. For a random op, this is one outcome."""
        return None

    @property
    def copied_keys(self) -> Sequence[tuple[Hashable, Hashable]]:
        """Each key that it copies, with the name of the copy."""
        return ()

    @property
    def casts(self) -> Mapping[Hashable, torch.dtype]:
        """The keys whose dtype it sets, and nothing else about their values."""
        return {}

    @property
    def has_faster_noise(self) -> bool:
        """Whether it draws a field on the host that ``fast_noise=True`` would spare."""
        return False

    def whole_volume_work(self) -> str | None:
        """What it does with all of its input, even where a later crop shows only a part."""
        return "it measures all of its input" if self.kind is Kind.STATISTIC else None

    def test_input(self, key: Hashable, shape: Shape) -> TestInput:
        """The input at `key` for the self-check, which would otherwise have `shape`."""
        return TestInput(shape)

    def record(self, size: Shape, extra_info: Record) -> Record | None:
        """Its record in the trace of an input of `size`, or None if it leaves none."""
        for trace_id in reversed(self.trace_ids):
            extra_info = record_of(trace_id, size, extra_info)
        return extra_info if self.trace_ids else None

    def __str__(self) -> str:
        names = [own.name for own in fields(self) if own.name not in ("keys", "trace_ids") and own.repr]
        defaults = {own.name: own.default for own in fields(self)}
        shown = [f"{name}={getattr(self, name)!r}" for name in names if getattr(self, name) is not defaults[name]]
        return f"{type(self).__name__}({textwrap.shorten(', '.join(shown), 60, placeholder=' ...')})"


@dataclass(frozen=True, kw_only=True)
class KeyedOp(Op):
    """An op that changes the arrays at its `keys`, and needs to know only their specs in order to draw."""

    needs_float32: ClassVar[bool] = False

    def draw(self, generators: Generators, specs: ArraySpecs) -> Effects:
        """Use `generators` just as the step would. `specs` has those of `keys` that the sample has."""
        raise NotImplementedError

    def obstacle(self, specs: ArraySpecs) -> str | None:
        """Why it cannot stand in for its step on these inputs. This is asked before anything is drawn."""
        for spec in specs.values() if self.needs_float32 else ():
            if spec.dtype is not torch.float32:
                return "its input is not float32; cast it first"
        return None

    @property
    def has_obstacles(self) -> bool:
        """Whether `obstacle` can ever give a reason."""
        return self.needs_float32 or type(self).obstacle is not KeyedOp.obstacle

    def fires(self, generators: Generators) -> bool:
        """Draw whether the step applies."""
        return self.prob is None or generators[0].random_sample() < self.prob

    def fires_inside(self, generators: Generators, has_input: bool = True) -> bool:
        """The same for a step that leaves its work to an inner one, which draws again with a probability of 1."""
        if self.prob is None:
            return has_input
        if fires := generators[0].random_sample() < self.prob and has_input:
            generators[1].random_sample()
        return fires

    def skipped(self, specs: ArraySpecs, *actions: Action) -> Effects:
        """The effects of a step that has not fired: only `actions`, and a record that says so."""
        effects = {}
        for key, spec in specs.items():
            effects[key] = Effect(
                actions, record_of(self.trace_ids[0], spec.size, {}, False) if self.trace_ids else None
            )
        return effects


@dataclass(frozen=True, kw_only=True)
class SampleOp(Op):
    """An op that works on a whole sample, with its fixed `step` at hand. A step in array form has the one key None."""

    step: Any = field(repr=False)

    kind = Kind.SAMPLE

    def why_not_for_patches(self) -> str | None:
        return "it needs whole arrays"

    def present(self, sample: Sample) -> list[Hashable]:
        """Those of its keys that `sample` has."""
        return [key for key in self.keys if key in sample]

    def require_suitable(self, sample: Sample) -> None:
        """Raise an `UnsupportedError` for a `sample` that is plainly not worth folding. This is asked first."""
        for key in self.present(sample):
            require_liftable(sample[key])

    def apply(self, sample: Sample, notes: Notes) -> Sample:
        """What the step makes of `sample`, in a new dictionary.

        It may raise an `UnsupportedError` for as long as `sample` is as good as it was.
        """
        raise NotImplementedError


def for_all(specs: ArraySpecs, *actions: Action) -> Effects:
    """The effects of a draw that does the same `actions` to each key of `specs`, and leaves no record."""
    return dict.fromkeys(specs, Effect(actions))


def first_of(specs: ArraySpecs) -> ArraySpec:
    """The spec of the first key, from which MONAI's dictionary transforms take what they draw for."""
    return next(iter(specs.values()))
