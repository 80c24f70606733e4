"""Deep copies of metadata, many at a time. They are most of the time of a crop, so a value is inspected only once."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from enum import Enum
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor, get_track_meta
from monai.utils import SpaceKeys

from .interop import meta_state, with_meta_state

_IMMUTABLE = (type(None), str, int, float, bytes, Enum, np.number, np.bool_, torch.dtype, torch.device)
_PLAIN = frozenset({type(None), str, int, float, bool, SpaceKeys})
_all_plain = _PLAIN.issuperset


def replicate(value: Any, count: int) -> list[Any]:
    """`count` deep copies of `value`."""
    kind = type(value)
    if kind is dict or kind is list:
        copies: list[Any] = list(map(kind.copy, (value,) * count))
        replace_mutable(value.items() if kind is dict else enumerate(value), copies)
        return copies
    if kind is np.ndarray and not value.dtype.hasobject:
        return [value.__copy__() for _ in range(count)]
    if kind is torch.Tensor and not value.__dict__:
        if value.dtype is torch.float64 and value.is_cpu and not value.requires_grad:  # an affine
            return list(map(torch.from_numpy, map(np.ndarray.__copy__, (value.numpy(),) * count)))
        return [value.clone() for _ in range(count)]
    if kind is MetaTensor and get_track_meta() and not value.requires_grad:
        return [with_metadata_of(value, value.as_tensor().clone()) for _ in range(count)]
    if _is_immutable(value):
        return [value] * count
    return [copy.deepcopy(value) for _ in range(count)]


def replace_mutable(items: Iterable[tuple[Any, Any]], copies: list[Any]) -> None:
    """Give each of the shallow `copies` its own copy of those `items` that can be changed."""
    for key, item in items:
        kind = type(item)
        if kind in _PLAIN or (kind is tuple and _all_plain(map(type, item))):
            continue
        # The common kinds are spelled out to spare a call each.
        if kind is dict:
            inner = []
            for target in copies:
                target[key] = own = item.copy()
                inner.append(own)
            replace_mutable(item.items(), inner)
        elif kind is np.ndarray and not item.dtype.hasobject:
            for target in copies:
                target[key] = item.__copy__()
        elif kind is list and _all_plain(map(type, item)):
            for target in copies:
                target[key] = item.copy()
        else:
            for target, own in zip(copies, replicate(item, len(copies))):
                target[key] = own


def with_metadata_of(header: torch.Tensor, values: torch.Tensor) -> MetaTensor:
    """`values` with a deep copy of the metadata and trace of `header`."""
    return with_meta_state(values, replicate(meta_state(header), 1)[0])


def _is_immutable(value: Any) -> bool:
    if isinstance(value, tuple):
        return _all_plain(map(type, value)) or all(map(_is_immutable, value))
    return issubclass(type(value), _IMMUTABLE)
