"""Converters, steps that copy or drop keys, and containers."""

from __future__ import annotations

from functools import cache
from typing import Any

import monai.transforms as mt

from ..._core.arrays import torch_dtype
from ..._core.checks import require
from ...arrays.actions import Retype
from ...ops import bookkeeping as ops
from .rule import ReadContext, Rule

_DEVICE = "it has a device; leave that out, and give the device to PatchLoader"


def _dtypes(step: Any, dtypes: Any) -> dict[Any, Any]:
    return {key: None if dtype is None else torch_dtype(dtype) for key, dtype in zip(step.keys, dtypes)}


def _identity(step: mt.Identityd, context: ReadContext) -> ops.Convert:
    return ops.Convert(**context.basics(step), dtypes=dict.fromkeys(step.keys))


def _cast(step: Any, context: ReadContext) -> ops.Convert:
    return ops.Convert(
        **context.basics(step), dtypes=_dtypes(step, [own or step.converter.dtype for own in step.dtype])
    )


def _ensure_type(step: mt.EnsureTyped, context: ReadContext) -> ops.Convert:
    inner = step.converter
    require(inner.data_type == "tensor", "it makes NumPy arrays")
    require(inner.device is None, _DEVICE)
    retype = Retype(inner.track_meta, keeps_trace=True)
    return ops.Convert(**context.basics(step), dtypes=_dtypes(step, step.dtype), retype=retype)


def _to_tensor(step: mt.ToTensord, context: ReadContext) -> ops.Convert:
    inner = step.converter
    require(inner.track_meta, "it has track_meta=False; EnsureTyped does the same")
    require(inner.device is None, _DEVICE)
    dtypes = _dtypes(step, [inner.dtype] * len(step.keys))
    return ops.Convert(**context.basics(step, step), dtypes=dtypes, retype=Retype(True, keeps_trace=False))


def _copy(step: mt.CopyItemsd, context: ReadContext) -> ops.Rearrange:
    return ops.Rearrange(**context.basics(step), copies=tuple(zip(step.keys * step.times, step.names)))


def _select(step: mt.SelectItemsd, context: ReadContext) -> ops.Rearrange:
    return ops.Rearrange(**context.basics(step))


def _delete(step: mt.DeleteItemsd, context: ReadContext) -> ops.Rearrange:
    is_plain = not any(step.use_re) and all(isinstance(key, str) and step.sep not in key for key in step.keys)
    require(is_plain, "its keys are patterns, or lie inside other values")
    return ops.Rearrange(**context.basics(step), drops=True)


@cache
def _containers_take_lists() -> bool:
    """MONAI 1.6 hands a container the whole list of a case's patches, and 1.5 each patch."""
    return not isinstance(mt.apply_transform(_Peek(), [None]), list)


class _Peek(mt.Compose):
    """A `Compose` that does nothing when it is called."""

    def __call__(self, *_: Any, **__: Any) -> None:
        return None


def _choice(step: Any, context: ReadContext) -> ops.Choice:
    require(
        step.transforms and step.map_items == 1 and not step.unpack_items,
        "it is empty, or has map_items or unpack_items",
    )
    require(step.lazy is False, "MONAI's lazy mode runs it")
    given = context.basics(step, *[step] * (type(step) is not mt.Compose))
    given |= {"count": len(step.transforms), "takes_lists": _containers_take_lists()}
    if isinstance(step, mt.OneOf):
        return ops.ChooseOne(**given, weights=step.weights)
    if isinstance(step, mt.SomeOf):
        bounds = step.min_num_transforms, step.max_num_transforms
        return ops.ChooseSome(**given, bounds=bounds, repeats=step.replace, weights=step.weights)
    return ops.Shuffle(**given) if isinstance(step, mt.RandomOrder) else ops.Choice(**given)


BOOKKEEPING: dict[type, Rule] = {
    mt.Identityd: Rule(_identity),
    mt.CastToTyped: Rule(_cast),
    mt.EnsureTyped: Rule(_ensure_type),
    mt.ToTensord: Rule(_to_tensor),
    mt.CopyItemsd: Rule(_copy),
    mt.SelectItemsd: Rule(_select),
    mt.DeleteItemsd: Rule(_delete),
    **dict.fromkeys([mt.Compose, mt.OneOf, mt.SomeOf, mt.RandomOrder], Rule(_choice)),
}
