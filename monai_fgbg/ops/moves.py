"""Flips, quarter turns and crops. They only move voxels, so folding them is exact."""

from __future__ import annotations

import copy
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any

import monai.transforms as mt
import numpy as np
import torch
from monai.utils import ensure_tuple_rep

from .._core.checks import UnsupportedError, require
from ..arrays.actions import DropAxis, Effect, Move
from ..arrays.metadata import Record
from ..geometry.grid import Shape, resolve_size
from ..geometry.maps import flip_map, shift_map, turn_map
from .op import ArraySpecs, Effects, Generators, KeyedOp, Kind, Op, Size, TestInput, first_of
from .registry import KEYS, ReadContext, folds


@lru_cache(maxsize=256)
def _axes(given: tuple[int, ...] | None, rank: int) -> tuple[int, ...]:
    found = tuple(range(rank)) if given is None else tuple(axis + rank if axis < 0 else axis for axis in given)
    if len(set(found)) < len(found) or not all(0 <= axis < rank for axis in found):
        raise ValueError(f"The spatial axes {given} are not distinct axes of an image with {rank} spatial axes.")
    return found


def _moving(op: KeyedOp, before: Shape, move: Move, extra_info: Record) -> Effect:
    return Effect((move,), op.record(before, extra_info), move.matrix)


@lru_cache(maxsize=256)
def _flip(size: Shape, axes: int | tuple[int, ...] | None) -> Move:
    return Move(flip_map(size, _axes(axes if axes is None or isinstance(axes, tuple) else (axes,), len(size))), size)


def _flipping(op: KeyedOp, specs: ArraySpecs, axes: int | Sequence[int] | None) -> Effects:
    effects, is_list = {}, not (axes is None or isinstance(axes, (int, tuple, np.integer)))
    for key, spec in specs.items():
        move = _flip(spec.size, tuple(axes) if is_list else axes)  # type: ignore[arg-type]
        effects[key] = Effect(
            (move,), op.record(spec.size, {"axes": copy.copy(axes) if is_list else axes}), move.matrix
        )
    return effects


@dataclass(frozen=True, kw_only=True)
class Flip(KeyedOp):
    """The op of `Flipd` and `RandFlipd`."""

    axes: int | Sequence[int] | None
    kind = Kind.MOVE
    only_reorients = True

    def draw(self, generators: Generators, specs: ArraySpecs) -> Effects:
        return _flipping(self, specs, self.axes) if self.fires(generators) else self.skipped(specs)


@dataclass(frozen=True, kw_only=True)
class FlipAnyAxis(KeyedOp):
    """The op of `RandAxisFlipd`."""

    kind = Kind.MOVE
    only_reorients = True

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
    """The op of `Rotate90d` and `RandRotate90d`."""

    plane: tuple[int, ...]
    turns: int  # the most, if it is random
    kind = Kind.MOVE
    only_reorients = True

    def draw(self, generators: Generators, specs: ArraySpecs) -> Effects:
        turns = (self.turns if self.prob is None else generators[0].randint(self.turns) + 1) % 4
        if not self.fires(generators):
            return self.skipped(specs)
        effects = {}
        for key, spec in specs.items():
            one, other = _axes(self.plane, len(spec.size))
            matrix, size = turn_map(spec.size, (one, other), turns)
            effects[key] = _moving(self, spec.size, Move(matrix, size), {"axes": [one, other], "k": turns})
        return effects


def cropping(size: Shape, slices: Sequence[slice]) -> tuple[Move, Record]:
    """The move that cuts `slices`, with what a crop notes in the trace. Axes that `slices` leave out stay whole."""
    ranges = [range(length)[own] for length, own in zip(size, (*slices, *[slice(None)] * len(size)))]
    margins = [side for length, own in zip(size, ranges) for side in (own.start, length - own.stop)]
    return Move(shift_map([own.start for own in ranges]), tuple(map(len, ranges))), {"cropped": margins}


def middle(target: Shape, size: Shape) -> list[slice]:
    """The slices of a box of the size `target` in the middle of `size`, as MONAI's center crop has them."""
    starts = [max(length // 2 - wanted // 2, 0) for length, wanted in zip(size, target)]
    return [slice(start, start + wanted) for start, wanted in zip(starts, target)]


@dataclass(frozen=True, kw_only=True)
class FixedCrop(KeyedOp):
    """Cuts its `slices`, or without those a box from the middle: of a `size`, or of a `share` of each axis."""

    slices: tuple[slice, ...] | None = None
    size: Size = None
    share: Sequence[float] | float | None = None
    kind = Kind.MOVE

    def _crop(self, size: Shape) -> tuple[Move, Record]:
        wanted = self.size
        if self.share is not None:
            wanted = [math.ceil(share * length) for share, length in zip(ensure_tuple_rep(self.share, len(size)), size)]
        return cropping(size, middle_of(wanted, size) if self.slices is None else self.slices)

    def draw(self, generators: Generators, specs: ArraySpecs) -> Effects:
        return {key: _moving(self, spec.size, *self._crop(spec.size)) for key, spec in specs.items()}

    def obstacle(self, specs: ArraySpecs) -> str | None:
        return (
            "it leaves nothing of its input"
            if any(0 in self._crop(own.size)[0].size for own in specs.values())
            else None
        )


def middle_of(wanted: Size, size: Shape) -> list[slice]:
    """`middle`, for a size as MONAI takes it."""
    return middle(resolve_size(wanted, size, "input", "roi_size"), size)


@dataclass(frozen=True, kw_only=True)
class Squeeze(KeyedOp):
    """The op of `SqueezeDimd`."""

    dimension: int  # which counts the channels too
    updates_affine: bool
    kind = Kind.MOVE
    is_affine = False

    def exact(self, step: Any) -> Op:
        raise UnsupportedError("MONAI's own step copies nothing")

    def test_input(self, key: Hashable, shape: Shape) -> TestInput:
        return TestInput(tuple(1 if axis == self.dimension % 4 - 1 else length for axis, length in enumerate(shape)))

    def draw(self, generators: Generators, specs: ArraySpecs) -> Effects:
        return dict.fromkeys(specs, Effect((DropAxis(self.dimension % 4 - 1, self.updates_affine),)))

    def obstacle(self, specs: ArraySpecs) -> str | None:
        fits = all(len(spec.size) == 3 and spec.size[self.dimension % 4 - 1] == 1 for spec in specs.values())
        return None if fits else "its input is not a volume of one plane"


@dataclass(frozen=True, kw_only=True)
class Crop(Op):
    """A random crop. The runtime asks the cropper of its step for a plan, and turns each box of that into a move."""

    label_key: Hashable | None = None
    image_key: Hashable | None = None
    weights_key: Hashable | None = None
    makes_list: bool = False  # of samples
    pads: bool = False  # where a patch reaches beyond the volume
    can_be_pending: bool = field(default=False, repr=False)  # in MONAI's lazy mode
    given_index_keys: tuple[Hashable, ...] = ()  # from which the cropper takes its indices
    late_index_keys: tuple[
        Hashable, ...
    ] = ()  # those of indices that serve until a step changes what they were made of
    turns_indices: bool = field(default=False, repr=False)  # they list all their voxels, so they serve after a turn too
    earlier_casts: tuple[tuple[str, Hashable, torch.dtype], ...] = ()  # since then: a step's name, a key and a dtype
    kind = Kind.RANDOM_CROP

    @cached_property
    def scanned(self) -> frozenset[Hashable]:
        """The keys from whose voxels the centers are drawn."""
        return frozenset({self.label_key, self.image_key, self.weights_key} - {None})

    @cached_property
    def index_keys(self) -> tuple[Hashable, ...]:
        return self.late_index_keys or self.given_index_keys

    @property
    def draws_centers(self) -> bool:
        return self.label_key is not None or self.weights_key is not None

    @property
    def scans_label(self) -> bool:
        return self.label_key is not None and not self.index_keys


@folds(
    mt.Flipd,
    mt.RandFlipd,
    examples={"flip": lambda _: mt.Flipd(KEYS, (0, -1)), "random flip": lambda _: mt.RandFlipd(KEYS, 0.7, 0)},
)
def _read_flip(step: Any, context: ReadContext) -> Flip:
    traced = (step, step.flipper) if isinstance(step, mt.RandFlipd) else (step.flipper,)
    return Flip(**context.basics(step, *traced), axes=step.flipper.spatial_axis)


@folds(mt.RandAxisFlipd, examples={"axis flip": lambda _: mt.RandAxisFlipd(KEYS, 0.7)}, generators=("flipper",))
def _read_flip_any_axis(step: mt.RandAxisFlipd, context: ReadContext) -> FlipAnyAxis:
    return FlipAnyAxis(**context.basics(step, step, step.flipper, step.flipper.flipper))


@folds(mt.Rotate90d, examples={"fixed turns": lambda _: mt.Rotate90d(KEYS, -1)})
def _read_turns(step: mt.Rotate90d, context: ReadContext) -> QuarterTurns:
    turner = step.rotator
    return QuarterTurns(**context.basics(step, turner), plane=tuple(turner.spatial_axes), turns=int(turner.k))


@folds(mt.RandRotate90d, examples={"turns": lambda rank: mt.RandRotate90d(KEYS, 0.7, 4, (rank - 1, 0))})
def _read_random_turns(step: mt.RandRotate90d, context: ReadContext) -> QuarterTurns:
    return QuarterTurns(**context.basics(step, step, "Rotate90"), plane=tuple(step.spatial_axes), turns=step.max_k)


@folds(mt.CenterSpatialCropd, examples={"center crop": lambda rank: mt.CenterSpatialCropd(KEYS, (5, -1, 4)[:rank])})
def _read_center_crop(step: Any, context: ReadContext) -> FixedCrop:
    return FixedCrop(**context.basics(step, step.cropper), size=step.cropper.roi_size)


@folds(mt.CenterScaleCropd, examples={"scaled crop": lambda _: mt.CenterScaleCropd(KEYS, 0.7)})
def _read_scaled_crop(step: Any, context: ReadContext) -> FixedCrop:
    return FixedCrop(**context.basics(step, step.cropper), share=step.cropper.roi_scale)


@folds(
    mt.SpatialCropd,
    examples={"fixed crop": lambda rank: mt.SpatialCropd(KEYS, roi_start=(1,) * rank, roi_end=(6,) * rank)},
)
def _read_crop(step: Any, context: ReadContext) -> FixedCrop:
    require(not step.requires_current_data, "it takes its box from the sample")
    return FixedCrop(**context.basics(step, step.cropper), slices=tuple(step.cropper.slices))


@folds(
    mt.SqueezeDimd,
    whole_examples={
        "one plane": lambda rank: mt.Compose(
            [mt.CenterSpatialCropd(KEYS, (-1, -1, 1)), mt.SqueezeDimd(KEYS, -1)] if rank == 3 else []
        )
    },
)
def _read_squeeze(step: mt.SqueezeDimd, context: ReadContext) -> Squeeze:
    dimension = step.converter.dim
    require(dimension in (1, 2, 3, -1, -2, -3), "its dim is not a spatial axis")
    return Squeeze(**context.basics(step), dimension=dimension or 0, updates_affine=step.converter.update_meta)
