"""Elastic deformations: an affine warp whose coordinates are bent by a smooth random field."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import monai.transforms as mt
import numpy as np
import torch
from monai.utils import fall_back_tuple
from torch.nn.functional import interpolate

from .._core.limits import within_patch_limit
from ..arrays.actions import TO_FLOAT, Effect, Warp
from ..arrays.views import Turn, plain_view
from ..geometry.grid import Shape
from ..geometry.maps import about_centers, identity_map
from ..kernels.job import Displacement
from ..kernels.operations import normal, uniform
from .filters import Blur, gaussian
from .moves import middle
from .op import ArraySpecs, Effects, Generators, Range, Size, first_of
from .registry import KEYS, MODES, ReadContext, folds
from .warp_options import Ranges, example_ranges, grid_sample_fields, modes_of, ranges_of
from .warps import WarpOp, centered_scaling, draw_parameters, on_centered_grids, result_size

_MOST_DEVIATIONS = 8.5  # a weighted sum of uniform noise lies beyond these with a chance below 1e-15


@dataclass(frozen=True)
class _SharedBlur(Blur):
    """A smoothed field that is made once, by the first of the keys and patches that needs it."""

    needs_whole_input = True

    def turned(self, turn: Turn, size: Shape) -> None:  # type: ignore[override]
        return None


@dataclass(frozen=True, kw_only=True)
class Elastic(WarpOp):
    """The base of the ops for random elastic deformation.

    As in MONAI, it leaves no record and does not change the affine, unless it `merges`.
    """

    size: Size
    ranges: Ranges
    magnitudes: Range
    rank: int
    is_affine = False

    def obstacle(self, specs: ArraySpecs) -> str | None:
        fits = all(len(spec.size) == self.rank for spec in specs.values())
        return None if fits else f"its input does not have {self.rank} spatial axes"

    def whole_volume_work(self) -> str:
        return "it draws a field of the size of its input"

    def draw(self, generators: Generators, specs: ArraySpecs) -> Effects:
        if not specs:
            return {}
        fires, _ = self.fires(generators), generators[1].random_sample()
        return self.bent(generators, specs, result_size(self.size, first_of(specs).size), fires)

    def bent(self, generators: Generators, specs: ArraySpecs, size: Shape, fires: bool) -> Effects:
        """The rest of the draw, which MONAI begins even for a step that does not fire."""
        raise NotImplementedError

    def effects(self, specs: ArraySpecs, size: Shape, matrix: np.ndarray, displacement: Displacement | None) -> Effects:
        effects = {}
        for key, spec in specs.items():
            mode, scaling = self.modes[key], identity_map(self.rank) if self.merges else centered_scaling(spec.size)
            if self.merges or displacement:
                of_voxels = about_centers(scaling @ matrix, spec.size, size)
                path = displacement and displacement._replace(pull=scaling[:-1, :-1] @ displacement.pull)
                warp = Warp(of_voxels, size, mode.linear, mode.beyond, self.merges, path)
                effects[key] = Effect((warp,), None, of_voxels if self.merges else None)
            elif size != spec.size or (key in self.scanned and mode.linear):  # MONAI's rounding lifts zeros
                effects[key] = Effect((on_centered_grids(self, key, matrix, spec.size, size),))
            else:
                effects[key] = Effect((TO_FLOAT,))
        return effects

    def only_resized(self, specs: ArraySpecs, size: Shape) -> Effects:
        return self.effects(specs, size, identity_map(self.rank), None)


@dataclass(frozen=True, kw_only=True)
class SmoothedElastic(Elastic):
    """The op of `Rand3DElasticd`, whose field is smoothed noise."""

    sigmas: Range

    def bent(self, generators: Generators, specs: ArraySpecs, size: Shape, fires: bool) -> Effects:
        offsets = uniform(generators[1], -1.0, 1.0, (3, *size), keep=fires)
        magnitude, sigma = generators[1].uniform(*self.magnitudes), generators[1].uniform(*self.sigmas)
        draw_parameters(generators[2], self.ranges)  # MONAI drops the first
        if not fires:
            return self.only_resized(specs, size)
        matrix = draw_parameters(generators[2], self.ranges).matrix(3)
        weights = gaussian(sigma, 3.0, "erf")
        field = plain_view(offsets).then(_SharedBlur([weights] * 3))
        largest = min(1.0, _MOST_DEVIATIONS * math.sqrt(float(weights @ weights) ** 3 / 3))
        return self.effects(
            specs, size, matrix, Displacement(identity_map(3), matrix[:-1, :-1] * magnitude, field, largest)
        )


@dataclass(frozen=True, kw_only=True)
class SplineElastic(Elastic):
    """The op of `Rand2DElasticd`, whose field is a bicubic surface through control points that lie `spacing` apart."""

    spacing: tuple[float, ...]

    def bent(self, generators: Generators, specs: ArraySpecs, size: Shape, fires: bool) -> Effects:
        normal(generators[3], 0.0, 1.0, (2, *size)), generators[3].random_sample()  # MONAI drops these
        draw_parameters(generators[2], self.ranges)
        if not fires:
            return self.only_resized(specs, size)
        counts = [
            2 * math.ceil((length - 1) / (2 * step) + (0 if length % 2 else 0.5)) + 2 + length % 2
            for length, step in zip(size, self.spacing)
        ]
        within_patch_limit(tuple(counts), "spacing")
        offsets = generators[3].normal(size=(2, *counts)).astype(np.float32) * generators[3].uniform(*self.magnitudes)
        matrix = draw_parameters(generators[2], self.ranges).matrix(2)
        controls = torch.from_numpy(_centered(counts) * np.reshape(self.spacing, (2, 1, 1)) + offsets).float()
        fine = [math.floor(count * step) for count, step in zip(counts, self.spacing)]
        places = interpolate(controls[None], fine, mode="bicubic", align_corners=False)[0].numpy()
        field = places[(slice(None), *middle(size, tuple(fine)))] - _centered(size)
        displacement = Displacement(
            identity_map(2), matrix[:-1, :-1].copy(), plain_view(field), float(np.abs(field).max())
        )
        return self.effects(specs, size, matrix, displacement)


def _centered(size: Shape | list[int]) -> np.ndarray:
    return np.asarray(np.indices(size) - (np.reshape(size, (-1, 1, 1)) - 1) / 2, np.float32)


def _elastic(step: Any, inner: Any, context: ReadContext) -> dict[str, Any]:
    # The step notes the device of its first input there, so only another one than the CPU can have been asked for.
    fields = grid_sample_fields(modes_of(step, dtype=inner.resampler.dtype), inner.device)
    return context.basics(step) | fields | {"size": inner.spatial_size, "ranges": ranges_of(inner.rand_affine_grid)}


def _example(rank: int, **options: Any) -> Any:
    if rank == 2:
        return mt.Rand2DElasticd(KEYS, 4, (0.2, 0.5), mode=MODES, **options)
    return mt.Rand3DElasticd(KEYS, (1, 2), (5, 20), mode=MODES, **options)


@folds(
    mt.Rand3DElasticd,
    examples={
        "elastic": lambda rank: _example(rank, prob=0.8, **example_ranges(rank)),
        "elastic alone": lambda rank: _example(rank, prob=1),
    },
    generators=("rand_3d_elastic", "rand_3d_elastic.rand_affine_grid"),
)
def _read_elastic_3d(step: mt.Rand3DElasticd, context: ReadContext) -> SmoothedElastic:
    inner = step.rand_3d_elastic
    fields = _elastic(step, inner, context)
    return SmoothedElastic(**fields, rank=3, magnitudes=inner.magnitude_range, sigmas=inner.sigma_range)


@folds(
    mt.Rand2DElasticd,
    examples={
        "elastic to a size": lambda rank: _example(
            rank, spatial_size=(7,) * rank, prob=1 if rank == 2 else 0.6, padding_mode="zeros"
        )
    },
    generators=("rand_2d_elastic", "rand_2d_elastic.rand_affine_grid", "rand_2d_elastic.deform_grid"),
)
def _read_elastic_2d(step: mt.Rand2DElasticd, context: ReadContext) -> SplineElastic:
    inner = step.rand_2d_elastic
    grid, fields = inner.deform_grid, _elastic(step, inner, context)
    spacing = fall_back_tuple(grid.spacing, (1.0, 1.0))
    return SplineElastic(**fields, rank=2, magnitudes=grid.magnitude, spacing=spacing)
