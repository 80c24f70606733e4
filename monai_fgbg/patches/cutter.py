"""Cuts the patches of one plan from any number of sources, with their metadata."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from .._core.arrays import plain
from ..geometry.plan import Box, Plan
from ..volumes.pending import with_pending_applied
from ..volumes.sources import Source, header_of
from ..volumes.volume import Volume
from .cutting import cut
from .metadata import annotate, annotate_pending
from .padding import Padding
from .records import CropTrace, Record


class Cutter:
    """With no trace `steps`, patches are plain tensors. If `defer` is set, the crop is left pending where it can be."""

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
            return annotate_pending(whole, header_of(source), plan.notes, CropTrace(plan, self._steps, lazy=True))
        source = with_pending_applied(source)
        voxels = cut(source, plan, padding, self._copy)
        return voxels if self._trace is None else annotate(voxels, header_of(source), plan.notes, self._trace)
