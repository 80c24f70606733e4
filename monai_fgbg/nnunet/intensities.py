"""The steps that change the intensities of some channels of some samples, in place."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from .._core.buffers import new_like
from ..arrays.renderer import with_point_ops
from ..arrays.views import whole
from ..geometry.maps import shift_map
from ..kernels.job import MIRROR, MULTIPLY, Job, PointOp
from ..kernels.operations import as_volumes, batched, combine, median, resize, run_jobs, smooth
from ..kernels.tasks import NOISE, counted
from ..ops.op import Mode
from ..ops.resizing import resampling
from ..ops.statistics import scaled_about_mean, with_gamma
from .patches import Amount, Patches, Random

# Of channels, each with a row of numbers: an amount for each of three axes, and then two that are uniform from 0 to 1.
Change = Callable[[torch.Tensor, np.ndarray], None]
_MOST_GATHERED = 1 << 15  # voxels of a channel. For smaller ones, two copies cost less than a call for each.


@dataclass(frozen=True)
class Intensity:
    """A `change` of some channels of some samples, each by a random `amount`, with nnU-Net's distribution."""

    change: Change
    amount: Amount
    prob: Any  # one number, or a column with one for each sample
    channel_prob: float
    same_on_channels: bool
    same_on_axes: bool = True
    channels: tuple[int, ...] | None = None  # those that it may change

    def draw(self, random: Random, count: int, channels: int) -> tuple[np.ndarray, np.ndarray]:
        """The channels that it changes, counted through the batch, and the numbers of each."""
        chosen = (random.random((count, 1)) < self.prob) & (random.random((count, channels)) < self.channel_prob)
        if self.channels is not None:
            chosen &= np.isin(np.arange(channels), np.mod(self.channels, channels))
        amounts = self.amount.draw(
            random, count, 1 if self.same_on_channels else channels, 1 if self.same_on_axes else 3
        )
        samples, within = chosen.nonzero()
        numbers = np.empty((len(samples), 5))
        if len(samples):
            numbers[:, :3] = amounts[samples, 0 if self.same_on_channels else within]
            numbers[:, 3:] = random.random((len(samples), 2))
        return samples * channels + within, numbers

    def __call__(self, patches: Patches, random: Random) -> Patches:
        self.apply(patches.images, *self.draw(random, *patches.images.shape[:2]))
        return patches

    def apply(self, images: torch.Tensor, rows: np.ndarray, numbers: np.ndarray) -> None:
        if not len(rows):
            return
        channels = images.flatten(0, 1)
        if len(rows) > 1 and images.is_cpu and channels[0].numel() <= _MOST_GATHERED:
            self.change(torch.from_numpy(gathered := channels.numpy()[rows]), numbers)
            channels.numpy()[rows] = gathered
            return
        with batched():
            for row, own in zip(rows.tolist(), numbers[:, None]):
                self.change(channels[row : row + 1], own)


@dataclass(frozen=True)
class OneOf:
    """Gives each sample to one of `choices`, with the chance `prob`."""

    choices: Sequence[Intensity]
    prob: float = 1.0

    def __call__(self, patches: Patches, random: Random) -> Patches:
        drawn = random.integers(len(self.choices), size=(len(patches.images), 1))
        for at, op in enumerate(self.choices):
            patches = replace(op, prob=(drawn == at) * self.prob * op.prob)(patches, random)
        return patches


def _channels(block: torch.Tensor) -> Any:
    return block.numpy()[:, None] if block.is_cpu else block.split(1)


def add_noise(block: torch.Tensor, numbers: np.ndarray) -> None:
    """Add normal noise to each channel of `block`, in place. nnU-Net calls the amount a variance, and uses it as the
    deviation.
    """
    size = tuple(block.shape[1:])
    for channel, own in zip(_channels(block), numbers):
        combine(NOISE, channel, *counted(whole(size), size, (own[3:] * 2**32).astype(np.uint32), 0, own[0]))


def brighten(block: torch.Tensor, numbers: np.ndarray) -> None:
    """Multiply each channel of `block` by its number, in place."""
    with_point_ops(block, (PointOp(MULTIPLY, numbers[:, 0]),), block)


def change_contrast(keeps_range: bool, block: torch.Tensor, numbers: np.ndarray) -> None:
    """Scale each channel of `block` about its mean by its number, in place."""
    with_point_ops(*scaled_about_mean(numbers[:, 0], True, keeps_range, block), block)


def change_gamma(invert_prob: float, keeps_moments: bool, block: torch.Tensor, numbers: np.ndarray) -> None:
    """Apply a gamma curve to each channel of `block` in place, on inverted values with the chance `invert_prob`."""
    signs = np.where(numbers[:, 3:4] < invert_prob, -1.0, 1.0)
    with_point_ops(*with_gamma(numbers[:, 0], signs, keeps_moments, block), block)


def blur(block: torch.Tensor, numbers: np.ndarray) -> None:
    """Blur each channel of `block` in place.

    The Gaussian is sampled out to three sigmas, on a patch that is mirrored about its outer voxels.
    """
    rank, volumes = block.ndim - 1, block if block.ndim == 4 else block[:, None]
    reaches = [0] * (3 - rank) + (3 * numbers[:, :rank].max(axis=0) + 0.25).astype(int).tolist()
    size = tuple(volumes.shape[1:])
    padded = new_like(block, (len(block), *np.add(size, 2 * np.array(reaches)).tolist()), torch.float32)
    matrix, smoothed = shift_map(np.negative(reaches).tolist())[:3], new_like(block, padded.shape, torch.float32)
    run_jobs([Job(as_volumes(volumes), (0, 0, 0), size, matrix, padded, False, MIRROR, np.zeros(len(block)))])
    for channel, out, sigmas in zip(_channels(padded), _channels(smoothed), numbers[:, :rank].tolist()):
        smooth(channel, [_gaussian(sigma) for sigma in [0.0] * (3 - rank) + sigmas], out)
    with_point_ops(smoothed[(slice(None), *[slice(own, own + n) for own, n in zip(reaches, size)])], (), volumes)


def _gaussian(sigma: float) -> np.ndarray:
    reach = int(3 * sigma + 0.25)
    weights = [math.exp(-0.5 * (at / sigma) ** 2) if at else 1.0 for at in range(-reach, reach + 1)]
    return np.array(weights, np.float32) / np.float32(sum(weights))


def lower_resolution(kept_axes: tuple[int, ...], block: torch.Tensor, numbers: np.ndarray) -> None:
    """Shrink each channel of `block` by its numbers and enlarge it again, in place, apart from the `kept_axes`."""
    size, factors = tuple(block.shape[1:]), numbers[:, : block.ndim - 1].astype(np.float32)
    factors[:, list(kept_axes)] = 1
    for channel, own in zip(_channels(block), factors.tolist()):
        coarse = tuple([max(round(length * factor), 1) for length, factor in zip(size, own)])
        down, up = resampling(size, coarse, Mode("nearest-exact")), resampling(coarse, size, Mode("linear"))
        resize(channel, down.taps, down.mode, small := new_like(block, (1, *coarse), torch.float32))
        resize(small, up.taps, up.mode, channel)


def filter_by_median(block: torch.Tensor, numbers: np.ndarray) -> None:
    """SciPy's median filter on each channel of `block`, in place on the host. Its size is the number, rounded down."""
    for channel, size in zip(block.numpy(), numbers[:, 0].astype(int).tolist()):
        padded = np.pad(channel, (size // 2, (size - 1) // 2), "symmetric")
        median(padded[None], size**channel.ndim // 2, channel[None])


def sharpen(clip_prob: float, block: torch.Tensor, numbers: np.ndarray) -> None:
    """Subtract so many times its Laplacian from each channel of `block`, in place on the host."""
    for channel, (strength, _, _, chance, _) in zip(block.numpy(), numbers.tolist()):
        ends = (channel.min(), channel.max()) if chance < clip_prob else None
        scaled = channel * np.float32(strength)
        for axis in range(channel.ndim):
            slopes, lines = np.diff(np.moveaxis(scaled, axis, 0), axis=0), np.moveaxis(channel, axis, 0)
            lines[1:] += slopes
            lines[:-1] -= slopes
        if ends:
            channel.clip(*ends, out=channel)
