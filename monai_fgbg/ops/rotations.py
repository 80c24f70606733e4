"""Rotations about the center of a grid."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import monai.transforms as mt
import numpy as np
import torch
from monai.networks.utils import to_norm_affine
from monai.utils import ensure_tuple_rep

from ..arrays.actions import Effect, Warp
from ..geometry.grid import Shape
from ..geometry.maps import about_centers, identity_map, shift_map
from ..kernels.job import SamplingGrid
from .op import ArraySpecs, Effects, Generators, Range
from .registry import KEYS, MODES, ReadContext, folds
from .warp_options import grid_sample_fields, modes_of, with_defaults
from .warps import Parameters, WarpOp


@dataclass(frozen=True, kw_only=True)
class Rotate(WarpOp):
    """The op of `Rotated` and `RandRotated`."""

    keeps_size: bool
    ranges: tuple[Range, ...] = ()
    angles: Sequence[float] | float = ()
    rotate_order: str = "XYZ"

    is_traceable = True

    def draw(self, generators: Generators, specs: ArraySpecs) -> Effects:
        fires, drawn = self.fires(generators), None
        if self.prob is not None:
            generators[1].random_sample()
            drawn = [generators[1].uniform(*own) for own in self.ranges]
        if not fires:
            return self.unfired(specs)
        effects = {}
        for key, spec in specs.items():
            rank, mode = len(spec.size), self.modes[key]
            count = 1 if rank == 2 else 3
            angles = ensure_tuple_rep(self.angles, count) if drawn is None else drawn[:count]
            turn = Parameters(angles, rotate_order=self.rotate_order).matrix(rank)
            spans = np.abs(turn[:-1, :-1]) @ spec.size
            size = spec.size if self.keeps_size else tuple((spans + 0.5).astype(int).tolist())
            matrix = about_centers(turn, spec.size, size)
            if self.merges:
                effects[key] = self.merging(key, matrix, size)
                continue
            sampled = _on_aligned_corners(matrix, spec.size, size) if mode.align_corners else matrix
            is_rough = (mode.dtype or spec.dtype) is torch.float32 and self.needs_sampling_grid(key, sampled, size)
            grid = _sampling_grid_of(matrix, spec.size, size, bool(mode.align_corners)) if is_rough else None
            info = {"rot_mat": matrix.copy(), "padding_mode": mode.padding, **mode.noted(spec)}
            warp = Warp(sampled, size, mode.linear, mode.beyond, path=grid)
            effects[key] = Effect((warp,), self.record(spec.size, info), matrix)
        return effects


def _on_aligned_corners(matrix: np.ndarray, before: Shape, size: Shape) -> np.ndarray:
    """As MONAI samples an axis of one voxel: in the result that lies at one half, and in the input it is never left."""
    within = np.diag([*(float(length > 1) for length in before), 1])
    sampled: np.ndarray = within @ matrix @ shift_map([0.5 * (length == 1) for length in size])
    return sampled


def _sampling_grid_of(matrix: np.ndarray, before: Shape, size: Shape, align_corners: bool) -> SamplingGrid:
    """That of torch's `affine_grid`, which begins with the last axis."""
    weights = to_norm_affine(torch.from_numpy(matrix).float()[None], before, size, align_corners)[0, :-1].numpy()
    ends = [torch.linspace(-1, 1, length) if length > 1 else torch.zeros(1) for length in size]
    ticks = tuple((own if align_corners else own * (len(own) - 1) / len(own)).numpy() for own in ends)
    order = tuple(reversed(range(len(size))))
    return SamplingGrid(identity_map(len(size)), ticks, order, weights, np.ones(len(size)), True, align_corners)


@folds(
    mt.RandRotated,
    examples={
        "rotation": lambda _: mt.RandRotated(KEYS, 0.5, 0.3, 0.2, 0.7, mode=MODES),
        "growing rotation": lambda _: mt.RandRotated(
            KEYS, 0.5, prob=1, keep_size=False, mode=MODES, padding_mode="zeros", align_corners=True
        ),
    },
    generators=("rand_rotate",),
)
def _read_random_rotation(step: mt.RandRotated, context: ReadContext) -> Rotate:
    inner, fields = step.rand_rotate, grid_sample_fields(with_defaults(modes_of(step), step.rand_rotate))
    ranges: Any = inner.range_x, inner.range_y, inner.range_z
    return Rotate(**context.basics(step, step, inner, "Rotate"), **fields, keeps_size=inner.keep_size, ranges=ranges)


@folds(
    mt.Rotated,
    examples={"fixed rotation": lambda _: mt.Rotated(KEYS, 0.3, mode=MODES, padding_mode="reflection")},
    whole_examples={"rotation of a volume": lambda _: mt.Rotated(KEYS, 0.3, False, MODES)},
)
def _read_rotation(step: mt.Rotated, context: ReadContext) -> Rotate:
    inner = step.rotator
    fields = grid_sample_fields(with_defaults(modes_of(step), inner))
    fields["rotate_order"] = getattr(inner, "rotate_order", "XYZ")
    return Rotate(**context.basics(step, inner), **fields, keeps_size=inner.keep_size, angles=inner.angle)
