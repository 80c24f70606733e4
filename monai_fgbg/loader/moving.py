"""Bringing a batch to its device, whatever containers it comes in."""

from __future__ import annotations

import copy
from collections.abc import Collection, Hashable, Iterator, Mapping, MutableMapping
from typing import Any

import torch
from monai.data import MetaTensor
from monai.transforms import Compose, CropForegroundd, LoadImaged

from .._core.arrays import plain
from .._core.interop import meta_state, with_meta_state
from ..chains.generators import reachable
from ..volumes.volume import Volume

_METADATA_ENDINGS = ("_meta_dict", "_transforms", "foreground_start_coord", "foreground_end_coord")


def checked_device(device: str | torch.device | None) -> torch.device | None:
    device = None if device is None else torch.device(device)
    if device is None or device.type != "cuda":
        return device
    if not torch.cuda.is_available():
        raise ValueError(f"device is {device}, but torch finds no CUDA device. Leave it out to get batches on the CPU.")
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)


def metadata_keys(chain: Compose) -> frozenset[Hashable]:
    """Those that `chain` has given other names than the usual ones."""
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
    if not isinstance(values, torch.Tensor) or (voxels := plain(values)).device == device:
        return values
    if (to_cuda := device.type == "cuda") and voxels.is_cpu:
        voxels = voxels.pin_memory()
    elif device.type == "mps" and voxels.dtype is torch.float64:  # which it does not have
        voxels = voxels.float()
    voxels = voxels.to(device, non_blocking=to_cuda)
    return with_meta_state(voxels, meta_state(values)) if isinstance(values, MetaTensor) else voxels


def hand_over(values: Any, ready: torch.cuda.Event, gpu: torch.device | None) -> None:
    """The caller's stream waits for the event `ready` of the thread that has made `values`."""
    (stream := torch.cuda.current_stream(gpu)).wait_event(ready)
    keep_for(values, stream)


def keep_for(values: Any, stream: torch.cuda.Stream) -> None:
    """The memory of `values` belongs to another stream, and must not be used again before `stream` is done."""
    for tensor in cuda_tensors(values):
        tensor.record_stream(stream if tensor.device == stream.device else torch.cuda.current_stream(tensor.device))


def cuda_tensors(values: Any) -> Iterator[torch.Tensor]:
    if isinstance(values, (Mapping, list, tuple)):
        for value in values.values() if isinstance(values, Mapping) else values:
            yield from cuda_tensors(value)
    elif isinstance(values, Volume):
        yield from cuda_tensors(getattr(values._reader, "tensor", None))
    elif isinstance(values, torch.Tensor) and (tensor := plain(values)).is_cuda:
        yield tensor
