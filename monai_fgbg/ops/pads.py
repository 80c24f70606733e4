"""Pads, which join the copy of a patch unless they measure their input."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import monai.transforms as mt
import numpy as np
import torch
from monai.utils import ensure_tuple

from .._core.arrays import torch_dtype
from .._core.buffers import new_like
from .._core.checks import require
from .._core.limits import within_patch_limit
from ..arrays.actions import Effect, Move
from ..arrays.metadata import Record, TraceId, record_of
from ..arrays.padding import PADDINGS, Padding
from ..arrays.views import Block, Input, Pass, View, whole
from ..geometry.grid import Shape, resolve_size
from ..geometry.maps import shift_map
from ..geometry.plan import Window
from ..kernels.operations import call
from .moves import cropping, middle_of
from .op import ArraySpecs, Effects, Generators, KeyedOp, Kind, Size
from .registry import KEYS, ReadContext, folds, numbers

Widths = Sequence[tuple[int, int]]  # before and after each axis, that of the channels first


def padding(size: Shape, widths: Widths, mode: str, value: float, owner: str) -> tuple[Move, Record]:
    """The move that pads an input of `size` by `widths`, with what a pad notes in the trace."""
    padded = tuple(length + before + after for length, (before, after) in zip(size, widths[1:]))
    beyond = Padding(PADDINGS[mode], value, owner) if padded != size else None
    return Move(shift_map([-before for before, _ in widths[1:]]), padded, beyond), {"padded": widths, "mode": mode}


def fitting_info(
    trace_ids: Sequence[TraceId], size: Shape, crop: tuple[Move, Record], pad: tuple[Move, Record]
) -> Record:
    """What a crop and then a pad note, which have these two `trace_ids`."""
    return {
        "pad_info": record_of(trace_ids[1], crop[0].size, pad[1]),
        "crop_info": record_of(trace_ids[0], size, crop[1]),
    }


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

    @property
    def can_merge(self) -> bool:
        return self.size is not None and not self.crops_too and not self.whole_volume_work()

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
        crop = cropping(size, middle_of(self.size, size)) if self.crops_too else None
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


_PAD_MODES = {"constant", "edge", "replicate", "reflect", *EXTREMES}


@folds(
    mt.SpatialPadd,
    mt.BorderPadd,
    mt.DivisiblePadd,
    mt.ResizeWithPadOrCropd,
    examples={
        "pad or crop": lambda rank: mt.ResizeWithPadOrCropd(KEYS, (12, 4, 9)[:rank], ("edge", "constant")),
        "pad": lambda _: mt.SpatialPadd(KEYS, 11, value=3),
        "border": lambda _: mt.BorderPadd(KEYS, 1, "reflect"),
        "pad by extremes": lambda rank: mt.SpatialPadd(KEYS, (13, 4, 12)[:rank], mode=("minimum", "maximum")),
        "divisible": lambda _: mt.DivisiblePadd(KEYS, 4),
    },
)
def _read_pad(step: Any, context: ReadContext) -> Pad:
    fits = isinstance(step, mt.ResizeWithPadOrCropd)
    padder, modes = step.padder.padder if fits else step.padder, tuple(map(str, step.mode))
    is_valued = set(padder.kwargs) in ({"value"}, {"constant_values"} if type(step) is not mt.SpatialPadd else None)
    value = next(iter(padder.kwargs.values()), 0)
    require(
        set(modes) <= _PAD_MODES
        and (not padder.kwargs or (is_valued and set(modes) == {"constant"} and numbers(value))),
        "the kernels pad only with a constant `value`, 'edge', 'reflect', 'minimum' or 'maximum'",
    )
    extent: dict[str, Any] = {"size": getattr(padder, "spatial_size", None), "divisor": getattr(padder, "k", None)}
    if isinstance(step, mt.BorderPadd):
        widths = ensure_tuple(padder.spatial_border)
        require(all(isinstance(width, int) for width in widths), "its spatial_border is not whole numbers")
        extent = {"border": tuple(max(width, 0) for width in widths)}
    return Pad(
        **context.basics(step, step.padder),
        **extent,
        at_end=getattr(padder, "method", None) == "end",
        crops_too=fits,
        modes=modes,
        value=float(value),
        name=type(step).__name__,
        part_trace_ids=context.basics(step, step.padder.cropper, padder)["trace_ids"] if fits else (),
    )
