"""The affine, metadata and trace record of patches, as MONAI's `SpatialCrop` leaves them, made for all at once."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from monai.utils import LazyAttr, MetaKeys, TraceKeys

from .._arrays import replicate
from .._interop import meta_state, meta_tensors_like, with_meta_state
from ..grid import Shape, affine_of
from ..volumes.reader import all_channels
from .voxels import Box, window_of

_AFFINE, _EXTRA = MetaKeys.AFFINE, TraceKeys.EXTRA_INFO


def annotate(
    voxels: Sequence[torch.Tensor],
    header: MetaTensor,
    shape: Shape,
    boxes: Sequence[Box],
    notes: Sequence[Mapping[str, Any]],
    transform_info: dict[Any, Any],
    lazy: bool,
) -> list[torch.Tensor]:
    """Wrap `voxels`, cut from a volume of `shape`, each with its own copy of the metadata of `header`.

    `notes` are added to each patch's metadata. If `lazy`, `voxels` are the whole volume and the crop is left pending.
    """
    affine = affine_of(header)
    rank = max(len(shape), header.peek_pending_rank()) if lazy else len(affine) - 1
    moves = translations([box.start for box in boxes], rank)
    affines = moves if lazy else affine @ moves
    outer = {**transform_info, TraceKeys.ORIG_SIZE: shape, TraceKeys.LAZY: lazy}
    inner = {**outer, TraceKeys.CLASS_NAME: "SpatialCrop"}
    traced = lazy or transform_info[TraceKeys.TRACING]

    count = len(boxes)
    metas = _metadata_copies(header.meta, affine, count, lazy)
    traces = replicate(header.applied_operations, count)
    pending = replicate(header.pending_operations, count) if lazy else [[] for _ in boxes]
    for number, (meta, box, note) in enumerate(zip(metas, boxes, notes)):
        meta["patch_index"] = number
        meta.update(note)
        matrix = torch.from_numpy(affines[number])
        record = {**outer, _EXTRA: {**inner, _EXTRA: _margins(box, shape)}}
        if lazy:
            pending[number].append(record | {LazyAttr.SHAPE: tuple(box.size), LazyAttr.AFFINE: matrix})
        else:
            meta[_AFFINE] = matrix
            if traced:
                traces[number].append(record)
    return meta_tensors_like(header, voxels, metas, traces, pending)


def put_back(patch: MetaTensor, record: Mapping[Any, Any]) -> torch.Tensor:
    """Undo the crop of `record`: `patch` in its place among zeros, without its padding."""
    margins = record[_EXTRA][_EXTRA]
    cropped = margins["cropped"]
    padded = margins.get("padded", [0] * len(cropped))
    shape = tuple(record[TraceKeys.ORIG_SIZE])
    size = [length - before - after for length, before, after in zip(shape, cropped[::2], cropped[1::2])]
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
    restored.meta[_AFFINE] = torch.from_numpy(affine @ back[0])
    return restored


def translations(starts: Sequence[Sequence[int]], rank: int) -> np.ndarray:
    """A stack of matrices for `rank` axes, each a shift by one of `starts`."""
    matrices = _identity(rank).repeat(len(starts), axis=0)
    axes = min(rank, len(starts[0]))
    matrices[:, :axes, rank] = [start[:axes] for start in starts]
    return matrices


@cache
def _identity(rank: int) -> np.ndarray:
    return np.eye(rank + 1)[None]


def _margins(box: Box, shape: Shape) -> dict[str, list[int]]:
    """What was cut off, and what was added, before and after each axis."""
    margins: list[int] = []
    for start, size, length in zip(*box, shape):
        margins += (start, length - start - size)
    if min(margins) >= 0:
        return {"cropped": margins}
    return {"cropped": [max(side, 0) for side in margins], "padded": [max(-side, 0) for side in margins]}


def _metadata_copies(source: dict[Any, Any], affine: np.ndarray, count: int, lazy: bool) -> list[dict[Any, Any]]:
    """Like MONAI 1.6, a crop brings a NIfTI ``pixdim`` in line with the affine."""
    # The 0-d arrays, which are the scalars of a file header, stay shared: they are most of its entries.
    array = np.ndarray
    changeable = {key: value for key, value in source.items() if type(value) is not array or value.ndim}
    if not lazy:
        changeable.pop(_AFFINE, None)  # the caller replaces it
        pixdim: Any = source.get("pixdim")
        if getattr(pixdim, "ndim", None) == 1:
            rank = min(len(affine) - 1, 3, len(pixdim) - 1)
            spacing = [math.hypot(*column) or 1.0 for column in affine[:rank, :rank].T.tolist()]
            changeable["pixdim"] = pixdim = replicate(pixdim, 1)[0]
            pixdim[1 : rank + 1] = spacing if isinstance(pixdim, np.ndarray) else pixdim.new_tensor(spacing)
    return [source | own for own in replicate(changeable, count)]
