"""Deep copies of metadata. They are most of the time of a crop, so a value is inspected once for many copies."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable
from enum import Enum
from functools import partial
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor, get_track_meta
from monai.utils import SpaceKeys

from .interop import meta_state, with_meta_state
from .sample_object import SampleObject

_IMMUTABLE = (SampleObject, type(None), str, int, float, bytes, Enum, np.number, np.bool_, torch.dtype, torch.device)
_PLAIN = frozenset({type(None), str, int, float, bool, SpaceKeys})
_all_plain = _PLAIN.issuperset


def replicate(value: Any, count: int) -> list[Any]:
    """`count` deep copies of `value`."""
    if type(value) is np.ndarray and not value.dtype.hasobject:
        return list(map(np.ndarray.__copy__, (value,) * count))
    make = copier(value)
    return [value] * count if make is None else [make() for _ in range(count)]


def copier(value: Any) -> Callable[[], Any] | None:
    """A function that returns deep copies of `value`, or None if it cannot be changed.

    Dictionaries and lists are copied as they are now, and arrays with the values that they have at that time.
    """
    kind = type(value)
    if kind is dict or kind is list:
        return container_copier(value.copy(), value.items() if kind is dict else enumerate(value))
    if kind is np.ndarray and not value.dtype.hasobject:
        return value.__copy__
    if kind is torch.Tensor and not value.__dict__:
        if value.dtype is torch.float64 and value.is_cpu and not value.requires_grad:  # an affine
            copy_values, as_tensor = value.numpy().__copy__, torch.from_numpy
            return lambda: as_tensor(copy_values())
        return value.clone
    if kind is MetaTensor and get_track_meta() and not value.requires_grad:
        return lambda: with_metadata_of(value, value.as_tensor().clone())
    return None if _is_immutable(value) else partial(copy.deepcopy, value)


def container_copier(base: Any, items: Iterable[tuple[Any, Any]]) -> Callable[[], Any]:
    """A function that returns copies of `base`, each with its own copies of `items`."""
    parts = [(key, make) for key, item in items if type(item) not in _PLAIN and (make := copier(item))]
    if not parts:
        return base.copy
    if len(parts) == 1 and type(base) is dict:  # most records of a trace
        ((only, make_only),) = parts
        return lambda: {**base, only: make_only()}

    def make_copy() -> Any:
        own = base.copy()
        for key, make in parts:
            own[key] = make()
        return own

    return make_copy


def outline(value: Any) -> Any:
    """A copy of the dictionaries and lists in `value` that shares all else; it equals `value` until that is edited."""
    if type(value) is dict:
        return {key: outline(item) if type(item) in (dict, list) else item for key, item in value.items()}
    return list(map(outline, value)) if type(value) is list else value


def with_metadata_of(header: torch.Tensor, values: torch.Tensor) -> MetaTensor:
    """`values` with a deep copy of the metadata and trace of `header`."""
    return with_meta_state(values, replicate(meta_state(header), 1)[0])


def _is_immutable(value: Any) -> bool:
    if isinstance(value, tuple):
        return _all_plain(map(type, value)) or all(map(_is_immutable, value))
    return issubclass(type(value), _IMMUTABLE)


def with_own_memory(value: Any) -> Any:
    """A copy of the array or tensor `value`, with its metadata."""
    if isinstance(value, MetaTensor):
        return with_metadata_of(value, value.as_tensor().clone())
    return value.clone() if isinstance(value, torch.Tensor) else copy.copy(value)
