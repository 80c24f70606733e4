"""A `LazyArray` of a whole volume, as it passes from one fixed step to the next.

MONAI's own step can make its metadata, by running on a *stand-in*: a MetaTensor with the spatial shape but no channel.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor, get_track_meta

from .._core.arrays import as_tensor_for_reading, numpy_if_on_host, plain
from .._core.checks import require
from .._core.copies import replicate, with_metadata_of
from ..geometry.grid import Shape
from ..geometry.maps import identity_map
from ..volumes.sources import affine_of, default_header
from .lazy_array import LazyArray, Metadata, finished, why_not_lazy
from .views import View, origin_of, plain_view
from .volumes import narrow_values, narrowed, rendered_whole, settled

SMALLEST = 1 << 17  # voxels; on fewer, MONAI's own steps take no longer than ours

_any_size = ContextVar("monai_fgbg_any_size", default=False)


@contextmanager
def folding_any_size() -> Iterator[None]:
    """A context in which fixed steps are folded on small inputs too, as a comparison with MONAI needs."""
    token = _any_size.set(True)
    try:
        yield
    finally:
        _any_size.reset(token)


def require_large(shape: Shape) -> None:
    """Raise an `UnsupportedError` for an input of a `shape` that is not worth folding."""
    require(math.prod(shape) >= SMALLEST or _any_size.get(), "its input is small")


def require_liftable(value: Any) -> None:
    """Raise an `UnsupportedError` unless `lifted` takes `value`."""
    if type(value) is LazyArray:
        return
    require(type(value) in (torch.Tensor, MetaTensor), f"its input is a {type(value).__name__}, and not a tensor")
    require(not getattr(value, "is_batch", False), "its input is a whole batch")
    require_large(plain(value).shape)
    require(not (reason := why_not_lazy(value)), str(reason))


def lifted(value: Any) -> LazyArray:
    """A tensor as a `LazyArray` that only reads its memory."""
    if type(value) is LazyArray:
        return value
    require_liftable(value)
    source = numpy_if_on_host(plain(value))
    view = plain_view(source.view() if isinstance(source, np.ndarray) else source)
    has_metadata = type(value) is MetaTensor
    header = with_metadata_of(value if has_metadata else default_header(value.ndim), _no_channel(view))
    return read_only(with_header(view, header, has_metadata))


def require_on_host(array: LazyArray) -> LazyArray:
    """`array`, or an `UnsupportedError` if NumPy cannot hold it."""
    is_on_host = isinstance(origin_of(array.view), np.ndarray) and array.view.dtype is not torch.bfloat16
    require(is_on_host and (array.metadata.device or torch.device("cpu")).type == "cpu", "its input is not on the CPU")
    return array


def narrow_tensor(array: LazyArray) -> MetaTensor:
    """The values of `array` with its metadata, only for reading, and in a dtype that may be smaller than its own."""
    return _with_metadata(array, as_tensor_for_reading(narrow_values(array.view)))


def with_header(view: View, header: MetaTensor, has_metadata: bool = True, device: Any = None) -> LazyArray:
    """The array that shows `view`, and has all metadata and the whole trace of `header`."""
    metadata = Metadata(header, has_metadata=has_metadata, device=device)
    # Its start would keep earlier voxels alive, and is needed only within a group.
    return LazyArray(view, identity_map(len(view.size)), (), metadata, view._replace(source=header), affine_of(header))


def read_only(array: LazyArray) -> LazyArray:
    """`array`, whose voxels no step will change in place from now on."""
    if isinstance(source := origin_of(array.view), np.ndarray):
        source.flags.writeable = False
    return array


def settle(sample: dict[Hashable, Any], key: Hashable) -> Any:
    """Do the work that is pending at `key`, for a step that reads all voxels there, and return the new value.

    A sample that holds a `LazyArray` is our own, so this changes it.
    """
    if type(array := sample[key]) is LazyArray:
        view = settled(array.view)
        sample[key] = array._replace(view=view)
    return sample[key]


def with_narrow_values(sample: dict[Hashable, Any], key: Hashable) -> Any:
    """As `settle`, for labels, which are kept in the smallest dtype that is known to hold them."""
    if type(array := sample[key]) is LazyArray:
        sample[key] = array._replace(view=narrowed(array.view))
    return sample[key]


def stand_in(array: LazyArray) -> MetaTensor:
    """A MetaTensor with no channel, and with its own copy of the metadata of `array`."""
    return _with_metadata(array, _no_channel(array.view))


def stand_in_if_lazy(value: Any) -> Any:
    """The `stand_in` of a `LazyArray`. Any other value stays as it is."""
    return stand_in(value) if type(value) is LazyArray else value


def as_tensor(value: Any) -> Any:
    """The tensor that a `LazyArray` stands for, which uses it up. Any other value stays as it is."""
    if type(value) is not LazyArray:
        return value
    voxels = rendered_whole(value.view, value.metadata.device)
    return _with_metadata(value, voxels) if value.metadata.has_metadata and get_track_meta() else voxels


def _no_channel(view: View) -> torch.Tensor:
    return torch.empty(0, *view.size, dtype=view.dtype, device="cpu")


def _with_metadata(array: LazyArray, voxels: torch.Tensor) -> MetaTensor:
    if array.matrix is not identity_map(len(array.size)) and get_track_meta():
        return finished(array._replace(metadata=array.metadata._replace(has_metadata=True)), voxels)  # type: ignore[return-value]
    result = with_metadata_of(array.metadata.header, voxels)
    del result.applied_operations[len(result.applied_operations) - array.metadata.dropped :]
    result.applied_operations += replicate(list(array.records), 1)[0]
    return result
