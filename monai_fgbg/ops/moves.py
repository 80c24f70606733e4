"""Flips, quarter turns, pads and crops. They only move voxels, so folding them is exact."""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch

from .._core.limits import within_patch_limit
from ..geometry.grid import Shape
from ..geometry.maps import flip_map, shift_map, turn_map
from ..geometry.plan import Window
from ..patches.padding import PADDINGS, Padding
from ..patches.records import Record
from ..patches.views import Block, Input, Pass, View
from ..transforms.cropper import Cropperd
from .op import ArraySpecs, Effect, Effects, Generators, KeyedOp, Kind, Move, Op, TraceId, first_of, record_of

Widths = Sequence[tuple[int, int]]  # before and after each axis, that of the channels first


@lru_cache(maxsize=256)
def _axes(given: tuple[int, ...] | None, rank: int) -> tuple[int, ...]:
    found = tuple(range(rank)) if given is None else tuple(axis + rank if axis < 0 else axis for axis in given)
    if len(set(found)) < len(found) or not all(0 <= axis < rank for axis in found):
        raise ValueError(f"The spatial axes {given} are not distinct axes of an image with {rank} spatial axes.")
    return found


def _moving(op: KeyedOp, before: Shape, matrix: np.ndarray, size: Shape, extra_info: Record) -> Effect:
    return Effect((Move(matrix, size),), op.record(before, extra_info), matrix)


def _flipping(op: KeyedOp, specs: ArraySpecs, axes: int | Sequence[int] | None) -> Effects:
    given = None if axes is None else tuple(axes) if isinstance(axes, Sequence) else (axes,)
    sizes = {key: spec.size for key, spec in specs.items()}
    return {
        key: _moving(op, size, flip_map(size, _axes(given, len(size))), size, {"axes": copy.copy(axes)})
        for key, size in sizes.items()
    }


@dataclass(frozen=True, kw_only=True)
class Flip(KeyedOp):
    axes: int | Sequence[int] | None
    kind = Kind.MOVE

    def draw(self, generators: Generators, specs: ArraySpecs) -> Effects:
        return _flipping(self, specs, self.axes) if self.fires(generators) else self.skipped(specs)


@dataclass(frozen=True, kw_only=True)
class FlipAnyAxis(KeyedOp):
    kind = Kind.MOVE

    def draw(self, generators: Generators, specs: ArraySpecs) -> Effects:
        if not specs:
            return {}
        fires, _, axis = (
            self.fires(generators),
            generators[1].random_sample(),
            generators[1].randint(len(first_of(specs).size)),
        )
        return _flipping(self, specs, axis) if fires else self.skipped(specs)


@dataclass(frozen=True, kw_only=True)
class QuarterTurns(KeyedOp):
    plane: tuple[int, ...]
    turns: int  # the most, if it is random
    kind = Kind.MOVE

    def draw(self, generators: Generators, specs: ArraySpecs) -> Effects:
        turns = (self.turns if self.prob is None else generators[0].randint(self.turns) + 1) % 4
        if not self.fires(generators):
            return self.skipped(specs)
        effects = {}
        for key, spec in specs.items():
            one, other = _axes(self.plane, len(spec.size))
            matrix, size = turn_map(spec.size, (one, other), turns)
            effects[key] = _moving(self, spec.size, matrix, size, {"axes": [one, other], "k": turns})
        return effects


def cropping(size: Shape, slices: Sequence[slice]) -> tuple[Move, Record]:
    """Axes that `slices` leave out stay whole."""
    ranges = [range(length)[own] for length, own in zip(size, (*slices, *[slice(None)] * len(size)))]
    margins = [side for length, own in zip(size, ranges) for side in (own.start, length - own.stop)]
    return Move(shift_map([own.start for own in ranges]), tuple(map(len, ranges))), {"cropped": margins}


def padding(size: Shape, widths: Widths, mode: str, value: float, owner: str) -> tuple[Move, Record]:
    padded = tuple(length + before + after for length, (before, after) in zip(size, widths[1:]))
    beyond = Padding(PADDINGS[mode], value, owner) if padded != size else None
    return Move(shift_map([-before for before, _ in widths[1:]]), padded, beyond), {"padded": widths, "mode": mode}


def middle(target: Shape, size: Shape) -> list[slice]:
    starts = [max(length // 2 - wanted // 2, 0) for length, wanted in zip(size, target)]
    return [slice(start, start + wanted) for start, wanted in zip(starts, target)]


def fitting_info(
    trace_ids: Sequence[TraceId], size: Shape, crop: tuple[Move, Record], pad: tuple[Move, Record]
) -> Record:
    """What a crop and then a pad note, which have these two `trace_ids`."""
    return {
        "pad_info": record_of(trace_ids[1], crop[0].size, pad[1]),
        "crop_info": record_of(trace_ids[0], size, crop[1]),
    }


@dataclass(frozen=True, kw_only=True)
class FixedCrop(KeyedOp):
    slices: Callable[[Shape], Sequence[slice]]
    kind = Kind.MOVE

    def draw(self, generators: Generators, specs: ArraySpecs) -> Effects:
        crops = {key: cropping(spec.size, self.slices(spec.size)) for key, spec in specs.items()}
        return {key: _moving(self, specs[key].size, *move[:2], info) for key, (move, info) in crops.items()}

    def obstacle(self, specs: ArraySpecs) -> str | None:
        is_empty = any(0 in cropping(spec.size, self.slices(spec.size))[0].size for spec in specs.values())
        return "it leaves nothing of its input" if is_empty else None


@dataclass(frozen=True, kw_only=True)
class Pad(KeyedOp):
    """With `slices`, it first crops."""

    widths: Callable[[Shape], Widths]
    modes: tuple[str, ...]
    value: float
    name: str
    slices: Callable[[Shape], Sequence[slice]] | None = None
    part_trace_ids: tuple[TraceId, ...] = ()  # of that crop and of the pad
    kind = Kind.PAD

    def draw(self, generators: Generators, specs: ArraySpecs) -> Effects:
        return {key: self._effect(specs[key].size, mode) for key, mode in zip(self.keys, self.modes) if key in specs}

    def _effect(self, size: Shape, mode: str) -> Effect:
        crop = None if self.slices is None else cropping(size, self.slices(size))
        cropped = size if crop is None else crop[0].size
        pad = move, info = padding(cropped, self.widths(cropped), mode, self.value, self.name)
        within_patch_limit(move.size, f"The spatial_size, spatial_border or k of {self.name}")
        if crop is None:
            return Effect((move,) if move.padding else (), self.record(size, info), move.matrix)
        moves = (crop[0], move) if move.padding else (crop[0],)
        record = self.record(size, fitting_info(self.part_trace_ids, size, crop, pad)) if self.trace_ids else None
        return Effect(moves, record, crop[0].matrix @ move.matrix)


@dataclass(frozen=True)
class DropAxis(Pass):
    axis: int
    from_affine: bool

    def output_spec(self, given: View) -> tuple[int, Shape, torch.dtype]:
        return given.channels, (*given.size[: self.axis], *given.size[self.axis + 1 :]), given.dtype

    def needs(self, window: Window, size: Shape) -> Window:
        return (*window[: self.axis], slice(0, 1), *window[self.axis :])

    def run(self, given: Input, window: Window, out: torch.Tensor | None) -> Block:
        return Block(given.values(self.needs(window, given.size)).squeeze(1 + self.axis))


@dataclass(frozen=True, kw_only=True)
class Squeeze(KeyedOp):
    dimension: int  # which counts the channels too
    updates_affine: bool
    kind = Kind.MOVE

    def draw(self, generators: Generators, specs: ArraySpecs) -> Effects:
        return dict.fromkeys(specs, Effect((DropAxis(self.dimension % 4 - 1, self.updates_affine),)))

    def obstacle(self, specs: ArraySpecs) -> str | None:
        fits = all(len(spec.size) == 3 and spec.size[self.dimension % 4 - 1] == 1 for spec in specs.values())
        return None if fits else "its input is not a volume of one plane"


@dataclass(frozen=True, kw_only=True)
class Crop(Op):
    """The `cropper` is given a generator for each draw and is never changed, so all threads share it."""

    cropper: Cropperd
    label_key: Hashable | None = None
    image_key: Hashable | None = None
    weights_key: Hashable | None = None
    indexed: Cropperd | None = None  # the same with cached indices, for as long as no step has changed what it scans
    turns_indices: bool = False  # whether those list all their voxels, so that they also serve after a flip or a turn
    casts: tuple[tuple[str, Hashable, torch.dtype], ...] = ()  # since those were made: a step's name, a key, a dtype
    kind = Kind.MOVE

    @property
    def scanned(self) -> frozenset[Hashable]:
        return frozenset({self.label_key, self.image_key, self.weights_key} - {None})

    @property
    def draws_centers(self) -> bool:
        return self.label_key is not None or self.weights_key is not None

    @property
    def index_keys(self) -> tuple[Hashable, ...]:
        return (self.indexed or self.cropper)._consumed_keys()

    @property
    def scans_label(self) -> bool:
        return self.label_key is not None and not self.index_keys
