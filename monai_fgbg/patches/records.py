"""The trace records of crops, as MONAI's croppers leave them, and the way back from one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from monai.utils import LazyAttr, MetaKeys, TraceKeys

from .._core.copies import container_copier, replicate
from .._core.interop import meta_state, meta_tensor_like, with_meta_state
from ..arrays.metadata import Record, add_note, changeable_entries, template_of
from ..geometry.grid import Shape
from ..geometry.plan import Box, Note, Plan, all_channels, translations, window_of
from ..volumes.sources import affine_of

_EXTRA, _ORIG_SIZE, _LAZY = TraceKeys.EXTRA_INFO, TraceKeys.ORIG_SIZE, TraceKeys.LAZY


class CropTrace:
    """What every key's patches of one plan have in common, worked out once.

    `steps` are the `get_transform_info` of the cropper, and then of the crop that MONAI's record would nest in it.
    """

    def __init__(self, plan: Plan, steps: Sequence[Record], lazy: bool) -> None:
        self._plan = plan
        self._steps = [{**step, _ORIG_SIZE: plan.shape, _LAZY: lazy} for step in reversed(steps)]
        self._margins = [_margins(box, plan.shape) for box in plan.boxes]
        self._moves: dict[int, np.ndarray] = {}
        self.enabled = steps[0][TraceKeys.TRACING]

    def moves(self, rank: int) -> np.ndarray:
        """For each patch, the matrix from its voxels to those of the source. It must not be changed."""
        if rank not in self._moves:
            self._moves[rank] = translations([box.start for box in self._plan.boxes], rank)
        return self._moves[rank]

    def records(self) -> list[Record]:
        """A new record for each patch."""
        records = [{"cropped": sides.copy()} if min(sides) >= 0 else _with_padding(sides) for sides in self._margins]
        for step in self._steps:
            records = [{**step, _EXTRA: record} for record in records]
        return records

    def pending_records(self, rank: int) -> list[Record]:
        return [
            record | {LazyAttr.SHAPE: box.size, LazyAttr.AFFINE: torch.from_numpy(move)}
            for record, box, move in zip(self.records(), self._plan.boxes, self.moves(rank).copy())
        ]


def _margins(box: Box, shape: Shape) -> list[int]:
    """What was cut off before and after each axis; negative where it was padded."""
    margins: list[int] = []
    for start, size, length in zip(*box, shape):
        margins += (start, length - start - size)
    return margins


def _with_padding(margins: list[int]) -> Record:
    return {"cropped": [max(side, 0) for side in margins], "padded": [max(-side, 0) for side in margins]}


def put_back(patch: MetaTensor, record: Mapping[Any, Any]) -> torch.Tensor:
    """Undo the crop of `record`: `patch` in its place among zeros, without its padding."""
    margins = record[_EXTRA].get(_EXTRA, record[_EXTRA])
    cropped = margins["cropped"]
    padded = margins.get("padded", [0] * len(cropped))
    shape = tuple(record[TraceKeys.ORIG_SIZE])
    size = tuple(length - before - after for length, before, after in zip(shape, cropped[::2], cropped[1::2]))
    expected = tuple(length + before + after for length, before, after in zip(size, padded[::2], padded[1::2]))
    voxels = patch.as_tensor()
    if tuple(voxels.shape[1:]) != expected:
        raise ValueError(f"Cannot put back a patch of spatial shape {tuple(voxels.shape[1:])}: {expected} was cut.")
    volume = voxels.new_zeros((len(voxels), *shape))
    place, unpadded = (all_channels(window_of(Box(start[::2], size))) for start in (cropped, padded))
    volume[place] = voxels[unpadded]

    restored = with_meta_state(volume, meta_state(patch))
    affine = affine_of(patch)
    back = translations([[pad - crop for pad, crop in zip(padded[::2], cropped[::2])]], len(affine) - 1)
    restored.meta[MetaKeys.AFFINE] = torch.from_numpy(affine @ back[0])
    return restored


def annotate(
    voxels: Sequence[torch.Tensor], header: MetaTensor, notes: Sequence[Note], trace: CropTrace
) -> list[torch.Tensor]:
    """`voxels` as patches that were cut from the volume of `header`."""
    template = template_of(header)
    affines = template.affine @ trace.moves(len(template.affine) - 1)
    records = trace.records() if trace.enabled else [None] * len(voxels)
    return [
        template.patch(header, values, affine, note, () if record is None else (record,), has_same_spacing=True)
        for values, affine, note, record in zip(voxels, affines, notes, records)
    ]


def annotate_pending(
    whole: torch.Tensor, header: MetaTensor, notes: Sequence[Note], trace: CropTrace
) -> list[torch.Tensor]:
    """The `whole` volume once for each patch, with the crop left pending."""
    new_meta = container_copier(header.meta, changeable_entries(header.meta).items())
    traces, pending = (replicate(each, len(notes)) for each in (header.applied_operations, header.pending_operations))
    records = trace.pending_records(max(whole.ndim - 1, header.peek_pending_rank()))
    return [
        meta_tensor_like(meta_state(header), whole[...], add_note(new_meta(), note), operations, [*waiting, record])
        for note, operations, waiting, record in zip(notes, traces, pending, records)
    ]
