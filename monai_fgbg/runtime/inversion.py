"""Undoing folded steps: by their own `inverse`, or under `resample_once` by one resampling from one record."""

from __future__ import annotations

import numpy as np
import torch
from monai.data import MetaTensor
from monai.utils import TraceKeys

from .._core.arrays import to_numpy
from .._core.copies import with_metadata_of
from ..arrays.actions import Effect, Warp
from ..arrays.lazy_array import RESAMPLED, after, finished, lazy_array_of
from ..arrays.renderer import render
from ..arrays.samples import Sample
from ..geometry.maps import as_whole_steps
from ..kernels.job import CONSTANT
from ..transforms.compose import inverse_of
from .program import Group


def group_inverted(group: Group, patch: Sample, allow_missing_keys: bool) -> Sample:
    """`patch` with the steps of `group` undone, last to first, by their own transforms."""
    may_be_resampled = group.resample_once and (group.has_warps or group.crop_at is not None)
    sample = patch
    for step in reversed(group.steps):
        if may_be_resampled and (resampled := [key for key in group.keys if was_resampled(sample.get(key))]):
            sample = sample | {key: resampled_back(sample[key]) for key in set(resampled)}
            break
        sample = inverse_of(step.transform, sample, allow_missing_keys)
    return sample if group.boxes is None else group.boxes.moved_back(patch, sample)


def was_resampled(value: object) -> bool:
    trace = value.applied_operations if isinstance(value, MetaTensor) else None
    return bool(trace and trace[-1].get(TraceKeys.CLASS_NAME) == RESAMPLED.name)


def resampled_back(value: MetaTensor) -> torch.Tensor:
    """`value` on the grid of its source, with zeros around it."""
    value = with_metadata_of(value, value.as_tensor().detach())
    noted = value.applied_operations.pop()
    info, size = noted[TraceKeys.EXTRA_INFO], tuple(map(int, noted[TraceKeys.ORIG_SIZE]))
    back = np.linalg.inv(to_numpy(torch.as_tensor(info["matrix"])))
    patch = lazy_array_of(value)
    if info["mode"] != "nearest" and as_whole_steps(back) is None:
        patch = after(patch, Effect((Warp(back, size, True, CONSTANT),), None, back))
    else:
        patch = patch._replace(view=patch.view.moved(back, size)._replace(padding=CONSTANT), matrix=back)
    return finished(patch, render([patch.view])[0])
