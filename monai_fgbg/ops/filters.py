"""Gaussian smoothing and sharpening, and the median. Before a crop, they cost the patch and a margin."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import monai.transforms as mt
import numpy as np
import torch

from .._core.arrays import numpy_if_on_host
from .._core.buffers import new_like
from .._core.checks import require
from ..arrays.actions import TO_FLOAT, Effect, Move
from ..arrays.padding import Padding
from ..arrays.views import Block, Input, Pass, Turn, View
from ..geometry.grid import Shape
from ..geometry.maps import shift_map
from ..geometry.plan import Window, all_channels
from ..kernels.job import BORDER
from ..kernels.operations import combine, median, smooth
from ..kernels.tasks import SHARPEN
from .op import ArraySpecs, Effects, Generators, KeyedOp, Kind, Range
from .registry import ReadContext, folds


def gaussian(sigma: float, truncated: float, approximation: str) -> np.ndarray:
    """The mass of a Gaussian in each voxel, or with "sampled" its density at the middle of each."""
    sigma = float(np.float32(sigma))
    reach = int(max(sigma * truncated, 0.5) + 0.5)
    if approximation == "sampled":
        return np.asarray(
            np.exp(-0.5 * (np.arange(-reach, reach + 1) / sigma) ** 2) / (math.tau**0.5 * sigma), np.float32
        )
    scale = 0.5**0.5 / abs(sigma) if sigma else math.inf
    return np.asarray(np.diff([math.erf((edge - 0.5) * scale) for edge in range(-reach, reach + 2)]) / 2, np.float32)


@dataclass(frozen=True)
class Blur(Pass):
    """A separable Gaussian filter.

    With a `sharpening`, it gives the input plus so many times what the blur takes away.
    """

    weights: Sequence[np.ndarray]
    sharpening: float | None = None

    def needs(self, window: Window, size: Shape) -> Window:
        return tuple(
            slice(max(axis.start - len(own) // 2, 0), min(axis.stop + len(own) // 2, length))
            for axis, own, length in zip(window, self.weights, size)
        )

    def run(self, given: Input, window: Window, out: torch.Tensor | None) -> Block:
        block = given.floats(needed := self.needs(window, given.size))
        out = out if out is not None and needed == window else new_like(block, block.shape, torch.float32)
        smooth(block, self.weights, out)
        if self.sharpening is not None:
            combine(SHARPEN, out, self.sharpening, source=block)
        inner = (slice(axis.start - wider.start, axis.stop - wider.start) for axis, wider in zip(window, needed))
        return Block(out if needed == window else numpy_if_on_host(out)[all_channels(inner)])

    def turned(self, turn: Turn, size: Shape) -> Pass:
        return Blur([self.weights[axis] for axis in turn.axes], self.sharpening)


@dataclass(frozen=True, kw_only=True)
class Smooth(KeyedOp):
    """The op of the Gaussian smoothing and sharpening steps.

    With `second_sigmas` it goes on to sharpen. Where one has no upper end, that is the first sigma of its axis.
    """

    sigmas: tuple[Range, ...]
    approximation: str
    second_sigmas: tuple[tuple[float, float | None], ...] = ()
    sharpenings: Range = (0, 0)
    kind = Kind.FILTER

    def draw(self, generators: Generators, specs: ArraySpecs) -> Effects:
        if not self.fires_inside(generators):
            return {}
        first = [generators[1].uniform(*own) for own in self.sigmas]
        second = [
            generators[1].uniform(low, own if high is None else high)
            for (low, high), own in zip(self.second_sigmas, first)
        ]
        blurs = [(first, None), *([(second, generators[1].uniform(*self.sharpenings))] if second else [])]
        weighted = [([gaussian(sigma, 4.0, self.approximation) for sigma in sigmas], more) for sigmas, more in blurs]
        return {
            key: Effect(tuple(Blur(weights[: len(spec.size)], more) for weights, more in weighted))
            for key, spec in specs.items()
        }


@dataclass(frozen=True)
class WindowMedian(Pass):
    """The median of each window with these `radii` that fits into the input."""

    radii: tuple[int, ...]

    def output_spec(self, given: View) -> tuple[int, Shape, torch.dtype]:
        return given.channels, tuple(length - 2 * own for length, own in zip(given.size, self.radii)), torch.float32

    def needs(self, window: Window, size: Shape) -> Window:
        return tuple(slice(axis.start, axis.stop + 2 * own) for axis, own in zip(window, self.radii))

    def run(self, given: Input, window: Window, out: torch.Tensor | None) -> Block:
        block = given.floats(self.needs(window, given.size))
        if out is None:
            out = new_like(block, (len(block), *[axis.stop - axis.start for axis in window]), torch.float32)
        median(block, math.prod(2 * own + 1 for own in self.radii) // 2, out)
        return Block(out)


@dataclass(frozen=True, kw_only=True)
class Median(KeyedOp):
    """The op of `MedianSmoothd`. It has one of `radii` for all axes, or one for each."""

    radii: int | tuple[int, ...]
    kind = Kind.FILTER

    def obstacle(self, specs: ArraySpecs) -> str | None:
        fits = isinstance(self.radii, int) or all(len(spec.size) == len(self.radii) for spec in specs.values())
        return None if fits else "it does not have one radius for each axis"

    def draw(self, generators: Generators, specs: ArraySpecs) -> Effects:
        effects = {}
        for key, spec in specs.items():
            radii = (self.radii,) * len(spec.size) if isinstance(self.radii, int) else self.radii
            larger = tuple(length + 2 * own for length, own in zip(spec.size, radii))
            padded = Move(shift_map([-own for own in radii]), larger, Padding(BORDER))
            effects[key] = Effect((TO_FLOAT, padded, WindowMedian(radii)))
        return effects


def _approximation(inner: Any) -> str:
    require(inner.approx.lower() in ("erf", "sampled"), "the kernels lack its approx; pass 'erf' or 'sampled'")
    return str(inner.approx.lower())


@folds(
    mt.RandGaussianSmoothd,
    examples={"smooth": lambda _: mt.RandGaussianSmoothd("image", prob=0.7)},
    generators=("rand_smooth",),
)
def _read_smooth(step: mt.RandGaussianSmoothd, context: ReadContext) -> Smooth:
    inner = step.rand_smooth
    sigmas = inner.sigma_x, inner.sigma_y, inner.sigma_z
    return Smooth(**context.basics(step), sigmas=sigmas, approximation=_approximation(inner))


@folds(
    mt.RandGaussianSharpend,
    examples={"sharpen": lambda _: mt.RandGaussianSharpend("image", alpha=(1, 3), prob=0.7)},
    generators=("rand_sharpen",),
)
def _read_sharpen(step: mt.RandGaussianSharpend, context: ReadContext) -> Smooth:
    inner = step.rand_sharpen
    second: Any = inner.sigma2_x, inner.sigma2_y, inner.sigma2_z
    return Smooth(
        **context.basics(step),
        sigmas=(inner.sigma1_x, inner.sigma1_y, inner.sigma1_z),
        second_sigmas=tuple(tuple(own) if isinstance(own, Iterable) else (own, None) for own in second),
        sharpenings=inner.alpha,
        approximation=_approximation(inner),
    )


@folds(mt.MedianSmoothd, examples={"median": lambda rank: mt.MedianSmoothd("image", (1, 2, 0)[:rank])})
def _read_median(step: mt.MedianSmoothd, context: ReadContext) -> Median:
    radius = step.converter.radius
    radii = tuple(radius) if isinstance(radius, Iterable) else (radius,)
    require(all(type(own) is int and own >= 0 for own in radii), "its radius is not whole numbers")
    return Median(**context.basics(step), radii=radius if isinstance(radius, int) else radii)
