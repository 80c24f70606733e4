"""Bringing a batch to its device, whatever containers it comes in."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Collection, Hashable, Mapping, MutableMapping
from typing import Any

import torch
from monai.data import MetaTensor
from monai.transforms import Compose, CropForegroundd, LoadImaged

from .._core.arrays import plain
from .._core.interop import meta_state, with_meta_state
from ..runtime.introspection import reachable

_METADATA_ENDINGS = ("_meta_dict", "_transforms", "foreground_start_coord", "foreground_end_coord")


def checked_device(device: str | torch.device | None) -> torch.device | None:
    """The argument `device` as a torch device, or None. A CUDA device that does not exist raises a ValueError."""
    device = None if device is None else torch.device(device)
    if device is None or device.type != "cuda":
        return device
    if not torch.cuda.is_available():
        raise ValueError(f"device is {device}, but torch finds no CUDA device. Leave it out to get batches on the CPU.")
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)


def metadata_keys(chain: Compose) -> frozenset[Hashable]:
    """The keys of metadata to which `chain` has given other names than the usual ones."""
    names: list[Hashable] = []
    for step in reachable(chain):
        if isinstance(step, CropForegroundd):
            names += [step.start_coord_key, step.end_coord_key]
        elif isinstance(step, LoadImaged):
            names += [own or f"{key}_{end}" for key, own, end in zip(step.keys, step.meta_keys, step.meta_key_postfix)]
    return frozenset(names) - {None}


def on_device(values: Any, device: torch.device | None, metadata: Collection[Hashable] = ()) -> Any:
    """`values` with its tensors on `device`, in containers of the same types. Metadata stays where it is."""
    if device is None:
        return values
    if isinstance(values, Mapping):
        moved = {
            key: value
            if key in metadata or str(key).endswith(_METADATA_ENDINGS)
            else on_device(value, device, metadata)
            for key, value in values.items()
        }
        if not isinstance(values, MutableMapping):
            return moved
        (values := copy.copy(values)).update(moved)
        return values
    if type(values) in (list, tuple):
        return type(values)(on_device(value, device, metadata) for value in values)
    if isinstance(values, tuple) and hasattr(values, "_fields"):
        return type(values)(*(on_device(value, device, metadata) for value in values))
    if dataclasses.is_dataclass(values) and not isinstance(values, type):
        fields = {field.name: getattr(values, field.name) for field in dataclasses.fields(values)}
        values = copy.copy(values)
        for name, value in on_device(fields, device, metadata).items():
            object.__setattr__(values, name, value)  # it may be frozen
        return values
    if not isinstance(values, torch.Tensor) or (voxels := plain(values)).device == device:
        return values
    if (to_cuda := device.type == "cuda") and voxels.is_cpu:
        voxels = voxels.pin_memory()
    elif device.type == "mps" and voxels.dtype is torch.float64:  # which it does not have
        voxels = voxels.float()
    voxels = voxels.to(device, non_blocking=to_cuda)
    return with_meta_state(voxels, meta_state(values)) if isinstance(values, MetaTensor) else voxels
