"""The predicted and the true mask of each class as runs, and the distances between their surfaces."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from monai.metrics.utils import get_edge_surface_distance

from .._core.arrays import memory_order, to_numpy
from ..kernels.runs import Runs, decode, encode
from ..kernels.surfaces import distances, surface, why_no_surfaces
from .classes import Classes
from .headers import Header


class Masks(NamedTuple):
    """Class `number` of one sample. The runs are of bools, and of arrays that were transposed to `axes`."""

    number: int
    prediction: Runs
    label: Runs
    axes: tuple[int, ...]
    spacing: np.ndarray

    @property
    def are_present(self) -> tuple[bool, bool]:
        return bool(self.prediction.values.any()), bool(self.label.values.any())

    def tensors(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Both masks with the axes that they came with."""
        back = np.argsort(self.axes)
        predicted, true = (torch.from_numpy(decode(runs).transpose(back)) for runs in (self.prediction, self.label))
        return predicted, true


def masks_by_class(
    pair: Sequence[torch.Tensor], headers: Sequence[Header], classes: Classes, spacing: np.ndarray
) -> Callable[[int], Masks]:
    """A function that gives the `Masks` of a class, for a channel-first prediction and label on any device."""
    axes = memory_order(to_numpy(pair[0][0])) if pair[0].is_cpu else tuple(range(len(spacing)))
    samples = [to_numpy(sample) if sample.is_cpu else _on_host(sample) for sample in pair]
    samples = [sample.transpose(0, *(axis + 1 for axis in axes)) for sample in samples]
    heeded = classes.heeded(samples[1])

    def checked_runs(role: int, channel: int) -> Runs:
        runs, is_map = encode(samples[role][channel]), len(samples[role]) == 1
        classes.refuse(classes.strays_in(runs.values, is_map), headers[role].name, is_map)
        return runs

    maps = [checked_runs(role, 0) if len(sample) == 1 else None for role, sample in enumerate(samples)]

    def mask(role: int, number: int) -> Runs:
        runs = maps[role] or checked_runs(role, number)
        runs = runs._replace(values=runs.values == (number if maps[role] else 1))
        return runs if heeded is None else encode(decode(runs) & heeded)

    return lambda number: Masks(number, mask(0, number), mask(1, number), axes, spacing)


def _on_host(sample: torch.Tensor) -> np.ndarray:
    """A `sample` that is on a GPU, in one byte for each voxel if that holds its values."""
    narrow = sample.to(torch.uint8)
    is_exact = torch.stack([(small == channel).all() for small, channel in zip(narrow, sample)]).all()
    return to_numpy(narrow if is_exact else sample)


def surface_distances(masks: Masks, norm: str, symmetric: bool) -> list[np.ndarray]:
    """From each voxel of the predicted surface to the true one and, if `symmetric`, back.

    If a mask is empty there is one distance: infinity, or NaN if both are.
    """
    if not all(masks.are_present):
        return [np.array([np.inf if any(masks.are_present) else np.nan], np.float32)]
    if why_no_surfaces(len(masks.axes)):
        found = get_edge_surface_distance(*masks.tensors(), norm, masks.spacing.tolist(), symmetric=symmetric)
        return [each.numpy() for each in found[1]]
    spacing = [masks.spacing[axis] if norm == "euclidean" else 1 for axis in masks.axes]  # as in MONAI
    predicted, true = (surface(runs, runs.values) for runs in (masks.prediction, masks.label))
    ways = [(predicted, true), (true, predicted)][: 1 + symmetric]
    return [distances(points, targets, spacing, norm) for points, targets in ways]
