"""Cheap moves between NumPy, torch and MetaTensor. MONAI's converters copy strided input and cost microseconds."""

from __future__ import annotations

import copy
from enum import Enum
from functools import cache
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from monai.utils import SpaceKeys

from ._interop import meta_state, with_meta_state

Array = np.ndarray | torch.Tensor

_WIDENED = {torch.uint16: torch.int32, torch.uint32: torch.int64, torch.uint64: torch.int64}
_IMMUTABLE = (type(None), str, int, float, bytes, Enum, np.number, np.bool_, torch.dtype, torch.device)
_CONTAINERS = frozenset({dict, list, torch.Tensor})
_PLAIN = frozenset({type(None), str, int, float, bool, SpaceKeys})


def plain(data: Any) -> Any:
    """`data` without the MetaTensor wrapper, which slows down even ``.shape``."""
    return data.as_tensor() if isinstance(data, MetaTensor) else data


def numpy_if_on_host(data: Array) -> Array:
    """A NumPy view of `data` where there is one, else a plain tensor (other devices, bfloat16)."""
    if isinstance(data, np.ndarray):
        return data
    tensor = plain(data)
    if tensor.requires_grad:
        tensor = tensor.detach()
    return tensor.numpy() if tensor.is_cpu and tensor.dtype is not torch.bfloat16 else tensor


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
        return torch.from_numpy(np.array(data, dtype=numpy_dtype(dtype), order="C")).to(dtype)
    return data.to(dtype, copy=True, memory_format=torch.contiguous_format)


def torch_can_view(array: np.ndarray) -> bool:
    """Whether ``torch.from_numpy`` accepts the byte order and strides of `array`."""
    return array.dtype.isnative and all(step >= 0 and step % array.itemsize == 0 for step in array.strides)


def replicate(value: Any, count: int) -> list[Any]:
    """`count` deep copies of `value`. It is inspected once, not once per copy; this is most of the time of a crop."""
    kind = type(value)
    if kind is list and _PLAIN.issuperset(map(type, value)):
        return list(map(list.copy, (value,) * count))
    if kind is dict or kind is list:
        copies: list[Any] = list(map(kind.copy, (value,) * count))
        for key, item in value.items() if kind is dict else enumerate(value):
            item_kind = type(item)
            if item_kind in _PLAIN or (item_kind is tuple and _PLAIN.issuperset(map(type, item))):
                continue
            if item_kind is np.ndarray and not item.dtype.hasobject:  # common enough to spare the call
                for target in copies:
                    target[key] = item.__copy__()
            elif item_kind in _CONTAINERS or not _is_immutable(item):
                for target, item_copy in zip(copies, replicate(item, count)):
                    target[key] = item_copy
        return copies
    if kind is np.ndarray and not value.dtype.hasobject:
        return [value.__copy__() for _ in range(count)]
    if kind is torch.Tensor and not value.__dict__:
        if value.dtype is torch.float64 and value.is_cpu and not value.requires_grad:  # an affine
            return list(map(torch.from_numpy, map(np.ndarray.__copy__, (value.numpy(),) * count)))
        return [value.clone() for _ in range(count)]
    if _is_immutable(value):
        return [value] * count
    return [copy.deepcopy(value) for _ in range(count)]


def with_metadata_of(header: torch.Tensor, values: torch.Tensor) -> MetaTensor:
    """`values` with a deep copy of the metadata and trace of `header`."""
    return with_meta_state(values, replicate(meta_state(header), 1)[0])


def _is_immutable(value: Any) -> bool:
    kind = type(value)
    if issubclass(kind, tuple):
        return _PLAIN.issuperset(map(type, value)) or all(map(_is_immutable, value))
    return issubclass(kind, _IMMUTABLE)
