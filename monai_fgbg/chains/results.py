"""Patches with their trace, and the way back from one that was resampled."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor, get_track_meta
from monai.transforms.utils import allow_missing_keys_mode
from monai.utils import TraceKeys

from .._core.arrays import to_numpy
from .._core.copies import with_metadata_of
from ..geometry.maps import as_whole_steps, identity_map
from ..geometry.plan import Note
from ..patches.kernels.job import CONSTANT
from ..patches.rendering import render, with_metadata
from ..patches.views import View, view_of
from ..volumes.sources import Source, spatial_shape

RESAMPLED = "Resampled"


def finished(view: View, voxels: torch.Tensor, note: Note = (), resampled: bool | None = None) -> torch.Tensor:
    """The patch of `view`. One that was `resampled` has a single record for all folded steps."""
    if not get_track_meta():
        return voxels
    if resampled is None:
        resampled = view.linear is not None or (not view.records and view.matrix is not identity_map(len(view.size)))
    if not resampled:
        return with_metadata(view, voxels, note, view.records, keep_deferred=False)
    whole = {
        TraceKeys.CLASS_NAME: RESAMPLED,
        TraceKeys.ID: TraceKeys.NONE,
        TraceKeys.TRACING: True,
        TraceKeys.DO_TRANSFORM: True,
        TraceKeys.ORIG_SIZE: spatial_shape(view.source, "input"),
        TraceKeys.LAZY: False,
        TraceKeys.EXTRA_INFO: {"matrix": view.matrix.copy(), "mode": "bilinear" if view.linear else "nearest"},
    }
    return with_metadata(view, voxels, note, [whole], keep_deferred=True)


def loaded(source: Source) -> torch.Tensor:
    """All of `source` in memory, with its deferred steps carried out."""
    view = view_of(source)
    return finished(view, render([view])[0])


def was_resampled(patch: Any) -> bool:
    trace = getattr(patch, "applied_operations", None)
    return bool(trace) and trace[-1].get(TraceKeys.CLASS_NAME) == RESAMPLED  # type: ignore[index]


def resampled_back(patch: MetaTensor) -> torch.Tensor:
    """`patch` on the grid of its source, with zeros around it."""
    patch = with_metadata_of(patch, patch.as_tensor().detach())
    noted = patch.applied_operations.pop()
    extra = noted[TraceKeys.EXTRA_INFO]
    back = np.linalg.inv(to_numpy(torch.as_tensor(extra["matrix"])))
    view = view_of(patch).moved(back, tuple(map(int, noted[TraceKeys.ORIG_SIZE])), None)._replace(padding=CONSTANT)
    if extra["mode"] != "nearest" and as_whole_steps(back) is None:
        view = view._replace(linear=True, dtype=torch.float32)
    return with_metadata(view, render([view])[0], (), (), keep_deferred=True)


def inverse_of(step: Any, sample: Any, allow_missing_keys: bool) -> Any:
    """`Invertd` allows missing keys only on the steps that it can see, so this passes that on."""
    with allow_missing_keys_mode(step) if allow_missing_keys else nullcontext():
        return step.inverse(sample)
