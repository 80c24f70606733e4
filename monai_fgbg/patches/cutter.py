"""Cutting the patches of a plan from arrays, tensors and Volumes, with their metadata."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence

import numpy as np
import torch

from .._core.arrays import Array, plain, torch_can_view
from .._core.interop import as_plain_tensors
from .._core.names import describe
from ..arrays.metadata import Record
from ..arrays.padding import Padding, pad, source_box
from ..geometry.plan import Box, Plan, all_channels, is_inside, window_of
from ..volumes.pending import with_pending_applied
from ..volumes.sources import Source, header_of
from ..volumes.volume import Volume
from .copies import copy_of, copy_when_applied
from .records import CropTrace, annotate, annotate_pending


def cut(source: Source, plan: Plan, padding: Padding | None = None, copy: bool = False) -> list[torch.Tensor]:
    """A plain tensor for each patch of `plan`: a view of `source`, unless `copy` is set or no view is possible."""
    if plan.channel_boxes:
        return _cut_per_channel(source, plan, padding)
    if padding is not None and not all(is_inside(box, plan.shape) for box in plan.boxes):
        return _cut_padded(source, plan, padding, copy)
    if isinstance(source, Volume):
        return source._read([window_of(box) for box in plan.boxes])
    return _views(source, plan.boxes, copy)


def _views(data: Array, boxes: Sequence[Box], copy: bool) -> list[torch.Tensor]:
    if isinstance(data, np.ndarray):
        if not (data.flags.writeable and torch_can_view(data)) or (data.dtype.kind == "u" and data.itemsize > 1):
            return [copy_of(data[all_channels(window_of(box))]) for box in boxes]
        data = torch.from_numpy(data)
    with as_plain_tensors():
        channels, steps, origin = data.shape[0], data.stride(), data.storage_offset()
        spatial_steps = steps[1:]
        # A third of the cost of indexing with slices.
        views = [
            data.as_strided((channels, *size), steps, sum(map(operator.mul, start, spatial_steps), origin))
            for start, size in boxes
        ]
    return list(map(copy_of, views)) if copy else views


def _cut_padded(source: Source, plan: Plan, padding: Padding, copy: bool) -> list[torch.Tensor]:
    shown = tuple(source_box(box, plan.shape, padding.mode) for box in plan.boxes)
    patches = []
    for box, part, patch in zip(plan.boxes, shown, cut(source, plan._replace(boxes=shown))):
        if not is_inside(box, plan.shape):
            patch = pad(patch, part, box, plan.shape, padding, source)
        elif copy and not isinstance(source, Volume):
            patch = copy_of(patch)
        patches.append(patch)
    return patches


def _cut_per_channel(source: Source, plan: Plan, padding: Padding | None) -> list[torch.Tensor]:
    channels, group = source.shape[0], len(plan.channel_boxes[0])
    if channels not in (1, group):
        raise ValueError(f"The {describe('input', source)} has {channels} channels, but a patch has {group} ROIs.")
    every_box = Plan(plan.shape, tuple(itertools.chain(*plan.channel_boxes)), ())
    cuts = [voxels[number % group % channels] for number, voxels in enumerate(cut(source, every_box, padding))]
    return [torch.stack(cuts[first : first + group]) for first in range(0, len(cuts), group)]


class Cutter:
    """Cuts the patches of a plan from a source.

    With no trace `steps`, patches are plain tensors. If `defer` is set, the crop is left pending where it can be.
    """

    def __init__(self, plan: Plan, steps: Sequence[Record] | None, copy: bool, defer: bool) -> None:
        self._plan, self._steps, self._copy = plan, steps, copy
        self._defer = defer and len(plan.shape) in (2, 3) and not plan.channel_boxes
        self._trace = None if steps is None else CropTrace(plan, steps, lazy=False)

    def __call__(self, source: Source, padding: Padding | None) -> list[torch.Tensor]:
        plan = self._plan
        if not plan.boxes:
            return []
        if self._steps and self._defer and not isinstance(source, Volume):
            stored = tuple(plain(source).shape[1:])
            (whole,) = cut(source, Plan(stored, (Box((0,) * len(stored), stored),), ()))
            patches = annotate_pending(whole, header_of(source), plan.notes, CropTrace(plan, self._steps, lazy=True))
            return copy_when_applied(patches, whole) if self._copy else patches
        source = with_pending_applied(source)
        voxels = cut(source, plan, padding, self._copy)
        return voxels if self._trace is None else annotate(voxels, header_of(source), plan.notes, self._trace)
