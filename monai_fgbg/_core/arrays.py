"""Cheap moves between NumPy, torch and MetaTensor. MONAI's converters copy strided input and cost microseconds."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor

from .interop import as_plain_tensors
from .threads import can_use_torch_threads

Array = np.ndarray | torch.Tensor

_WIDENED = {torch.uint16: torch.int32, torch.uint32: torch.int64, torch.uint64: torch.int64}


def plain(data: Any) -> Any:
    """`data` without the MetaTensor wrapper, which slows down even ``.shape``."""
    return data.as_tensor() if isinstance(data, MetaTensor) else data


def numpy_if_on_host(data: Array) -> Array:
    """A NumPy view of `data` where there is one, else a plain tensor (other devices, bfloat16)."""
    if isinstance(data, np.ndarray):
        return data
    with as_plain_tensors():
        if data.is_cpu and data.dtype is not torch.bfloat16:
            return (data.detach() if data.requires_grad else data).numpy()
        return data.detach()


def to_numpy(data: Array) -> np.ndarray:
    """`data` on the host, as a view where possible."""
    data = numpy_if_on_host(data)
    if isinstance(data, np.ndarray):
        return data
    return (data.float() if data.dtype is torch.bfloat16 else data).cpu().numpy()


@cache
def numpy_dtype(dtype: torch.dtype) -> np.dtype:
    """The NumPy dtype that holds the values of `dtype`."""
    return to_numpy(torch.empty(0, dtype=dtype, device="cpu")).dtype


def torch_dtype(dtype: Any) -> torch.dtype:
    """The dtype that MONAI gives a tensor made from `dtype`; it widens the unsigned types that torch barely has."""
    if isinstance(dtype, torch.dtype):
        return dtype
    exact = torch.from_numpy(np.empty(0, np.dtype(dtype).newbyteorder("="))).dtype
    return _WIDENED.get(exact, exact)


def copy_as_tensor(data: Array, dtype: torch.dtype) -> torch.Tensor:
    """A contiguous tensor of its own, made in one pass from any layout or byte order."""
    if isinstance(data, np.ndarray):
        tensor = torch.from_numpy(np.array(data, dtype=numpy_dtype(dtype), order="C"))
        return tensor if tensor.dtype is dtype else tensor.to(dtype)
    return data.to(dtype, copy=True, memory_format=torch.contiguous_format)


def torch_can_view(array: np.ndarray) -> bool:
    """Whether ``torch.from_numpy`` accepts the byte order and strides of `array`."""
    return array.dtype.isnative and all(step >= 0 and step % array.itemsize == 0 for step in array.strides)


def tensor_for_reading(array: np.ndarray) -> torch.Tensor:
    """`array` as a tensor that shares its memory and must not be written to. Torch would warn of a read-only one."""
    if not array.flags.writeable:
        interface = array.__array_interface__
        array = np.asarray(
            SimpleNamespace(__array_interface__=interface | {"data": (interface["data"][0], False)}, base=array)
        )
    return torch.from_numpy(array)


def copy_into(destination: torch.Tensor, values: Array) -> torch.Tensor:
    """Write `values`, of any layout or byte order, into `destination`."""
    if isinstance(values, np.ndarray) and values.size >= 1 << 16 and torch_can_view(values) and can_use_torch_threads():
        return destination.copy_(tensor_for_reading(values))
    target = numpy_if_on_host(destination)
    if isinstance(values, np.ndarray) and isinstance(target, np.ndarray):
        np.copyto(target, values, casting="unsafe")
        return destination
    return destination.copy_(copy_as_tensor(values, destination.dtype) if isinstance(values, np.ndarray) else values)


def as_tensor_for_reading(data: Array) -> torch.Tensor:
    """`data` as a tensor that must not be written to; a copy only where torch has no such layout or dtype."""
    if not isinstance(data, np.ndarray):
        return data
    viewable = torch_can_view(data) and (data.dtype.kind != "u" or data.itemsize == 1)
    return tensor_for_reading(data) if viewable else copy_as_tensor(data, torch_dtype(data.dtype))


def slabs_of(values: Array) -> Iterator[Array]:
    """Parts of the channel-first `values` that are small enough for what is made of them to stay in the cache."""
    if not isinstance(values, np.ndarray):
        return iter([values])
    values = in_memory_order(values)
    planes = max((1 << 17) // math.prod(values.shape[2:]), 1)
    return (values[:, at : at + planes] for at in range(0, values.shape[1], planes))


def memory_order(array: np.ndarray, first: int = 0) -> tuple[int, ...]:
    """The axes of `array` from the slowest to the fastest. Those before `first` stay where they are."""
    moved = sorted(range(first, array.ndim), key=lambda axis: (array.shape[axis] > 1, -abs(array.strides[axis])))
    return (*range(first), *moved)


def in_memory_order(values: np.ndarray) -> np.ndarray:
    """The same values in the order of their memory, with the channels still first."""
    if values.ndim == 4 and values.flags.c_contiguous and values.size < 1 << 22:  # as one row, whose loop is longer
        return values.reshape(len(values), 1, 1, -1)
    values = values[tuple(slice(None, None, -1 if step < 0 else 1) for step in values.strides)]
    return values.transpose(memory_order(values, 1))
