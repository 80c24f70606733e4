"""Steps that give each voxel from itself and its place: noise, a bias field and holes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import monai.transforms as mt
import numpy as np
import torch

from .._core.arrays import numpy_if_on_host
from .._core.buffers import new_like
from .._core.checks import require
from ..arrays.actions import Effect
from ..arrays.views import Block, Input, Pass, Turn, whole
from ..geometry.grid import Shape, resolve_size
from ..geometry.plan import Window, all_channels
from ..kernels.operations import combine, measured, normal, uniform
from ..kernels.tasks import BIAS, FILL, LOW, NOISE, PLUS, SPREAD, counted
from .op import ArraySpecs, Effects, Generators, KeyedOp, Kind, Range, Size, first_of, for_all
from .registry import KEYS, NOT_FLOAT32, ReadContext, folds, is_float32, numbers


@dataclass(frozen=True)
class AddField(Pass):
    """Adds a `field` of the shape of its input."""

    field: np.ndarray

    def run(self, given: Input, window: Window, out: torch.Tensor | None) -> Block:
        combine(PLUS, out := given.floats(window, out), source=self.field[all_channels(window)])
        return Block(out)

    def turned(self, turn: Turn, size: Shape) -> Pass:
        field = self.field.transpose(0, *[axis + 1 for axis in turn.axes])
        return AddField(field[all_channels(slice(None, None, -1 if flipped else 1) for flipped in turn.flipped)])


@dataclass(frozen=True)
class AddCountedNoise(Pass):
    """Adds normal noise that is a hash of `keys` and of each voxel's place, so that any window can be made alone."""

    keys: np.ndarray
    mean: float
    deviation: float

    def run(self, given: Input, window: Window, out: torch.Tensor | None) -> Block:
        numbers = counted(window, given.size, self.keys, self.mean, self.deviation)
        combine(NOISE, out := given.floats(window, out), *numbers)
        return Block(out)


@dataclass(frozen=True, kw_only=True)
class Noise(KeyedOp):
    """The op of `RandGaussianNoised`. If it `is_counted`, the values are those of `fast_noise` and not MONAI's."""

    mean: float
    deviation: float
    draws_deviation: bool
    is_counted: bool = False  # a function of the voxel, and not NumPy's stream
    kind = Kind.POINT

    def draw(self, generators: Generators, specs: ArraySpecs) -> Effects:
        if not self.fires_inside(generators, bool(specs)):
            return {}
        deviation, first = (
            generators[1].uniform(0, self.deviation) if self.draws_deviation else self.deviation,
            first_of(specs),
        )
        if self.is_counted:
            return for_all(
                specs, AddCountedNoise(generators[1].randint(2**32, size=2, dtype=np.uint32), self.mean, deviation)
            )
        return for_all(specs, AddField(normal(generators[1], self.mean, deviation, (first.channels, *first.size))))

    def obstacle(self, specs: ArraySpecs) -> str | None:
        return "its keys differ in shape" if len({(spec.channels, spec.size) for spec in specs.values()}) > 1 else None

    @property
    def has_faster_noise(self) -> bool:
        return not self.is_counted

    def whole_volume_work(self) -> str | None:
        return None if self.is_counted else "without fast_noise=True, it draws a number for each voxel of its input"


@dataclass(frozen=True)
class MultiplyByBias(Pass):
    """Multiplies by the exponential of a Legendre polynomial with these `coefficients`."""

    coefficients: np.ndarray  # of a Legendre series on each axis, whose sum is the logarithm of the bias

    def run(self, given: Input, window: Window, out: torch.Tensor | None) -> Block:
        out, degree = given.floats(window, out), len(self.coefficients) - 1
        *outer, inner = (
            np.polynomial.legendre.legvander(np.linspace(-1, 1, length)[axis], degree)
            for length, axis in zip(given.size, window)
        )
        rows = np.einsum("xi,yj,ijk->xyk" if len(outer) == 2 else "xi,ik->xk", *outer, self.coefficients)
        combine(BIAS, out, tables=[np.ascontiguousarray(own, np.float32) for own in (rows, inner.T)])
        return Block(out)


@dataclass(frozen=True, kw_only=True)
class BiasField(KeyedOp):
    """The op of `RandBiasFieldd`."""

    degree: int
    coefficients: Range
    kind = Kind.POINT

    def draw(self, generators: Generators, specs: ArraySpecs) -> Effects:
        if not self.fires_inside(generators, bool(specs)):
            return {}
        rank = len(first_of(specs).size)
        degrees = np.indices((self.degree + 1,) * rank)
        used = degrees[0] >= degrees[1] if rank == 2 else degrees.sum(axis=0) <= self.degree
        coefficients = np.zeros(used.shape)
        coefficients[used] = generators[1].uniform(*self.coefficients, used.sum())
        return for_all(specs, MultiplyByBias(coefficients))


@dataclass(frozen=True)
class FillHoles(Pass):
    """The holes, or all but the holes, get the `value`, or else lie `shares` of the way through a range of values."""

    holes: Sequence[Window]
    keeps_holes: bool
    value: float | Range | None
    shares: Sequence[np.ndarray]
    needs_whole_input = True

    def run(self, given: Input, window: Window, out: torch.Tensor | None) -> Block:
        if self.keeps_holes:
            block = numpy_if_on_host(given.values(window))
            out = new_like(block, block.shape, torch.float32) if out is None else out
        else:
            block = numpy_if_on_host(out := given.floats(window, out))
        values = numpy_if_on_host(out)
        filled = [values[all_channels(hole)] for hole in ([window] if self.keeps_holes else self.holes)]
        if isinstance(self.value, (int, float)):
            for hole in filled:
                combine(FILL, hole, self.value)
        else:
            ends = self.value or measured(block, moments=False).T[LOW:]
            for hole, shares in zip(filled, self.shares):
                combine(SPREAD, hole, *ends, source=shares)
        for kept in map(all_channels, self.holes if self.keeps_holes else ()):
            combine(SPREAD, values[kept], 0, 1, source=block[kept])
        return Block(out)


@dataclass(frozen=True, kw_only=True)
class Dropout(KeyedOp):
    """The op of `RandCoarseDropoutd`."""

    counts: tuple[int, int | None]
    sizes: tuple[Size, Size]  # in both, the second is the most, or None
    keeps_holes: bool
    value: float | Range | None
    kind = Kind.STATISTIC
    needs_float32 = True

    def draw(self, generators: Generators, specs: ArraySpecs) -> Effects:
        if not self.fires_inside(generators, bool(specs)):
            return {}
        random, shape, holes = generators[1], first_of(specs).size, []
        size = resolve_size(self.sizes[0], shape, "input")
        most = None if self.sizes[1] is None else resolve_size(self.sizes[1], shape, "input")
        for _ in range(
            self.counts[0] if self.counts[1] is None else random.randint(self.counts[0], self.counts[1] + 1)
        ):
            if most is not None:  # in MONAI, each hole is at least as large as the one before
                size = tuple([random.randint(low, high + 1) for low, high in zip(size, most)])
            starts = [random.randint(0, length - own + 1) if length > own else 0 for length, own in zip(shape, size)]
            holes.append(tuple(slice(at, min(at + own, length)) for at, own, length in zip(starts, size, shape)))
        effects = {}
        for key, spec in specs.items():
            drawn = [] if isinstance(self.value, (int, float)) else [whole(shape)] if self.keeps_holes else holes
            shapes = [(spec.channels, *[axis.stop - axis.start for axis in hole]) for hole in drawn]
            ends = np.cumsum([0, *map(math.prod, shapes)]).tolist()
            flat = uniform(random, 0.0, 1.0, (ends[-1],))
            shares = [flat[low:high].reshape(own) for low, high, own in zip(ends, ends[1:], shapes)]
            effects[key] = Effect((FillHoles(holes, self.keeps_holes, self.value, shares),))
        return effects

    def obstacle(self, specs: ArraySpecs) -> str | None:
        return (
            "its keys differ in shape" if len({spec.size for spec in specs.values()}) > 1 else super().obstacle(specs)
        )


@folds(
    mt.RandGaussianNoised,
    examples={"noise": lambda _: mt.RandGaussianNoised("image", 0.7)},
    generators=("rand_gaussian_noise",),
)
def _read_noise(step: mt.RandGaussianNoised, context: ReadContext) -> Noise:
    inner = step.rand_gaussian_noise
    require(numbers(inner.mean, inner.std) and inner.std >= 0, "its mean or std is not a plain number")
    require(is_float32(inner.dtype), NOT_FLOAT32)
    given: Any = {"mean": inner.mean, "deviation": inner.std, "draws_deviation": inner.sample_std}
    return Noise(**context.basics(step), **given, is_counted=context.fast_noise)


@folds(
    mt.RandBiasFieldd,
    examples={"bias": lambda _: mt.RandBiasFieldd("image", prob=0.7)},
    generators=("rand_bias_field",),
)
def _read_bias_field(step: mt.RandBiasFieldd, context: ReadContext) -> BiasField:
    inner = step.rand_bias_field
    require(is_float32(inner.dtype), NOT_FLOAT32)
    return BiasField(**context.basics(step), degree=inner.degree, coefficients=inner.coeff_range)


@folds(
    mt.RandCoarseDropoutd,
    examples={
        "dropout": lambda _: mt.RandCoarseDropoutd("image", 2, 3, max_holes=4, max_spatial_size=4, prob=0.8),
        "kept holes": lambda _: mt.RandCoarseDropoutd(KEYS, 3, 4, False, 0.0, prob=0.8),
    },
    generators=("dropper",),
)
def _read_dropout(step: mt.RandCoarseDropoutd, context: ReadContext) -> Dropout:
    inner: Any = step.dropper
    value = inner.fill_value
    return Dropout(
        **context.basics(step),
        counts=(inner.holes, inner.max_holes),
        sizes=(inner.spatial_size, inner.max_spatial_size),
        keeps_holes=not inner.dropout_holes,
        value=float(value) if numbers(value) else value and tuple(value),
    )
