"""Mirroring, and the steps that turn labels into targets. Each takes a few operations on the whole batch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, reduce

import numpy as np
import torch

from .._core.buffers import new_like
from ..kernels.backend import backend_for
from ..kernels.operations import batched
from ..kernels.transfers import uploaded
from ..ops.op import Mode
from ..ops.resizing import resampling
from .patches import Patches, Random


@dataclass(frozen=True)
class Mirror:
    """Flips the image and label of each sample along a random choice of `axes`."""

    axes: tuple[int, ...]
    prob: float = 1.0

    def __call__(self, patches: Patches, random: Random) -> Patches:
        count, flips = len(patches.images), np.zeros((len(patches.images), patches.images.ndim - 2), bool)
        flips[:, list(self.axes)] = (random.random((count, len(self.axes))) < 0.5) & (
            random.random((count, 1)) < self.prob
        )
        with batched():
            return Patches(mirrored(patches.images, flips), mirrored(patches.labels, flips))


def mirrored(batch: torch.Tensor, flips: np.ndarray) -> torch.Tensor:
    """`flips` has a row for each sample."""
    out = new_like(batch, batch.shape, batch.dtype)
    if flips.shape[1] < 3:
        flips = np.pad(flips, [(0, 0), (3 - flips.shape[1], 0)])
    sources, outs = (each.view(*batch.shape[:2], *(1, *batch.shape[2:])[-3:]) for each in (batch, out))
    backend_for(outs, sources).flip_each(sources, flips, outs)
    return out


def mask(channels: Sequence[int], label_channel: int, value: float, patches: Patches, _: Random) -> Patches:
    """Set these `channels` of the images to `value` where the label marks the outside with a negative number."""
    outside = patches.labels[:, label_channel] < 0
    for channel in channels:
        patches.images[:, channel].masked_fill_(outside, value)
    return patches


def relabel(old: int, new: int, channels: Sequence[int] | None, patches: Patches, _: Random) -> Patches:
    """Replace the label `old` by `new`, in these `channels` or in all."""
    for labels in [patches.labels] if channels is None else [patches.labels[:, channel] for channel in channels]:
        if (
            labels.is_cpu and labels.dtype is torch.int16
        ):  # without a branch for each voxel, which is several times faster
            values = labels.numpy()
            values += (values == old) * np.int16(new - old)
        else:
            labels.masked_fill_(labels == old, new)
    return patches


def to_regions(regions: Sequence[Sequence[int]], channel: int, patches: Patches, _: Random) -> Patches:
    """Replace the labels by one mask for each of `regions`, which is a set of label values."""
    labels = patches.labels[:, channel]
    masks = [reduce(torch.logical_or, [labels == value for value in region]) for region in regions]
    return patches._replace(labels=torch.stack(masks, dim=1))


def move_to_image(channel: int, classes: Sequence[int], removes: bool, patches: Patches, _: Random) -> Patches:
    """The label of the stage before becomes one channel of the image for each class."""
    labels = list(patches.labels.split(1, dim=1))
    images = torch.cat([patches.images, *((labels[channel] == value).float() for value in classes)], dim=1)
    return Patches(images, torch.cat([own for at, own in enumerate(labels) if not removes or at != channel], dim=1))


def downsample(scales: Sequence[Sequence[float] | float], patches: Patches, _: Random) -> Patches:
    """Give the labels at each of `scales`, as the targets of deep supervision."""
    size, targets = tuple(patches.labels.shape[2:]), []
    for scale in scales:
        target = patches.labels
        for axis, (length, factor) in enumerate(zip(size, np.broadcast_to(scale, len(size)).tolist()), 2):
            if isinstance(picks := _picks(length, max(round(length * factor), 1)), slice):
                target = target[(*[slice(None)] * axis, picks)]
            else:
                target = target.index_select(axis, uploaded([picks], target.device)[0])
        targets.append(target.contiguous())
    return patches._replace(labels=targets)


@cache
def _picks(old: int, new: int) -> slice | np.ndarray:
    """The nearest of `old` voxels to each of `new` ones, as a slice if they are evenly spaced."""
    picks = resampling((old,), (new,), Mode("nearest-exact")).taps[0].low
    evenly = slice(int(picks[0]), None, old // new or 1)
    return evenly if np.array_equal(picks, np.arange(old)[evenly]) else picks
