"""Memory of their own for patches, so that a later step that works in place changes no other patch and no volume."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from monai.data import MetaObj
from monai.utils import LazyAttr

from .._core.arrays import Array, copy_as_tensor, copy_into, numpy_if_on_host, torch_dtype
from .._core.buffers import MIN_POOLED_BYTES, new_like
from .._core.interop import as_plain_tensors, intercept

_SOURCE_ADDRESS = "monai_fgbg_source_address"  # on the matrix of a pending crop, so that its record stays MONAI's
_MATRIX = LazyAttr.AFFINE


def copy_of(view: Array) -> torch.Tensor:
    """A contiguous copy. A large one on the host goes into reused memory, since fresh pages double its time."""
    dtype = torch_dtype(view.dtype)
    if view.nbytes < MIN_POOLED_BYTES or not (isinstance(view, np.ndarray) or (view.is_cpu and not view.requires_grad)):
        return copy_as_tensor(view, dtype)
    return copy_into(new_like(view, view.shape, dtype), numpy_if_on_host(view))


def copy_when_applied(patches: list[Any], volume: torch.Tensor) -> list[torch.Tensor]:
    """Have `patches`, whose crop of `volume` is pending, copied when MONAI applies that crop and only takes a view.

    They cannot be copied now: a later lazy step, such as a rotation, may read the volume beyond the patch.
    """
    _watch_applied_crops()
    for patch in patches:
        setattr(patch.pending_operations[-1][_MATRIX], _SOURCE_ADDRESS, volume.untyped_storage().data_ptr())
    return patches


@cache
def _watch_applied_crops() -> None:
    """MONAI moves each pending record to the trace of the result, which is the one place where we see that result."""
    intercept(MetaObj, "push_applied_operation", dict, _copy_if_view)


def _copy_if_view(push: Callable[..., None], patch: Any, record: dict[Any, Any]) -> None:
    push(patch, record)
    if (address := getattr(record.get(_MATRIX), _SOURCE_ADDRESS, None)) is not None:
        with as_plain_tensors():
            if patch.untyped_storage().data_ptr() == address:
                patch.data = copy_of(patch.detach())
