"""Flips, quarter turns, pads and crops. They only move voxels, so folding them is exact."""

from __future__ import annotations

import copy
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import torch

from .._core.arrays import torch_dtype
from .._core.buffers import new_like
from .._core.limits import within_patch_limit
from ..arrays.actions import DropAxis, Effect, Move
from ..arrays.metadata import Record, TraceId, record_of
from ..arrays.padding import PADDINGS, Padding
from ..arrays.views import Block, Input, Pass, View, whole
from ..geometry.grid import Shape, resolve_size
from ..geometry.maps import flip_map, shift_map, turn_map
from ..geometry.plan import Window
from ..kernels.operations import call
from .op import ArraySpecs, Effects, Generators, KeyedOp, Kind, Op, Size, TestInput, first_of

Widths = Sequence[tuple[int, int]]  # before and after each axis, that of the channels first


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


def padding(size: Shape, widths: Widths, mode: str, value: float, owner: str) -> tuple[Move, Record]:
    """The move that pads an input of `size` by `widths`, with what a pad notes in the trace."""
    padded = tuple(length + before + after for length, (before, after) in zip(size, widths[1:]))
    beyond = Padding(PADDINGS[mode], value, owner) if padded != size else None
    return Move(shift_map([-before for before, _ in widths[1:]]), padded, beyond), {"padded": widths, "mode": mode}


def middle(target: Shape, size: Shape) -> list[slice]:
    """The slices of a box of the size `target` in the middle of `size`, as MONAI's center crop has them."""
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
    """Cuts its `slices`, or without those a box of `size` from the middle."""

    slices: tuple[slice, ...] | None = None
    size: Size = None
    kind = Kind.MOVE

    def _crop(self, size: Shape) -> tuple[Move, Record]:
        return cropping(size, _middle_of(self.size, size) if self.slices is None else self.slices)

    def draw(self, generators: Generators, specs: ArraySpecs) -> Effects:
        return {key: _moving(self, spec.size, *self._crop(spec.size)) for key, spec in specs.items()}

    def obstacle(self, specs: ArraySpecs) -> str | None:
        return (
            "it leaves nothing of its input"
            if any(0 in self._crop(own.size)[0].size for own in specs.values())
            else None
        )


def _middle_of(wanted: Size, size: Shape) -> list[slice]:
    return middle(resolve_size(wanted, size, "input", "roi_size"), size)


@dataclass(frozen=True, kw_only=True)
class Pad(KeyedOp):
    """Pads up to a `size`, to a multiple of `divisor`, or by a `border`. If it `crops_too`, it gives that size."""

    size: Size = None
    divisor: Size = None
    border: tuple[int, ...] | None = None  # one width for all sides, or one for each axis, or one for each side
    at_end: bool = False  # and not evenly on both sides
    crops_too: bool = False
    modes: tuple[str, ...]
    value: float
    name: str = field(repr=False)
    part_trace_ids: tuple[TraceId, ...] = field(default=(), repr=False)  # of that crop and of the pad
    kind = Kind.PAD

    def draw(self, generators: Generators, specs: ArraySpecs) -> Effects:
        return {key: self._effect(specs[key].size, mode) for key, mode in zip(self.keys, self.modes) if key in specs}

    def _widths(self, size: Shape) -> Widths:
        if self.border is not None:
            if len(self.border) not in (1, len(size), 2 * len(size)):
                raise ValueError(f"spatial_border {self.border} must have 1, {len(size)} or {2 * len(size)} widths.")
            sides = np.repeat(self.border, 2 * len(size) // len(self.border)).tolist()
            return ((0, 0), *zip(sides[::2], sides[1::2]))
        if self.divisor is not None:
            divisors = resolve_size(self.divisor, (1,) * len(size), "input", "k")
            lacking = [-length % divisor for length, divisor in zip(size, divisors)]
        else:
            lacking = [max(wanted - length, 0) for wanted, length in zip(resolve_size(self.size, size, "input"), size)]
        return ((0, 0), *[(0, width) if self.at_end else (width // 2, width - width // 2) for width in lacking])

    def _effect(self, size: Shape, mode: str) -> Effect:
        crop = cropping(size, _middle_of(self.size, size)) if self.crops_too else None
        cropped = size if crop is None else crop[0].size
        widths, by_extremes = self._widths(cropped), mode in EXTREMES
        move, info = padding(cropped, widths, "constant" if by_extremes else mode, self.value, self.name)
        pad = move, info = move, info | {"mode": mode}
        pads = () if not move.padding else (PadByExtremes(widths[1:], EXTREMES[mode]),) if by_extremes else (move,)
        within_patch_limit(move.size, f"The spatial_size, spatial_border or k of {self.name}")
        if crop is None:
            return Effect(pads, self.record(size, info), move.matrix)
        record = self.record(size, fitting_info(self.part_trace_ids, size, crop, pad)) if self.trace_ids else None
        return Effect((crop[0], *pads), record, crop[0].matrix @ move.matrix)

    def whole_volume_work(self) -> str | None:
        return "where it pads, it measures all of its input" if EXTREMES.keys() & self.modes else None


EXTREMES = {"minimum": "amin", "maximum": "amax"}


@dataclass(frozen=True)
class PadByExtremes(Pass):
    """As in NumPy, each line is padded with its own extreme, one axis after the other. `reduction` names that."""

    widths: Widths
    reduction: str
    needs_whole_input = True

    def output_spec(self, given: View) -> tuple[int, Shape, torch.dtype]:
        return given.channels, self._padded(given.size), given.dtype

    def _padded(self, size: Shape) -> Shape:
        return tuple(length + sum(own) for length, own in zip(size, self.widths))

    def run(self, given: Input, window: Window, out: torch.Tensor | None) -> Block:
        block = given.values(whole(given.size))
        padded = new_like(block, (len(block), *self._padded(given.size)), torch_dtype(block.dtype))
        call(self._fill, padded, block)
        return Block(padded)

    def _fill(self, out: Any, block: Any) -> None:
        inner = [slice(None), *(slice(before, before + n) for (before, _), n in zip(self.widths, block.shape[1:]))]
        out[tuple(inner)] = block
        reduction = getattr(np if isinstance(out, np.ndarray) else torch, self.reduction)
        for axis in (axis for axis, own in enumerate(self.widths, 1) if any(own)):
            earlier, later = [slice(None)] * axis, inner[axis + 1 :]
            extremes = reduction(out[(*earlier, inner[axis], *later)], axis=axis, keepdims=True)
            for side in (slice(None, inner[axis].start), slice(inner[axis].stop, None)):
                out[(*earlier, side, *later)] = extremes


@dataclass(frozen=True, kw_only=True)
class Squeeze(KeyedOp):
    """The op of `SqueezeDimd`."""

    dimension: int  # which counts the channels too
    updates_affine: bool
    kind = Kind.MOVE
    is_affine = False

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
