"""Resampling with torch's own rounding, which decides ties. See `kernels.grid_sample` for why that matters."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from .._core.arrays import torch_dtype
from .._core.buffers import new_like
from ..geometry.grid import Shape
from ..geometry.plan import Window
from ..kernels.coded import Coded, decoded
from ..kernels.grid_sample import Sampling, picked, resampled
from ..kernels.job import AREA, LINEAR, NEAREST, Taps, linear_taps
from ..kernels.operations import computed, resize
from ..kernels.transfers import is_on_host
from .values import view_of_coded
from .views import Block, Input, Pass, Turn, View, plain_view, whole
from .volumes import coded_of


@dataclass(frozen=True)
class Resample(Pass):
    """Resizes each axis by its `taps`, as torch's `interpolate` does."""

    taps: tuple[Taps, ...]
    mode: int

    @property
    def only_picks(self) -> bool:
        return self.mode == NEAREST

    def output_spec(self, given: View) -> tuple[int, Shape, torch.dtype]:
        return given.channels, tuple(len(own.low) for own in self.taps), torch.float32

    def needs(self, window: Window, size: Shape) -> Window:
        return tuple(
            slice(int(own.low[axis].min()), int(own.high[axis].max()) + 1) for own, axis in zip(self.taps, window)
        )

    def run(self, given: Input, window: Window, out: torch.Tensor | None) -> Block:
        block = given.values(needed := self.needs(window, given.size))
        taps = [
            Taps(own.low[axis] - first.start, own.high[axis] - first.start, own.share[axis])
            for own, axis, first in zip(self.taps, window, needed)
        ]
        if out is None:
            dtype = torch_dtype(block.dtype) if self.mode == NEAREST and is_on_host(block) else torch.float32
            out = new_like(block, (len(block), *[len(own.low) for own in taps]), dtype)
        resize(block, taps, self.mode, out)
        return Block(out)

    def turned(self, turn: Turn, size: Shape) -> Pass:
        taps = []
        for axis, flipped in zip(*turn):
            low, high, share = own = self.taps[axis]
            last = size[axis] - 1
            high = np.where(share == 0, low, high) if self.mode == LINEAR else high  # so that a share of 0 stays exact
            taps.append(Taps((last - high)[::-1], (last - low)[::-1], (1 - share)[::-1]) if flipped else own)
        return Resample(tuple(taps), self.mode)


@lru_cache(maxsize=1024)
def _taps(before: int, length: int, name: str, align_corners: bool, is_float64: bool) -> Taps:
    """With torch's rounding, which picks the voxel where a coordinate is whole."""
    numbers, real = np.arange(length), np.float64 if is_float64 else np.float32
    if name == "area":
        return Taps(numbers * before // length, -(-(numbers + 1) * before // length) - 1, np.zeros(length, np.float32))
    step = real(before - 1) / real(max(length - 1, 1)) if align_corners else real(before) / real(length)
    if name.endswith("linear"):
        places = numbers * float(step) if align_corners else np.maximum((numbers + 0.5) * float(step) - 0.5, 0)
        return linear_taps(places.astype(real).clip(0, before - 1), before)
    places = ((numbers + 0.5 * (name == "nearest-exact")) * float(step)).astype(np.float32)
    low = np.minimum(places.astype(np.int64), before - 1)
    return Taps(low, low, np.zeros(length, np.float32))


def resizing(before: Shape, size: Shape, mode: str, align_corners: bool, is_float64: bool) -> Resample:
    """The pass that resizes an input of the size `before` to `size`, with these arguments of `interpolate`."""
    taps = tuple(_taps(*lengths, mode, align_corners, is_float64) for lengths in zip(before, size))
    return Resample(taps, LINEAR if mode.endswith("linear") else NEAREST if mode.startswith("nearest") else AREA)


@dataclass(frozen=True)
class Kept(Pass):
    """Gives its input as it is, and makes that only once for all windows that are read from it."""

    needs_whole_input = only_picks = True

    def output_spec(self, given: View) -> tuple[int, Shape, torch.dtype]:
        return given.channels, given.size, given.dtype

    def run(self, given: Input, window: Window, out: torch.Tensor | None) -> Block:
        return Block(given.values(window))


@dataclass(frozen=True, eq=False)
class Picked(Pass):
    """A `sampling` by nearest neighbor. Each window reads all of its input, which should be `Kept`."""

    sampling: Sampling

    only_picks = True

    def output_spec(self, given: View) -> tuple[int, Shape, torch.dtype]:
        return given.channels, self.sampling.size, given.dtype

    def needs(self, window: Window, size: Shape) -> Window:
        return whole(size)

    def run(self, given: Input, window: Window, out: torch.Tensor | None) -> Block:
        values = given.values(whole(given.size))
        shape = (len(values), *(axis.stop - axis.start for axis in window))
        return Block(computed(partial(picked, sampling=self.sampling, window=window), values, shape))


def grid_sampled(sampling: Sampling, view: View) -> View:
    """A `view` on the host after the `sampling`, which is done at once. This uses up its array."""
    return view_of_coded(resampled(coded_of(view), sampling))


def interpolated(size: Shape, mode: str, align_corners: bool | None, dtype: torch.dtype, view: View) -> View:
    """A `view` on the host after torch's `interpolate` in `dtype`, one channel at a time. This uses up its array."""
    coded = coded_of(view)
    if mode.startswith("nearest"):
        picks: Any = np.ix_(*(taps.low for taps in resizing(view.size, size, mode, False, dtype is torch.float64).taps))
        return view_of_coded(coded._replace(voxels=coded.voxels[(slice(None), *picks)]))
    out = np.empty((view.channels, *size), np.float32)
    for at, (voxels, table) in enumerate(map(coded.channel, range(view.channels))):
        channel = decoded(Coded(voxels[None], None if table is None else table[None])).reshape(1, 1, *view.size)
        out[at] = functional.interpolate(torch.from_numpy(channel).to(dtype), size, None, mode, align_corners)[0, 0]
    return plain_view(out)
