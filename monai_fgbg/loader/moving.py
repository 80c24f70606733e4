"""Bringing a batch to its device, whatever containers it comes in."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

import torch
from monai.data import MetaTensor

from .._core.arrays import plain
from .._core.interop import meta_state, with_meta_state


def checked_device(device: str | torch.device | None) -> torch.device | None:
    device = None if device is None else torch.device(device)
    if device is None or device.type != "cuda":
        return device
    if not torch.cuda.is_available():
        raise ValueError(f"device is {device}, but torch finds no CUDA device. Leave it out to get batches on the CPU.")
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)


def on_device(values: Any, device: torch.device | None) -> Any:
    """`values` with its tensors on `device`, in containers of the same types."""
    if device is None:
        return values
    if isinstance(values, Mapping):
        moved = {key: on_device(value, device) for key, value in values.items()}
        if not isinstance(values, MutableMapping):
            return moved
        (values := copy.copy(values)).update(moved)
        return values
    if type(values) in (list, tuple):
        return type(values)(on_device(value, device) for value in values)
    if isinstance(values, tuple) and hasattr(values, "_fields"):
        return type(values)(*(on_device(value, device) for value in values))
    if not isinstance(values, torch.Tensor) or plain(values).device == device:
        return values
    to_cuda = device.type == "cuda"
    voxels = plain(values).pin_memory() if to_cuda and plain(values).is_cpu else plain(values)
    voxels = voxels.to(device, non_blocking=to_cuda)
    return with_meta_state(voxels, meta_state(values)) if isinstance(values, MetaTensor) else voxels


def hand_over(values: Any, ready: Any, device: torch.device | None) -> None:
    """The caller's stream waits for the event `ready`, and the memory is not used again before that stream is done."""
    if ready is not None:
        stream = torch.cuda.current_stream(device)
        stream.wait_event(ready)
        for tensor in _tensors(values):
            if tensor.is_cuda:
                tensor.record_stream(stream)


def _tensors(values: Any) -> Iterator[torch.Tensor]:
    if isinstance(values, (Mapping, list, tuple)):
        for value in values.values() if isinstance(values, Mapping) else values:
            yield from _tensors(value)
    elif isinstance(values, torch.Tensor):
        yield plain(values)
