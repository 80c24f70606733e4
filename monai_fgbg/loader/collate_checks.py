"""Whether patches can go into one batch, and what to do if they cannot."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from monai.utils import TraceKeys

from .._core.arrays import to_numpy
from .._core.names import digits, file_name


def name_of(sample: Any, position: int) -> str:
    values = sample.values() if isinstance(sample, Mapping) else [sample]
    return file_name(*values) or f"sample {position} of the batch"


def require_same_keys(samples: list[Any], name: Callable[[int], str]) -> None:
    for at, sample in enumerate(samples) if isinstance(samples[0], Mapping) else ():
        if sample.keys() != samples[0].keys():
            key = next(key for key in (*samples[0], *sample) if (key in sample) != (key in samples[0]))
            has, lacks = map(name, (at, 0) if key in sample else (0, at))
            raise ValueError(
                f"The key {key!r} is in {has}, but not in {lacks}, so they cannot go into one batch. Give every case "
                "that key, remove it with DeleteItemsd or SelectItemsd, or pass a collate_fn that deals with it."
            )


def require_alike(patches: list[torch.Tensor], values: list[Any], key: Hashable) -> None:
    first = patches[0]
    for patch, value in zip(patches, values):
        if patch.shape != first.shape or patch.device != first.device:
            which = _patches_of(key)
            case = f" (from {file_name(values[0])} and {file_name(value)})" if file_name(value) else ""
            if patch.device != first.device:
                raise ValueError(f"{which} are on different devices, {first.device} and {patch.device}{case}.")
            raise ValueError(
                f"{which} have unequal shapes {tuple(first.shape)} and {tuple(patch.shape)}{case}. "
                + _way_out(value, key)
            )


def _way_out(value: Any, key: Hashable) -> str:
    as_list = f"Pass collate_fn=PatchCollate(list_keys={[key]}) to get them as a list"
    if value.ndim < 2 or (value.ndim == 2 and value.shape[1] in (4, 6)):
        return f"They look like boxes or their labels. {as_list}, or use MONAI's no_collation."
    pad = "give the cropper a pad_mode, so that small volumes yield full-size patches"
    crop = "add the key to the cropper's keys, or delete it with DeleteItemsd"
    if not isinstance(value, MetaTensor):
        return f"If they were not cropped, {crop}; if they were, {pad}."
    steps = [str(record.get(TraceKeys.CLASS_NAME)) for record in value.applied_operations]
    if "patch_index" in value.meta or "RandSpatialCrop" in steps:
        return f"To make them equal, {pad}."
    return f"They were not cropped: {crop}. For whole volumes, pass collate_fn=pad_list_data_collate."


def require_in_range(patch: torch.Tensor, dtype: torch.dtype, value: Any, key: Hashable) -> None:
    """Only on the host: reading the range back from a GPU would wait for it."""
    has_no_range = any(kind is torch.bool or kind.is_complex for kind in (dtype, patch.dtype))
    if has_no_range or not (patch.is_cpu and patch.numel()):
        return
    held, given = (torch.finfo(kind) if kind.is_floating_point else torch.iinfo(kind) for kind in (dtype, patch.dtype))
    if held.min <= given.min and given.max <= held.max:
        return
    voxels = to_numpy(patch)
    if dtype.is_floating_point and not np.isfinite([voxels.min(), voxels.max()]).all():
        voxels = np.nan_to_num(voxels, posinf=0, neginf=0)  # these stay what they are
    for extreme in (voxels.min().item(), voxels.max().item()):
        if not held.min - 1 < extreme < held.max + 1:
            whose = _patches_of(key) + (f" of {file_name(value)}" if file_name(value) else "")
            raise ValueError(
                f"{whose} hold {digits(extreme)}, which does not fit {dtype}. Give PatchCollate a wider dtype."
            )


def _patches_of(key: Hashable) -> str:
    return "The patches" if key is None else f"The patches of {key!r}"
