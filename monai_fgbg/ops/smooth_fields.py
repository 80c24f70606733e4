"""The steps that draw a coarse field and enlarge it, as an exponent, a factor or a displacement for each voxel."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import monai.transforms as mt
import numpy as np
import torch

from .._core.buffers import new_like
from .._core.checks import require
from ..arrays.actions import Cast, Effect, Warp
from ..arrays.views import Block, Input, Pass, View, plain_view, whole
from ..geometry.grid import Shape
from ..geometry.maps import identity_map
from ..geometry.plan import Window
from ..kernels.job import Displacement
from ..kernels.operations import call, resize
from .op import ArraySpecs, Effects, Generators, KeyedOp, Kind, Mode, Range, TestInput
from .registry import HAS_DEVICE, KEYS, MODES, ReadContext, folds, linear_mode
from .resizing import resampling


@dataclass(frozen=True, kw_only=True)
class SmoothFieldOp(KeyedOp):
    """Draws `values` on a grid of `coarse_size`, with a `pad` of `pad_value` around it, for a field of `size`."""

    size: Shape
    coarse_size: Shape
    pad: int
    pad_value: float
    values: Range
    field_modes: Mapping[Hashable, Mode] = field(repr=False)

    def coarse_field(self, generators: Generators, channels: int) -> np.ndarray:
        generators[1].random_sample()  # the inner step always fires
        drawn = generators[2].uniform(*self.values, (channels, *self.coarse_size)).astype(np.float32)
        return np.pad(drawn, [(0, 0), *[(self.pad, self.pad)] * len(self.size)], constant_values=self.pad_value)

    def whole_volume_work(self) -> str:
        return "it makes a field of the size of its input"

    def test_input(self, key: Hashable, shape: Shape) -> TestInput:
        return TestInput(self.size)


def _enlarge(coarse: np.ndarray, mode: Mode, out: torch.Tensor) -> torch.Tensor:
    """The field has the minimum and the maximum of the coarse one."""
    steps = resampling(coarse.shape[1:], tuple(out.shape[1:]), mode)
    resize(coarse, steps.taps, steps.mode, out)
    call(partial(_stretch, coarse.min().item(), (coarse.max() - coarse.min()).item()), out)
    return out


def _stretch(start: float, span: float, values: Any) -> None:
    low, high = values.min(), values.max()
    values -= low
    values /= high - low
    values *= span
    values += start


@dataclass(frozen=True, kw_only=True)
class AdjustByField(SmoothFieldOp):
    """The op of `RandSmoothFieldAdjustContrastd` if the field `is_exponent`, and else of `...AdjustIntensityd`."""

    is_exponent: bool
    kind = Kind.STATISTIC
    needs_float32 = True

    def draw(self, generators: Generators, specs: ArraySpecs) -> Effects:
        if not (fires := self.fires(generators)) and self.is_exponent:
            return {}
        coarse = self.coarse_field(generators, 1)  # MONAI draws factors even if the step does not fire
        return {key: Effect((_Adjusted(coarse, self.field_modes[key], self.is_exponent),)) for key in specs if fires}

    def obstacle(self, specs: ArraySpecs) -> str | None:
        fits = all(spec.size == self.size for spec in specs.values())
        return super().obstacle(specs) if fits else "its spatial_size is not that of its input"


@dataclass(frozen=True)
class _Adjusted(Pass):
    """Multiplies by the enlarged `coarse` field, or raises to it."""

    coarse: np.ndarray
    mode: Mode
    is_exponent: bool
    needs_whole_input = True

    def run(self, given: Input, window: Window, out: torch.Tensor | None) -> Block:
        out = given.floats(window, out)
        fine = _enlarge(self.coarse, self.mode, new_like(out, (1, *given.size), torch.float32))
        call(_raise_to if self.is_exponent else _multiply_by, out, fine)
        return Block(out)


def _multiply_by(values: Any, factors: Any) -> None:
    values *= factors


def _raise_to(values: Any, exponents: Any) -> None:
    low, span = values.min(), values.max() - values.min()
    values -= low
    values /= span + 1e-10
    values **= exponents
    values *= span
    values += low


@dataclass(frozen=True, kw_only=True)
class DeformByField(SmoothFieldOp):
    """The op of `RandSmoothDeformd`, whose field is added to a grid from -1 to 1. It leaves the affine as it is."""

    modes: Mapping[Hashable, Mode] = field(repr=False)
    is_scanned: bool = False
    kind = Kind.WARP
    is_affine = False

    @property
    def key_modes(self) -> Mapping[Hashable, Mode]:
        return self.modes

    def before_a_scan_of(self, keys: frozenset[Hashable]) -> DeformByField:
        return replace(self, is_scanned=True)

    def obstacle(self, specs: ArraySpecs) -> str | None:
        if self.is_scanned:
            return "a later cropper draws from its result, where one voxel that rounds otherwise moves every center"
        if any(len(spec.size) != len(self.size) for spec in specs.values()):
            return f"its input does not have {len(self.size)} spatial axes"
        blends_integers = any(self.modes[key].linear and not own.dtype.is_floating_point for key, own in specs.items())
        return "it interpolates integers; cast them to float32 first" if blends_integers else None

    def draw(self, generators: Generators, specs: ArraySpecs) -> Effects:
        fires, rank = self.fires(generators), len(self.size)
        coarse, effects = self.coarse_field(generators, rank), {}  # MONAI draws it even if the step does not fire
        fields = {own: plain_view(coarse).then(_Enlarged(coarse, own, self.size)) for own in self.field_modes.values()}
        for key, spec in specs.items() if fires else ():
            mode = self.modes[key]
            spans = np.array(spec.size, np.float64) - bool(mode.align_corners)
            matrix = np.diag([*spans / np.maximum(np.array(self.size) - 1, 1), 1])
            matrix[:-1, -1] = 0 if mode.align_corners else -0.5
            path = Displacement(
                identity_map(rank), np.diag(spans / 2), fields[self.field_modes[key]], abs(coarse).max()
            )
            effects[key] = Effect((Warp(matrix, self.size, mode.linear, mode.beyond, False, path), Cast(spec.dtype)))
        return effects


@dataclass(frozen=True)
class _Enlarged(Pass):
    """The field of `size` for its `coarse` input, which is made once for all keys."""

    coarse: np.ndarray
    mode: Mode
    size: Shape
    needs_whole_input = True

    def output_spec(self, given: View) -> tuple[int, Shape, torch.dtype]:
        return given.channels, self.size, torch.float32

    def run(self, given: Input, window: Window, out: torch.Tensor | None) -> Block:
        out = new_like(given.floats(whole(given.size)), (len(self.coarse), *self.size), torch.float32)
        return Block(_enlarge(self.coarse, self.mode, out))


def _field(step: Any, context: ReadContext, modes: Sequence[Any]) -> dict[str, Any]:
    inner = step.trans.sfield
    require(inner.spatial_size is not None and len(inner.spatial_size) in (2, 3), "it has no spatial_size in 2D or 3D")
    require(inner.field.is_cpu, HAS_DEVICE)
    linear = "bilinear" if len(inner.spatial_size) == 2 else "trilinear"
    known = (linear,) if inner.align_corners is not None else (linear, "area", "nearest", "nearest-exact")
    require(all(str(mode) in known for mode in modes), "the kernels lack the mode of its field")
    for old, new, zoom in zip(inner.total_rand_size, inner.spatial_size, inner.spatial_zoom):
        # MONAI gives torch a factor and not a size.
        is_same = math.floor(old * zoom) == new and np.float32(1 / zoom) == np.float32(old) / np.float32(new)
        require(is_same, "its spatial_size over its rand_size rounds badly; change one of them")
    return context.basics(step) | {
        "size": tuple(inner.spatial_size),
        "coarse_size": tuple(inner.rand_size),
        "pad": inner.pad,
        "pad_value": inner.field.ravel()[0].item(),
        "values": (inner.low, inner.high),
        "field_modes": {key: Mode(mode, align_corners=inner.align_corners) for key, mode in zip(step.keys, modes)},
    }


def _example(kind: Any, keys: Any, rank: int, **options: Any) -> mt.Compose:
    """A smooth field is made for one size, so a step before it gives that."""
    size = (9, 12, 7)[:rank]
    return mt.Compose([mt.ResizeWithPadOrCropd(KEYS, size), kind(keys, size, (3, 2, 4)[:rank], prob=0.8, **options)])


@folds(
    mt.RandSmoothFieldAdjustContrastd,
    mt.RandSmoothFieldAdjustIntensityd,
    examples={
        "field of exponents": lambda rank: _example(
            mt.RandSmoothFieldAdjustContrastd, "image", rank, gamma=(1, 3), pad=1
        ),
        "field of factors": lambda rank: _example(
            mt.RandSmoothFieldAdjustIntensityd, "image", rank, mode=linear_mode(rank)
        ),
    },
    generators=("trans", "trans.sfield"),
)
def _read_adjust(step: Any, context: ReadContext) -> AdjustByField:
    is_exponent = isinstance(step, mt.RandSmoothFieldAdjustContrastd)
    return AdjustByField(**_field(step, context, step.mode), is_exponent=is_exponent)


@folds(
    mt.RandSmoothDeformd,
    examples={
        "smooth deformation": lambda rank: _example(
            mt.RandSmoothDeformd, KEYS, rank, field_mode=linear_mode(rank), def_range=0.3, grid_mode=MODES
        )
    },
    generators=("trans", "trans.sfield"),
)
def _read_deform(step: mt.RandSmoothDeformd, context: ReadContext) -> DeformByField:
    inner = step.trans
    require({*map(str, step.grid_mode)} <= {"bilinear", "nearest"}, "its grid_mode is neither bilinear nor nearest")
    require(inner.grid_dtype is torch.float32, "its grid_dtype is not float32")
    modes = (Mode(own, inner.grid_padding_mode, inner.grid_align_corners) for own in step.grid_mode)
    return DeformByField(**_field(step, context, step.field_mode), modes=dict(zip(step.keys, modes)))
