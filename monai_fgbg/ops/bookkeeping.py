"""Steps that convert, copy or drop keys, and compute nothing."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import monai.transforms as mt
import numpy as np
import torch
from monai.data import get_track_meta

from .._core.arrays import torch_dtype
from .._core.checks import require
from ..arrays.actions import Action, Cast, Effect, Retype
from .op import ArraySpecs, Effects, Generators, KeyedOp, Kind, Op
from .registry import HAS_DEVICE, KEYS, ReadContext, folds


@dataclass(frozen=True, kw_only=True)
class Convert(KeyedOp):
    """The op of the steps that change a type or a dtype.

    It treats each key alone, so those that are not patches can be left to its step.
    """

    dtypes: Mapping[Hashable, torch.dtype | None]
    retype: Retype | None = None
    kind = Kind.CONVERT

    @property
    def casts(self) -> Mapping[Hashable, torch.dtype]:
        return {key: dtype for key, dtype in self.dtypes.items() if dtype is not None}

    def draw(self, generators: Generators, specs: ArraySpecs) -> Effects:
        effects = {}
        for key, spec in specs.items():
            dtype, record = self.dtypes[key], self.record(spec.size, {})
            actions: list[Action | None] = [None if dtype is None else Cast(dtype), self.retype]
            record = record and {name: value for name, value in record.items() if value != {}}
            effects[key] = Effect(tuple(filter(None, actions)), record)
        return effects

    def obstacle(self, specs: ArraySpecs) -> str | None:
        is_odd = self.retype is not None and self.retype.has_metadata and not get_track_meta()
        return "it was made before set_track_meta(False); pass it track_meta=False" if is_odd else None


@dataclass(frozen=True, kw_only=True)
class Rearrange(Op):
    """Adds `copies`, each a key and its new name; or else keeps only its `keys`, or drops them."""

    copies: tuple[tuple[Hashable, Hashable], ...] = ()
    drops: bool = False
    kind = Kind.REKEY

    @property
    def copied_keys(self) -> Sequence[tuple[Hashable, Hashable]]:
        return self.copies

    def origins(self, present: Sequence[Hashable]) -> dict[Hashable, Hashable]:
        """For each key of the result, that of the input whose value it has."""
        if not self.copies:
            kept = [key for key in present if key not in self.keys] if self.drops else self.keys
            return {key: key for key in kept if key in present}
        origins = {key: key for key in present}
        for key, name in self.copies:
            if key in origins:
                if name in origins:
                    raise KeyError(f"The key {name!r} is in the sample already, so {key!r} cannot be copied to it.")
                origins[name] = origins[key]
        return origins


def _dtypes(step: Any, dtypes: Any) -> dict[Any, Any]:
    return {key: None if dtype is None else torch_dtype(dtype) for key, dtype in zip(step.keys, dtypes)}


@folds(mt.Identityd, examples={"identity": lambda _: mt.Identityd(KEYS)})
def _read_identity(step: mt.Identityd, context: ReadContext) -> Convert:
    return Convert(**context.basics(step), dtypes=dict.fromkeys(step.keys))


@folds(mt.CastToTyped, examples={"cast": lambda _: mt.CastToTyped("label", np.uint8)})
def _read_cast(step: Any, context: ReadContext) -> Convert:
    return Convert(**context.basics(step), dtypes=_dtypes(step, [own or step.converter.dtype for own in step.dtype]))


@folds(mt.EnsureTyped, examples={"type": lambda _: mt.EnsureTyped(KEYS, dtype=torch.float32)})
def _read_ensure_type(step: mt.EnsureTyped, context: ReadContext) -> Convert:
    inner = step.converter
    require(inner.data_type == "tensor", "it makes NumPy arrays")
    require(inner.device is None, HAS_DEVICE)
    retype = Retype(inner.track_meta, keeps_trace=True)
    return Convert(**context.basics(step), dtypes=_dtypes(step, step.dtype), retype=retype)


@folds(mt.ToTensord, examples={"tensor": lambda _: mt.ToTensord(KEYS)})
def _read_to_tensor(step: mt.ToTensord, context: ReadContext) -> Convert:
    inner = step.converter
    require(inner.track_meta, "it has track_meta=False; EnsureTyped does the same")
    require(inner.device is None, HAS_DEVICE)
    dtypes = _dtypes(step, [inner.dtype] * len(step.keys))
    return Convert(**context.basics(step, step), dtypes=dtypes, retype=Retype(True, keeps_trace=False))


_COPIED = {"copied and deleted": lambda _: mt.Compose([mt.CopyItemsd("image", names="copy"), mt.DeleteItemsd("copy")])}


@folds(mt.CopyItemsd, examples=_COPIED)
def _read_copy(step: mt.CopyItemsd, context: ReadContext) -> Rearrange:
    return Rearrange(**context.basics(step), copies=tuple(zip(step.keys * step.times, step.names)))


@folds(mt.SelectItemsd, examples={"selected": lambda _: mt.SelectItemsd(KEYS)})
def _read_select(step: mt.SelectItemsd, context: ReadContext) -> Rearrange:
    return Rearrange(**context.basics(step))


@folds(mt.DeleteItemsd, examples=_COPIED)
def _read_delete(step: mt.DeleteItemsd, context: ReadContext) -> Rearrange:
    is_plain = not any(step.use_re) and all(isinstance(key, str) and step.sep not in key for key in step.keys)
    require(is_plain, "its keys are patterns, or lie inside other values")
    return Rearrange(**context.basics(step), drops=True)
