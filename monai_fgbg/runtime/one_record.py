"""The one record that stands for all steps of a group under `resample_once`, and the way back from it."""

from __future__ import annotations

import numpy as np
import torch
from monai.data import MetaTensor
from monai.utils import TraceKeys

from .._core.arrays import to_numpy
from .._core.copies import with_metadata_of
from ..geometry.maps import as_whole_steps
from ..kernels.job import CONSTANT
from ..ops.op import Effect, Stamp, Warp, record_of
from ..patches.renderer import render
from .patch import Patch, after, finished, patch_of

RESAMPLED = Stamp("Resampled", 0)  # no step of the user's chain has that id, and so none takes the record for its own


def with_one_record(patch: Patch, keeps_markers: bool) -> Patch:
    """The markers of deferred steps tell those, in an inversion, that this record has undone them."""
    info = {"matrix": patch.matrix.copy(), "mode": "bilinear" if patch.view.linear else "nearest"}
    trail = patch.trail._replace(shared=min(patch.trail.shared, patch.start_records))
    records = (*patch.records[: patch.start_records], record_of(RESAMPLED, patch.start.size, info))
    return patch._replace(records=records, trail=trail._replace(dropped=0) if keeps_markers else trail)


def was_resampled(value: object) -> bool:
    trace = value.applied_operations if isinstance(value, MetaTensor) else None
    return bool(trace and trace[-1].get(TraceKeys.CLASS_NAME) == RESAMPLED.name)


def resampled_back(value: MetaTensor) -> torch.Tensor:
    """`value` on the grid of its source, with zeros around it."""
    value = with_metadata_of(value, value.as_tensor().detach())
    noted = value.applied_operations.pop()
    info, size = noted[TraceKeys.EXTRA_INFO], tuple(map(int, noted[TraceKeys.ORIG_SIZE]))
    back = np.linalg.inv(to_numpy(torch.as_tensor(info["matrix"])))
    patch = patch_of(value)
    if info["mode"] != "nearest" and as_whole_steps(back) is None:
        patch = after(patch, Effect((Warp(back, size, True, CONSTANT),), None, back))
    else:
        patch = patch._replace(view=patch.view.moved(back, size)._replace(padding=CONSTANT), matrix=back)
    return finished(patch, render([patch.view])[0])
