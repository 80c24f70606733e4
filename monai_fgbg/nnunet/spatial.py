"""From boxes to patches. The box itself is never made: only what the patch shows of it is read."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from .._core.buffers import new_patch
from ..kernels.backend import backend_for
from ..kernels.backends.triton.queue import batched
from ..kernels.job import CONSTANT, Job
from ..kernels.operations import run_jobs
from .cases import Case
from .patches import Amount, Patches, Random

_OUTSIDE = -1  # the label beyond a volume, where the image is 0
_IDENTITY = np.eye(3)


@dataclass(frozen=True)
class Spatial:
    """The patch of `size` in the middle of a box, turned and scaled. By default it is only cut."""

    size: tuple[int, ...]
    in_plane: bool = False  # the first axis stays as it is
    turn_prob: float = 0.0
    axis_prob: float = 1.0
    angles: Amount = Amount(0, 0)  # noqa: RUF009 (it is immutable)
    scale_prob: float = 0.0
    same_scale_prob: float = 1.0
    scales: Amount = Amount(1, 1)  # noqa: RUF009
    blends_images: bool = True
    blends_labels: bool = True

    def draw(self, random: Random, count: int) -> tuple[np.ndarray, np.ndarray]:
        """For each sample, whether it is warped, and its 3x3 matrix."""
        turns, scales = random.random((2, count, 1)) < [[[self.turn_prob]], [[self.scale_prob]]]
        angles = self.angles.draw(random, count, 3) * turns * (random.random((count, 3)) <= self.axis_prob)
        factors = self.scales.draw(random, count, 3)
        factors = np.where(random.random((count, 1)) <= self.same_scale_prob, factors[:, :1], factors)
        return (turns | scales)[:, 0], self.matrices(angles, np.where(scales, factors, 1))

    def matrices(self, angles: np.ndarray, factors: np.ndarray) -> np.ndarray:
        """A scaling, and then a turn about each axis in order."""
        matrices = _IDENTITY * factors[:, None]
        if self.in_plane:
            matrices[:, 0, 0] = 1
        for axis, (one, other) in enumerate([(1, 2), (2, 0), (0, 1)][: 1 if self.in_plane else 3]):
            turn = np.tile(_IDENTITY, (len(angles), 1, 1))
            turn[:, one, one] = turn[:, other, other] = np.cos(angles[:, axis])
            turn[:, other, one], turn[:, one, other] = np.sin(angles[:, axis]), -np.sin(angles[:, axis])
            matrices = turn @ matrices
        return np.asarray(matrices)

    def cut(
        self,
        cases: Sequence[Case],
        starts: np.ndarray,
        box: Sequence[int],
        drawn: tuple[np.ndarray, np.ndarray],
        device: torch.device,
    ) -> Patches:
        """With three spatial axes. Beyond its box, a warp sees the same padding as beyond the volume."""
        (warped, matrices), size = drawn, np.array(self.size)
        shapes, middle = np.array([case.shape for case in cases]), (size - 1) / 2
        centers = starts + np.where(warped[:, None], np.subtract(box, 1) / 2, np.array(box) // 2 - size // 2 + middle)
        reach = np.abs(matrices) @ middle
        first, last = starts.clip(0, shapes - 1), (starts + box - 1).clip(0, shapes - 1)
        lows, highs = np.floor(centers - reach).clip(first, last), np.ceil(centers + reach).clip(first, last) + 1
        maps = np.concatenate([matrices, (centers - matrices @ middle - lows)[..., None]], axis=2)

        images = new_patch((len(cases), cases[0].image.shape[0], *self.size), torch.float32, device)
        counts = [1 if len(label.shape) == 3 else label.shape[0] for label in cases[0].labels]
        labels = new_patch((len(cases), sum(counts), *self.size), torch.int16, device)
        outs = [images, *labels.split(counts, dim=1)]
        on_host = [out.numpy() for out in outs] if device.type == "cpu" else None
        rows = zip(cases, warped.tolist(), lows.astype(int).tolist(), highs.astype(int).tolist(), maps)
        with batched():
            for at, (case, is_warped, low, high, matrix) in enumerate(rows):
                window = tuple(map(slice, low, high))
                for kind, array in enumerate((case.image, *case.labels)):
                    block = array[window][None] if len(array.shape) == 3 else array[(slice(None), *window)]
                    fill = _OUTSIDE if kind else 0
                    if on_host and not is_warped:
                        _paste(block, matrix[:, 3].tolist(), fill, on_host[kind][at])
                        continue
                    out = on_host[kind][at] if on_host else outs[kind][at]
                    if is_warped and (self.blends_labels if kind else self.blends_images):
                        backend_for(out, block).warp(block, matrix, fill, bool(kind), out)
                    else:
                        how = False, CONSTANT, np.full(len(block), float(fill))
                        run_jobs([Job(block, (0, 0, 0), tuple(block.shape[1:]), matrix, outs[kind][at], *how)])
        return Patches(images, labels)


def _paste(block: Any, origin: Sequence[float], fill: int, out: np.ndarray) -> None:
    """For tiny patches, making a job would take several times as long as this."""
    x, y, z = -int(origin[0]), -int(origin[1]), -int(origin[2])
    if block.shape != out.shape:
        out.fill(fill)
    if min(x, y, z) >= 0:
        _, planes, lines, length = block.shape
        part = out[:, x : x + planes, y : y + lines, z : z + length]
        if part.size:
            part[...] = block
