"""Elastic deformations: an affine warp whose coordinates are bent by a smooth random field."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch.nn.functional import interpolate

from .._core.limits import within_patch_limit
from ..geometry.grid import Shape
from ..geometry.maps import about_centers, identity_map
from ..kernels.job import Bend
from ..kernels.operations import normal, uniform
from ..patches.views import Turn, plain_view
from .filters import Blur, gaussian
from .moves import middle
from .op import TO_FLOAT, Dice, Effect, Effects, Forms, Range, Warp, first_of
from .warps import Ranges, Size, WarpOp, centered_scaling, draw_parameters, on_centered_grids, result_size

_MOST_DEVIATIONS = 8.5  # a weighted sum of uniform noise lies beyond these with a chance below 1e-15


@dataclass(frozen=True)
class _SharedBlur(Blur):
    """Made once, by the first of the keys and patches that needs it."""

    needs_whole_input = True

    def turned(self, turn: Turn, size: Shape) -> None:  # type: ignore[override]
        return None


@dataclass(frozen=True, kw_only=True)
class Elastic(WarpOp):
    """As in MONAI, it leaves no record and does not change the affine, unless it `merges`."""

    size: Size
    ranges: Ranges
    magnitudes: Range
    rank: int

    def obstacle(self, forms: Forms) -> str | None:
        fits = all(len(form.size) == self.rank for form in forms.values())
        return None if fits else f"its input does not have {self.rank} spatial axes"

    def whole_volume_work(self) -> str:
        return "it draws a field of the size of its input"

    def draw(self, dice: Dice, forms: Forms) -> Effects:
        if not forms:
            return {}
        fires, _ = self.fires(dice), dice[1].random_sample()
        return self.bent(dice, forms, result_size(self.size, first_of(forms).size), fires)

    def bent(self, dice: Dice, forms: Forms, size: Shape, fires: bool) -> Effects:
        """The rest of the draw, which MONAI begins even for a step that does not fire."""
        raise NotImplementedError

    def effects(self, forms: Forms, size: Shape, matrix: np.ndarray, bend: Bend | None) -> Effects:
        effects = {}
        for key, form in forms.items():
            mode, scaling = self.modes[key], identity_map(self.rank) if self.merges else centered_scaling(form.size)
            if self.merges or bend:
                of_voxels = about_centers(scaling @ matrix, form.size, size)
                path = bend and bend._replace(pull=scaling[:-1, :-1] @ bend.pull)
                warp = Warp(of_voxels, size, mode.linear, mode.beyond, self.merges, path)
                effects[key] = Effect((warp,), None, of_voxels if self.merges else None)
            elif size != form.size or (key in self.scanned and mode.linear):  # MONAI's rounding lifts zeros
                effects[key] = Effect((on_centered_grids(self, key, matrix, form.size, size),))
            else:
                effects[key] = Effect((TO_FLOAT,))
        return effects

    def only_resized(self, forms: Forms, size: Shape) -> Effects:
        return self.effects(forms, size, identity_map(self.rank), None)


@dataclass(frozen=True, kw_only=True)
class SmoothedElastic(Elastic):
    """Its field is smoothed noise."""

    sigmas: Range

    def bent(self, dice: Dice, forms: Forms, size: Shape, fires: bool) -> Effects:
        offsets = uniform(dice[1], -1.0, 1.0, (3, *size), keep=fires)
        magnitude, sigma = dice[1].uniform(*self.magnitudes), dice[1].uniform(*self.sigmas)
        draw_parameters(dice[2], self.ranges)  # MONAI drops the first
        if not fires:
            return self.only_resized(forms, size)
        matrix = draw_parameters(dice[2], self.ranges).matrix(3)
        weights = gaussian(sigma, 3.0, "erf")
        field = plain_view(offsets).then(_SharedBlur([weights] * 3))
        largest = min(1.0, _MOST_DEVIATIONS * math.sqrt(float(weights @ weights) ** 3 / 3))
        return self.effects(forms, size, matrix, Bend(identity_map(3), matrix[:-1, :-1] * magnitude, field, largest))


@dataclass(frozen=True, kw_only=True)
class SplineElastic(Elastic):
    """Its field is a bicubic surface through control points, which lie `spacing` apart."""

    spacing: tuple[float, ...]

    def bent(self, dice: Dice, forms: Forms, size: Shape, fires: bool) -> Effects:
        normal(dice[3], 0.0, 1.0, (2, *size)), dice[3].random_sample()  # MONAI drops these
        draw_parameters(dice[2], self.ranges)
        if not fires:
            return self.only_resized(forms, size)
        counts = [
            2 * math.ceil((length - 1) / (2 * step) + (0 if length % 2 else 0.5)) + 2 + length % 2
            for length, step in zip(size, self.spacing)
        ]
        within_patch_limit(tuple(counts), "spacing")
        offsets = dice[3].normal(size=(2, *counts)).astype(np.float32) * dice[3].uniform(*self.magnitudes)
        matrix = draw_parameters(dice[2], self.ranges).matrix(2)
        controls = torch.from_numpy(_centered(counts) * np.reshape(self.spacing, (2, 1, 1)) + offsets).float()
        fine = [math.floor(count * step) for count, step in zip(counts, self.spacing)]
        places = interpolate(controls[None], fine, mode="bicubic", align_corners=False)[0].numpy()
        field = places[(slice(None), *middle(size, tuple(fine)))] - _centered(size)
        bend = Bend(identity_map(2), matrix[:-1, :-1].copy(), plain_view(field), float(np.abs(field).max()))
        return self.effects(forms, size, matrix, bend)


def _centered(size: Shape | list[int]) -> np.ndarray:
    return np.asarray(np.indices(size) - (np.reshape(size, (-1, 1, 1)) - 1) / 2, np.float32)
