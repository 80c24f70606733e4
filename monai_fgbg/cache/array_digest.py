"""Quick stand-ins for the arrays in a case, which take long to hash whole."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor

from .._core.arrays import numpy_if_on_host, to_numpy
from .._core.interop import edit_count
from ..volumes.formats.memory import MemoryReader
from ..volumes.volume import Volume
from .fingerprint import digest

SAMPLED_VALUES = 1024

_digests: dict[tuple[Any, ...], str] = {}


def replacing(value: Any, replace: Callable[[Any], Any]) -> Any:
    """`value` with all that lies in its dictionaries and lists put through `replace`."""
    if isinstance(value, Mapping):
        return {key: replacing(item, replace) for key, item in value.items()}
    return [replacing(item, replace) for item in value] if isinstance(value, (list, tuple)) else replace(value)


def sketch(value: Any) -> Any:
    """For an array, its form and some of its values. Anything else stands for itself."""
    if isinstance(value, Volume):
        stored = value._in_memory()
        return value.shape, value.dtype, value._order, value.affine, None if stored is None else sketch(stored)
    if not isinstance(value, (np.ndarray, torch.Tensor)):
        return value
    values = numpy_if_on_host(value)
    if (size := math.prod(values.shape)) > SAMPLED_VALUES:
        values = values[np.unravel_index(_FRACTIONS.dot(size).astype(np.int64), values.shape)]
    return value.shape, value.dtype, to_numpy(values), value.affine if isinstance(value, MetaTensor) else None


# Multiples of the golden ratio spread evenly, and keep step with no axis.
_FRACTIONS = np.arange(SAMPLED_VALUES) * (5**0.5 - 1) / 2 % 1


def _is_volume_in_memory(value: Any) -> bool:
    return isinstance(value, Volume) and isinstance(value._reader, MemoryReader)


def digest_once(value: Any) -> str:
    """`digest`, remembered for as long as the arrays in `value` are the same objects and show no sign of an edit."""
    arrays: list[Any] = []

    def noted(item: Any) -> Any:
        if not (isinstance(item, (np.ndarray, torch.Tensor)) or _is_volume_in_memory(item)):
            return item
        arrays.append(item._reader if isinstance(item, Volume) else item)
        return sketch(item), edit_count(item) if isinstance(item, torch.Tensor) else None

    outline = replacing(value, noted)
    if not arrays:
        return digest(value)
    name = (digest(outline), *map(id, arrays))
    if (known := _digests.get(name)) is None:
        known = _digests[name] = digest(value)
        for array in arrays:
            weakref.finalize(array, _digests.pop, name, None).atexit = False
    return known
