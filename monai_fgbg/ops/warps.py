"""Affine warps and rotations. Each becomes a matrix, with the meaning that MONAI gives its parameters."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial, reduce
from typing import Any, NamedTuple

import monai.transforms as mt
import numpy as np
import torch
from monai.transforms.utils import create_rotate, create_scale, create_shear, create_translate
from monai.utils import ensure_tuple

from .._core.arrays import to_numpy
from .._core.checks import require
from .._core.limits import within_patch_limit
from ..arrays.actions import TO_FLOAT, Effect, Warp
from ..geometry.grid import Shape, resolve_size
from ..geometry.maps import about_centers, identity_map, with_rank
from ..kernels.job import SamplingGrid
from .op import ArraySpecs, Effects, Generators, KeyedOp, Kind, Mode, Size, first_of
from .registry import KEYS, MODES, ReadContext, folds
from .warp_options import Ranges, example_ranges, grid_sample_fields, modes_of, ranges_of


def result_size(spatial_size: Size, before: Shape) -> Shape:
    """The size that a step with this `spatial_size` gives an input of the size `before`."""
    return within_patch_limit(resolve_size(spatial_size, before, "input"), "spatial_size")


@dataclass(frozen=True, kw_only=True)
class WarpOp(KeyedOp):
    """The base of the ops that resample, with the mode of each key. Under `resample_once`, such an op `merges`."""

    modes: Mapping[Hashable, Mode] = field(repr=False)
    inexact: str | None = None  # why it cannot give MONAI's values, so that it serves only if it `merges`
    merges: bool = False
    scanned: frozenset[Hashable] = frozenset()  # the keys from which a later cropper draws, where every tie counts
    kind = Kind.WARP

    @property
    def key_modes(self) -> Mapping[Hashable, Mode]:
        return self.modes

    @property
    def can_merge(self) -> bool:
        return self.is_affine

    @property
    def is_merged(self) -> bool:
        return self.merges

    def merged(self) -> WarpOp | None:
        return (
            replace(self, merges=True) if all(mode.linear or not mode.blends for mode in self.modes.values()) else None
        )

    def why_inexact(self) -> str | None:
        return self.inexact

    def exact(self, step: Any) -> WarpOp:
        require(self.inexact is None, str(self.inexact))
        return replace(self, scanned=frozenset(self.keys))

    def before_a_scan_of(self, keys: frozenset[Hashable]) -> WarpOp:
        return self if self.merges else replace(self, scanned=keys)

    def merging(self, key: Hashable, matrix: np.ndarray | None, size: Shape) -> Effect:
        return Effect((Warp(matrix, size, self.modes[key].linear, self.modes[key].beyond, merges=True),), None, matrix)

    def unfired(self, specs: ArraySpecs) -> Effects:
        if self.merges:
            return {key: self.merging(key, None, spec.size) for key, spec in specs.items()}
        return self.skipped(specs, TO_FLOAT)

    def needs_sampling_grid(self, key: Hashable, matrix: np.ndarray, size: Shape) -> bool:
        """Whether float rounding decides more than a rare voxel: a whole plane may lie between two of the input."""
        if key in self.scanned or self.modes[key].linear:
            return key in self.scanned
        for *steps, start in matrix[:-1].tolist():
            moves = [abs(steps[axis]) * (count - 1) > 1e-6 for axis, count in enumerate(size)]
            step, count = (steps[moves.index(True)], size[moves.index(True)]) if any(moves) else (0, 1)
            if sum(moves) < 2 and (abs((start + step * np.arange(count)) % 1 - 0.5) < 1e-4).any():
                return True
        return False


class Parameters(NamedTuple):
    """The arguments from which MONAI's `AffineGrid` makes its matrix."""

    rotate: Sequence[float] | float | None = None
    shear: Sequence[float] | float | None = None
    translate: Sequence[float] | float | None = None
    scale: Sequence[float] | float | None = None
    rotate_order: str = "XYZ"

    def matrix(self, rank: int, by_torch: bool = False) -> np.ndarray:
        """`by_torch` gives MONAI's float32 to the last bit, and takes five times as long."""
        rotate = create_rotate if self.rotate_order == "XYZ" else partial(create_rotate, rotate_order=self.rotate_order)
        creators: list[Callable[..., Any]] = [rotate, create_shear, create_translate, create_scale]
        if by_torch:
            factors = [create(rank, own, backend="torch") for create, own in zip(creators, self) if own]
            return np.asarray(reduce(torch.matmul, factors, torch.eye(rank + 1)).numpy(), np.float64)
        # MONAI's functions take ten times as long as these, for the parameters that are drawn most.
        creators[0], creators[3] = _rotation if self.rotate_order == "XYZ" else rotate, _scaling
        matrix = identity_map(rank)
        for create, values in zip(creators, self):
            if values:
                matrix = matrix @ create(rank, values)
        return matrix.copy()


def _rotation(rank: int, angles: Sequence[float] | float) -> np.ndarray:
    """About each axis in turn; a picture has only one."""
    matrix, planes = identity_map(rank), [(0, 1)] if rank == 2 else [(1, 2), (2, 0), (0, 1)]
    for (one, other), angle in zip(planes, angles if isinstance(angles, list) else ensure_tuple(angles)):
        turn = identity_map(rank).copy()
        turn[one, one] = turn[other, other] = math.cos(angle)
        turn[one, other], turn[other, one] = -math.sin(angle), math.sin(angle)
        matrix = matrix @ turn
    return matrix


def _scaling(rank: int, factors: Sequence[float] | float) -> np.ndarray:
    given = (factors if isinstance(factors, list) else ensure_tuple(factors))[:rank]
    return np.diag([*given, *[1.0] * (rank + 1 - len(given))])


def draw_parameters(random: np.random.RandomState, ranges: Ranges) -> Parameters:
    """Random `Parameters` within `ranges`, drawn in MONAI's order."""
    drawn: list[list[float]] = [[], [], [], []]
    for values, own in zip(drawn, ranges):
        for low, high in own:
            values.append(low + (high - low) * random.random_sample())
    rotate, shear, translate, scale = drawn
    return Parameters(rotate, shear, translate, [factor + 1.0 for factor in scale])


@lru_cache(maxsize=256)
def centered_scaling(before: Shape) -> np.ndarray:
    """The scaling of coordinates that MONAI's affine warps imply.

    MONAI scales coordinates as if each axis had two voxels at least, so along one of a single voxel they halve.
    """
    return np.diag([*(min(length, 2) / 2 for length in before), 1])


def on_centered_grids(op: WarpOp, key: Hashable, matrix: np.ndarray, before: Shape, size: Shape) -> Warp:
    """The warp that MONAI makes of a `matrix` on coordinates that are zero in the middle of each grid."""
    mode = op.modes[key]
    of_voxels = about_centers(centered_scaling(before) @ matrix, before, size)
    if not op.needs_sampling_grid(key, of_voxels, size):
        return Warp(of_voxels, size, mode.linear, mode.beyond)
    ticks = tuple(np.arange(length, dtype=np.float32) - np.float32((length - 1) / 2) for length in size)
    is_float32, scales = mode.dtype is torch.float32, np.array([2 / max(length, 2) for length in before])
    scales = scales.astype(np.float32).astype(np.float64) if is_float32 else scales
    weights, order = matrix[:-1].astype(np.float32), tuple(range(len(size)))
    grid = SamplingGrid(identity_map(len(size)), ticks, order, weights, scales, is_float32, False)
    return Warp(of_voxels, size, mode.linear, mode.beyond, path=grid)


@dataclass(frozen=True, kw_only=True)
class Affine(WarpOp):
    """The op of `Affined` and `RandAffined`."""

    size: Size
    ranges: Ranges = ()
    fixed: Parameters | np.ndarray | None = None

    @property
    def gives_patches(self) -> bool:
        return self.prob is not None and self.size is not None

    def draw(self, generators: Generators, specs: ArraySpecs) -> Effects:
        if not specs:
            return {}
        first = first_of(specs).size
        size, fires, given = result_size(self.size, first), self.fires(generators), self.fixed
        if given is None:
            self._skip_unused_draws(generators, 1)
            given = draw_parameters(generators[2], self.ranges) if fires else Parameters()
            if not fires and size == first:
                return self.unfired(specs)
            self._skip_unused_draws(generators, len(specs))
        matrix = (
            given.matrix(len(size), bool(self.scanned))
            if isinstance(given, Parameters)
            else with_rank(given, len(size))
        )
        effects, noted = {}, matrix.astype(np.float32)
        for key, spec in specs.items():
            if self.merges or self.prob is None:
                size = result_size(self.size, spec.size)
            if self.merges:
                effects[key] = self.merging(key, about_centers(with_rank(matrix, len(size)), spec.size, size), size)
                continue
            mode = self.modes[key]
            info = {"affine": torch.from_numpy(noted.copy()) if fires else torch.eye(4, dtype=torch.float64)}
            rest = {"mode": mode.name, "padding_mode": mode.padding, "do_resampling": True, "align_corners": False}
            warp = on_centered_grids(self, key, noted.astype(np.float64), spec.size, size)
            effects[key] = Effect((warp,), self.record(spec.size, info | rest), about_centers(noted, spec.size, size))
        return effects

    def _skip_unused_draws(self, generators: Generators, times: int) -> None:
        generators[1].random_sample(times)
        generators[2].random_sample(times * sum(map(len, self.ranges)))


@folds(
    mt.RandAffined,
    examples={
        "affine": lambda rank: mt.RandAffined(KEYS, prob=0.7, mode=MODES, shear_range=(0.1,), **example_ranges(rank)),
        "affine to a size": lambda rank: mt.RandAffined(
            KEYS, (7,) * rank, 1, mode=MODES, padding_mode="zeros", **example_ranges(rank)
        ),
        "cached affine": lambda rank: mt.RandAffined(
            KEYS, (6,) * rank, 1, mode=MODES, padding_mode="border", cache_grid=True, **example_ranges(rank)
        ),
    },
    generators=("rand_affine", "rand_affine.rand_affine_grid"),
)
def _read_random_affine(step: mt.RandAffined, context: ReadContext) -> Affine:
    inner = step.rand_affine
    fields = grid_sample_fields(modes_of(step, dtype=inner.resampler.dtype), inner.resampler.device)
    ranges = ranges_of(inner.rand_affine_grid)
    return Affine(**context.basics(step, step, inner), **fields, size=inner.spatial_size, ranges=ranges)


@folds(
    mt.Affined,
    examples={
        "fixed affine": lambda rank: mt.Affined(KEYS, 0.3, scale_params=(1.13,) * rank, mode=MODES),
        "whole steps": lambda _: mt.Affined(KEYS, translate_params=(2, -1), mode=MODES, padding_mode="zeros"),
    },
)
def _read_affine(step: Any, context: ReadContext) -> Affine:
    inner, grid = step.affine, step.affine.affine_grid
    require(not grid.align_corners, "the kernels lack its align_corners; leave that out")
    fields = grid_sample_fields(modes_of(step, dtype=inner.resampler.dtype), inner.resampler.device)
    if grid.dtype is not torch.float32:
        fields["inexact"] = "its dtype is not float32"
    parameters = grid.rotate_params, grid.shear_params, grid.translate_params, grid.scale_params
    fixed: Any = Parameters(*parameters, getattr(grid, "rotate_order", "XYZ"))
    if grid.affine is not None:
        fixed = np.asarray(to_numpy(torch.as_tensor(grid.affine)), float)
    return Affine(**context.basics(step, inner), **fields, size=inner.spatial_size, fixed=fixed)
