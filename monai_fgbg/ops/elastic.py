"""Elastic deformations: an affine warp whose coordinates are bent by a smooth random field."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch.nn.functional import interpolate

from .._core.buffers import new_like
from ..geometry.grid import Shape, resolve_size
from ..geometry.maps import about_centers, identity_map
from ..kernels import filters, noise
from ..kernels.job import Bend
from .filters import gaussian
from .moves import middle
from .op import TO_FLOAT, Dice, Effect, Effects, Forms, Range, Warp, first_of
from .warps import Ranges, Size, WarpOp, draw_parameters, on_centered_grids


class _Field:
    """Made once, by the first of the keys and patches that needs it."""

    def __init__(self, make: Callable[[], np.ndarray]) -> None:
        self._make, self._lock = make, threading.Lock()

    @cached_property
    def _made(self) -> tuple[np.ndarray, float]:
        values = self._make()
        return values, float(max(-values.min(), values.max()))

    def values(self) -> np.ndarray:
        with self._lock:
            return self._made[0]

    def largest(self) -> float:
        with self._lock:
            return self._made[1]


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
        return self.bent(dice, forms, resolve_size(self.size, first_of(forms).size, "input"), fires)

    def bent(self, dice: Dice, forms: Forms, size: Shape, fires: bool) -> Effects:
        """The rest of the draw, which MONAI begins even for a step that does not fire."""
        raise NotImplementedError

    def effects(self, forms: Forms, size: Shape, matrix: np.ndarray, pull: np.ndarray, field: _Field | None) -> Effects:
        effects, identity = {}, identity_map(len(size))
        for key, form in forms.items():
            bend = None if field is None else Bend(identity, pull, field.values, field.largest)
            mode, of_voxels = self.modes[key], about_centers(matrix, form.size, size)
            if self.merges or bend:
                warp = Warp(of_voxels, size, mode.linear, mode.beyond, self.merges, bend)
                effects[key] = Effect((warp,), None, of_voxels if self.merges else None)
            else:
                effects[key] = Effect(
                    (TO_FLOAT if size == form.size else on_centered_grids(self, key, matrix, form.size, size),)
                )
        return effects

    def only_resized(self, forms: Forms, size: Shape) -> Effects:
        return self.effects(forms, size, identity_map(self.rank), np.zeros(0), None)


@dataclass(frozen=True, kw_only=True)
class SmoothedElastic(Elastic):
    """Its field is smoothed noise."""

    sigmas: Range

    def bent(self, dice: Dice, forms: Forms, size: Shape, fires: bool) -> Effects:
        offsets = noise.uniform(dice[1], -1.0, 1.0, (3, *size), keep=fires)
        magnitude, sigma = dice[1].uniform(*self.magnitudes), dice[1].uniform(*self.sigmas)
        draw_parameters(dice[2], self.ranges)  # MONAI drops the first
        if not fires:
            return self.only_resized(forms, size)
        matrix = draw_parameters(dice[2], self.ranges).matrix(3)

        def smoothed() -> np.ndarray:
            out = new_like(offsets, offsets.shape, torch.float32)
            filters.smooth(torch.from_numpy(offsets), [gaussian(sigma, 3.0, "erf")] * 3, out)
            return out.numpy()

        return self.effects(forms, size, matrix, matrix[:-1, :-1] * magnitude, _Field(smoothed))


@dataclass(frozen=True, kw_only=True)
class SplineElastic(Elastic):
    """Its field is a bicubic surface through control points, which lie `spacing` apart."""

    spacing: tuple[float, ...]

    def bent(self, dice: Dice, forms: Forms, size: Shape, fires: bool) -> Effects:
        noise.normal(dice[3], 0.0, 1.0, (2, *size)), dice[3].random_sample()  # MONAI drops these
        draw_parameters(dice[2], self.ranges)
        if not fires:
            return self.only_resized(forms, size)
        counts = [
            2 * math.ceil((length - 1) / (2 * step) + (0 if length % 2 else 0.5)) + 2 + length % 2
            for length, step in zip(size, self.spacing)
        ]
        offsets = dice[3].normal(size=(2, *counts)).astype(np.float32) * dice[3].uniform(*self.magnitudes)
        matrix = draw_parameters(dice[2], self.ranges).matrix(2)

        def surface() -> np.ndarray:
            controls = torch.from_numpy(_centered(counts) * np.reshape(self.spacing, (2, 1, 1)) + offsets).float()
            fine = [math.floor(count * step) for count, step in zip(counts, self.spacing)]
            places = interpolate(controls[None], fine, mode="bicubic", align_corners=False)[0].numpy()
            return np.asarray(places[(slice(None), *middle(size, tuple(fine)))] - _centered(size))

        return self.effects(forms, size, matrix, matrix[:-1, :-1].copy(), _Field(surface))


def _centered(size: Shape | list[int]) -> np.ndarray:
    return np.asarray(np.indices(size) - (np.reshape(size, (-1, 1, 1)) - 1) / 2, np.float32)
