"""From boxes to patches. The box itself is never made: only what the patch shows of it is read."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.nn.functional import pad

from .._core.arrays import numpy_if_on_host
from .._core.buffers import new_patch
from ..kernels.backend import backend_for
from ..kernels.job import CONSTANT, Displacement, Job
from ..kernels.operations import batched, run_jobs
from ..kernels.transfers import uploaded
from .cases import PreprocessedCase
from .patches import Amount, Patches, Random

OUTSIDE = 0, -1  # the image and the label beyond a volume
_IDENTITY = np.eye(3)
_LEAST_GAIN = 1e-4  # waves that the Gaussian damps further are left out


@dataclass(frozen=True)
class ElasticWarp:
    """Displaces the voxels of a patch along each axis by white noise after a periodic Gaussian filter.

    Its sigma is one of `scales` times the length of that axis, and its largest value one of `magnitudes`, in voxels.
    """

    prob: float
    scales: Amount
    same_scale_prob: float
    magnitudes: Amount
    is_centered: bool

    def field(self, random: Random, size: Sequence[int], device: torch.device) -> torch.Tensor:
        """One channel for each axis of `size`."""
        scales = self.scales.draw(random, len(size))
        sigmas = (scales[0] if random.random() <= self.same_scale_prob else scales) * np.array(size)
        field = torch.stack([_smooth_noise(random, size, sigma, device) for sigma in sigmas.tolist()])
        for channel, magnitude in zip(field, self.magnitudes.draw(random, len(size)).tolist()):
            channel *= max(magnitude, 0) / torch.stack(channel.aminmax()).abs().max()
            if self.is_centered:
                channel -= channel.mean()
        return field


def _smooth_noise(random: Random, size: Sequence[int], sigma: float, device: torch.device) -> torch.Tensor:
    """White noise is white in the Hartley basis too, where the filter only scales each wave. So few must be drawn."""
    bases = []
    for length in size:
        frequencies = np.fft.fftfreq(length)
        gains = np.exp(-2 * (np.pi * sigma * frequencies) ** 2)
        phases = 2 * np.pi * frequencies[gains > _LEAST_GAIN, None] * np.arange(length)
        bases.append(((np.cos(phases) + np.sin(phases)) * gains[gains > _LEAST_GAIN, None]).astype(np.float32))
    arrays = [random.standard_normal([len(own) for own in bases], np.float32), *bases]
    noise, *waves = map(torch.from_numpy, arrays) if device.type == "cpu" else uploaded(arrays, device)
    for own in waves:
        noise = torch.tensordot(noise, own, ([0], [0]))
    return noise


@dataclass(frozen=True)
class Spatial:
    """The patch of `size` in the middle of a box, deformed, turned and scaled. By default it is only cut."""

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
    fills: tuple[float, float] = OUTSIDE  # the image and the label beyond the box
    elastic: ElasticWarp | None = None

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

    def displacements(self, random: Random, matrices: np.ndarray, device: torch.device) -> dict[int, Displacement]:
        """That of each sample which is deformed, before its row of `matrices` turns and scales it."""
        if self.elastic is None:
            return {}
        deformed = np.flatnonzero(random.random(len(matrices)) < self.elastic.prob).tolist()
        size, largest = self.size[self.in_plane :], 2 * max(self.elastic.magnitudes.high, 0)
        return {
            at: self.displacement(self.elastic.field(random, size, device), matrices[at], largest) for at in deformed
        }

    def displacement(self, field: torch.Tensor, matrix: np.ndarray, largest: float) -> Displacement:
        """The path of a job for a `field` over the axes that are warped, with no value beyond `largest`."""
        if self.in_plane:
            field, matrix = field[:, None].expand(-1, *self.size), matrix * [0, 1, 1]
            field = torch.cat([field[:1], field])
        return Displacement(np.eye(4), np.ascontiguousarray(matrix), numpy_if_on_host(field), largest)

    def cut(
        self,
        cases: Sequence[PreprocessedCase],
        starts: np.ndarray,
        box: Sequence[int],
        drawn: tuple[np.ndarray, np.ndarray],
        paths: Mapping[int, Displacement],
        device: torch.device,
    ) -> Patches:
        """The patches, with three spatial axes, from the boxes at `starts`."""
        (warped, matrices), size = (drawn[0].copy(), drawn[1]), np.array(self.size)
        shapes, middle = np.array([case.shape for case in cases]), (size - 1) / 2
        reach = np.abs(matrices) @ middle
        for at, path in paths.items():
            warped[at], reach[at] = True, reach[at] + np.abs(path.pull).sum(1) * path.largest
        centers = starts + np.where(warped[:, None], np.subtract(box, 1) / 2, np.array(box) // 2 - size // 2 + middle)

        images = new_patch((len(cases), cases[0].image.shape[0], *self.size), torch.float32, device)
        counts = [1 if len(label.shape) == 3 else label.shape[0] for label in cases[0].labels]
        labels = new_patch((len(cases), sum(counts), *self.size), torch.int16, device)
        with batched():
            for kind, outs in enumerate([images, *labels.split(counts, dim=1)]):
                is_label, on_host = kind > 0, outs.numpy() if outs.is_cpu else None
                outside, blends = OUTSIDE[is_label], self.blends_labels if is_label else self.blends_images
                # A kernel has one fill. Where that of the box is another, the volume's is written out.
                is_padded = warped[:, None] & (self.fills[is_label] != outside)
                first, last = (np.where(is_padded, end, end.clip(0, shapes - 1)) for end in (starts, starts + box - 1))
                lows, highs = (
                    np.floor(centers - reach).clip(first, last),
                    np.ceil(centers + reach).clip(first, last) + 1,
                )
                maps = np.concatenate([matrices, (centers - matrices @ middle - lows)[..., None]], axis=2)
                rows = zip(cases, warped.tolist(), lows.astype(int).tolist(), highs.astype(int).tolist(), maps)
                for at, (case, is_warped, low, high, matrix) in enumerate(rows):
                    block = _block(case.labels[kind - 1] if is_label else case.image, low, high, outside)
                    fill, is_linear = self.fills[is_label] if is_warped else outside, is_warped and blends
                    if on_host is not None and not is_warped:
                        _paste(block, matrix[:, 3].tolist(), fill, on_host[at])
                    elif is_linear and at not in paths:
                        out = outs[at] if on_host is None else on_host[at]
                        backend_for(out, block).warp(block, matrix, int(fill), is_label, out)
                    else:
                        how = is_linear, CONSTANT, np.full(len(block), float(fill)), (), paths.get(at)
                        job = Job(block, (0, 0, 0), tuple(block.shape[1:]), matrix, outs[at], *how)
                        run_jobs([job._replace(votes=is_linear and is_label)])
        return Patches(images, labels)


def _block(array: Any, low: list[int], high: list[int], outside: int) -> Any:
    """The channels of `array` from `low` to `high`, with the value `outside` beyond it."""
    *_, planes, lines, length = shape = array.shape
    is_inside = min(low) >= 0 and high[0] <= planes and high[1] <= lines and high[2] <= length
    first, last = (low, high) if is_inside else np.clip([low, high], 0, shape[-3:]).tolist()
    window = tuple(map(slice, first, last))
    block = array[window][None] if len(shape) == 3 else array[(slice(None), *window)]
    if is_inside:
        return block
    block = torch.as_tensor(block)
    before = np.minimum(np.subtract(first, low), np.subtract(high, low)).clip(0)
    widths = np.stack([before, np.subtract(high, low) - block.shape[1:] - before], 1)[::-1].ravel().tolist()
    return numpy_if_on_host(pad(block if block.is_signed() else block.short(), widths, value=outside))


def _paste(block: Any, origin: Sequence[float], fill: float, out: np.ndarray) -> None:
    """For tiny patches, making a job would take several times as long as this."""
    x, y, z = -int(origin[0]), -int(origin[1]), -int(origin[2])
    if block.shape != out.shape:
        out.fill(fill)
    if min(x, y, z) >= 0:
        _, planes, lines, length = block.shape
        part = out[:, x : x + planes, y : y + lines, z : z + length]
        if part.size:
            part[...] = block
