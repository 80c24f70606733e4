"""Turns the voxels of patches into MetaTensors, each with metadata and a trace of its own."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from monai.utils import MetaKeys

from .._core.copies import replace_mutable, replicate
from .._core.interop import meta_tensors_like
from ..geometry.plan import Note
from ..volumes.sources import affine_of
from .records import CropTrace

_AFFINE = MetaKeys.AFFINE


def annotate(
    voxels: Sequence[torch.Tensor], header: MetaTensor, notes: Sequence[Note], trace: CropTrace
) -> list[torch.Tensor]:
    """`voxels` as patches that were cut from the volume of `header`."""
    affine = affine_of(header)
    metas = metadata_copies(header.meta, notes, affine @ trace.moves(len(affine) - 1))
    traces = replicate(header.applied_operations, len(voxels))
    if trace.enabled:
        for own, record in zip(traces, trace.records()):
            own.append(record)
    return meta_tensors_like(header, voxels, metas, traces, [[] for _ in voxels])


def annotate_pending(
    whole: torch.Tensor, header: MetaTensor, notes: Sequence[Note], trace: CropTrace
) -> list[torch.Tensor]:
    """The `whole` volume once for each patch, with the crop left pending."""
    count = len(notes)
    pending = replicate(header.pending_operations, count)
    for own, record in zip(pending, trace.pending_records(max(whole.ndim - 1, header.peek_pending_rank()))):
        own.append(record)
    metas = metadata_copies(header.meta, notes, None)
    return meta_tensors_like(header, [whole] * count, metas, replicate(header.applied_operations, count), pending)


def metadata_copies(source: dict[Any, Any], notes: Sequence[Note], affines: np.ndarray | None) -> list[dict[Any, Any]]:
    """A copy of `source` for each of `notes`, with one of `affines` in place of its own."""
    metas = list(map(dict.copy, (source,) * len(notes)))
    # The 0-d arrays, which are the scalars of a file header, stay shared: they are most of its entries.
    array = np.ndarray
    changeable = {key: value for key, value in source.items() if type(value) is not array or value.ndim}
    if affines is not None:
        changeable.pop(_AFFINE, None)
        for meta, affine in zip(metas, affines):
            meta[_AFFINE] = torch.from_numpy(affine)
        if getattr(source.get("pixdim"), "ndim", None) == 1:
            changeable["pixdim"] = with_spacing_of(affines[0], source["pixdim"])
    replace_mutable(changeable.items(), metas)
    for meta, note in zip(metas, notes):
        for name, value in note:
            meta[name] = value if type(value) in (int, tuple) else replicate(value, 1)[0]
    return metas


def with_spacing_of(affine: np.ndarray, pixdim: Any) -> Any:
    """A copy of a NIfTI ``pixdim`` that is in line with `affine`, as MONAI 1.6 keeps it."""
    rank = min(len(affine) - 1, 3, len(pixdim) - 1)
    spacing = [math.hypot(*column) or 1.0 for column in affine[:rank, :rank].T.tolist()]
    pixdim = pixdim.copy() if isinstance(pixdim, np.ndarray) else pixdim.clone()
    pixdim[1 : rank + 1] = spacing if isinstance(pixdim, np.ndarray) else pixdim.new_tensor(spacing)
    return pixdim
