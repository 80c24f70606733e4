"""Flips, quarter turns, pads and fixed crops. They only move voxels, so folding them is exact."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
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
from ..patches.views import Input, Pass, Pulled, View
from .op import Dice, Effect, Effects, Forms, KeyedOp, Kind, Move, Stamp, first_of, record_of

Widths = Sequence[tuple[int, int]]  # before and after each axis, that of the channels first


@lru_cache(maxsize=256)
def _axes(given: tuple[int, ...] | None, rank: int) -> tuple[int, ...]:
    found = tuple(range(rank)) if given is None else tuple(axis + rank if axis < 0 else axis for axis in given)
    if len(set(found)) < len(found) or not all(0 <= axis < rank for axis in found):
        raise ValueError(f"The spatial axes {given} are not distinct axes of an image with {rank} spatial axes.")
    return found


def _moving(op: KeyedOp, before: Shape, matrix: np.ndarray, size: Shape, extra_info: Record) -> Effect:
    return Effect((Move(matrix, size),), op.record(before, extra_info), matrix)


def _flipping(op: KeyedOp, forms: Forms, axes: int | Sequence[int] | None) -> Effects:
    given = None if axes is None else tuple(axes) if isinstance(axes, Sequence) else (axes,)
    sizes = {key: form.size for key, form in forms.items()}
    return {
        key: _moving(op, size, flip_map(size, _axes(given, len(size))), size, {"axes": copy.copy(axes)})
        for key, size in sizes.items()
    }


@dataclass(frozen=True, kw_only=True)
class Flip(KeyedOp):
    axes: int | Sequence[int] | None
    kind = Kind.MOVE

    def draw(self, dice: Dice, forms: Forms) -> Effects:
        return _flipping(self, forms, self.axes) if self.fires(dice) else self.skipped(forms)


@dataclass(frozen=True, kw_only=True)
class FlipAnyAxis(KeyedOp):
    kind = Kind.MOVE

    def draw(self, dice: Dice, forms: Forms) -> Effects:
        if not forms:
            return {}
        fires, _, axis = self.fires(dice), dice[1].random_sample(), dice[1].randint(len(first_of(forms).size))
        return _flipping(self, forms, axis) if fires else self.skipped(forms)


@dataclass(frozen=True, kw_only=True)
class QuarterTurns(KeyedOp):
    plane: tuple[int, ...]
    turns: int  # the most, if it is random
    kind = Kind.MOVE

    def draw(self, dice: Dice, forms: Forms) -> Effects:
        turns = (self.turns if self.prob is None else dice[0].randint(self.turns) + 1) % 4
        if not self.fires(dice):
            return self.skipped(forms)
        effects = {}
        for key, form in forms.items():
            one, other = _axes(self.plane, len(form.size))
            matrix, size = turn_map(form.size, (one, other), turns)
            effects[key] = _moving(self, form.size, matrix, size, {"axes": [one, other], "k": turns})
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


def fitting_info(stamps: Sequence[Stamp], size: Shape, crop: tuple[Move, Record], pad: tuple[Move, Record]) -> Record:
    """What a crop and then a pad note, which have these two `stamps`."""
    return {"pad_info": record_of(stamps[1], crop[0].size, pad[1]), "crop_info": record_of(stamps[0], size, crop[1])}


@dataclass(frozen=True, kw_only=True)
class FixedCrop(KeyedOp):
    slices: Callable[[Shape], Sequence[slice]]
    kind = Kind.MOVE

    def draw(self, dice: Dice, forms: Forms) -> Effects:
        crops = {key: cropping(form.size, self.slices(form.size)) for key, form in forms.items()}
        return {key: _moving(self, forms[key].size, *move[:2], info) for key, (move, info) in crops.items()}

    def obstacle(self, forms: Forms) -> str | None:
        is_empty = any(0 in cropping(form.size, self.slices(form.size))[0].size for form in forms.values())
        return "it leaves nothing of its input" if is_empty else None


@dataclass(frozen=True, kw_only=True)
class Pad(KeyedOp):
    """With `slices`, it first crops."""

    widths: Callable[[Shape], Widths]
    modes: tuple[str, ...]
    value: float
    name: str
    slices: Callable[[Shape], Sequence[slice]] | None = None
    part_stamps: tuple[Stamp, ...] = ()  # of that crop and of the pad
    kind = Kind.PAD

    def draw(self, dice: Dice, forms: Forms) -> Effects:
        return {key: self._effect(forms[key].size, mode) for key, mode in zip(self.keys, self.modes) if key in forms}

    def _effect(self, size: Shape, mode: str) -> Effect:
        crop = None if self.slices is None else cropping(size, self.slices(size))
        cropped = size if crop is None else crop[0].size
        pad = move, info = padding(cropped, self.widths(cropped), mode, self.value, self.name)
        within_patch_limit(move.size, f"The spatial_size, spatial_border or k of {self.name}")
        if crop is None:
            return Effect((move,) if move.padding else (), self.record(size, info), move.matrix)
        moves = (crop[0], move) if move.padding else (crop[0],)
        record = self.record(size, fitting_info(self.part_stamps, size, crop, pad)) if self.stamps else None
        return Effect(moves, record, crop[0].matrix @ move.matrix)


@dataclass(frozen=True)
class DropAxis(Pass):
    axis: int
    from_affine: bool

    def form(self, given: View) -> tuple[int, Shape, torch.dtype]:
        return given.channels, (*given.size[: self.axis], *given.size[self.axis + 1 :]), given.dtype

    def needs(self, window: Window, size: Shape) -> Window:
        return (*window[: self.axis], slice(0, 1), *window[self.axis :])

    def run(self, given: Input, window: Window, out: torch.Tensor | None) -> Pulled:
        return Pulled(given.values(self.needs(window, given.size)).squeeze(1 + self.axis))


@dataclass(frozen=True, kw_only=True)
class Squeeze(KeyedOp):
    dimension: int  # which counts the channels too
    updates_affine: bool
    kind = Kind.MOVE

    def draw(self, dice: Dice, forms: Forms) -> Effects:
        return dict.fromkeys(forms, Effect((DropAxis(self.dimension % 4 - 1, self.updates_affine),)))

    def obstacle(self, forms: Forms) -> str | None:
        fits = all(len(form.size) == 3 and form.size[self.dimension % 4 - 1] == 1 for form in forms.values())
        return None if fits else "its input is not a volume of one plane"
