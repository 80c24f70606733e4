"""Turns rendered voxels into MetaTensors, each with metadata and a trace of its own."""

from __future__ import annotations

import math
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from monai.data import MetaTensor
from monai.utils import MetaKeys, TraceKeys

from .._core.arrays import to_numpy
from .._core.copies import container_copier, outline, replicate
from .._core.interop import meta_state, meta_tensor_like
from ..geometry.grid import Shape
from ..geometry.plan import Note
from ..volumes.sources import affine_of

Record = dict[Any, Any]  # of a trace

_AFFINE = MetaKeys.AFFINE
_CLASS, _ID, _TRACING, _FIRED = TraceKeys.CLASS_NAME, TraceKeys.ID, TraceKeys.TRACING, TraceKeys.DO_TRANSFORM
_SIZE, _LAZY, _EXTRA = TraceKeys.ORIG_SIZE, TraceKeys.LAZY, TraceKeys.EXTRA_INFO


class TraceId(NamedTuple):
    """How the trace names a step."""

    name: str
    id: int | str


def record_of(trace_id: TraceId, size: Shape, extra_info: Record, fired: bool = True) -> Record:
    """The record that MONAI's step would leave in the trace of an input of `size`."""
    return {
        _CLASS: trace_id.name,
        _ID: trace_id.id,
        _TRACING: True,
        _FIRED: fired,
        _SIZE: size,
        _LAZY: False,
        _EXTRA: extra_info,
    }


def add_note(meta: dict[Any, Any], note: Note) -> dict[Any, Any]:
    """`meta`, which this changes, with its own copy of each entry of `note`."""
    for name, value in note:
        meta[name] = value if type(value) is int or type(value) is tuple else replicate(value, 1)[0]
    return meta


class Template:
    """Makes the metadata and the trace of patches of one volume. It is kept for as long as they are not edited."""

    def __init__(self, header: MetaTensor) -> None:
        meta, trace = header.meta, header.applied_operations
        self.affine = affine_of(header)
        self._outline = outline([meta, trace])
        changeable = changeable_entries(meta)
        changeable.pop(_AFFINE, None)  # each patch has another
        self._watched = [self.affine]
        if getattr(meta.get("pixdim"), "ndim", None) == 1:
            changeable["pixdim"] = with_spacing_of(self.affine, meta["pixdim"])
            self._watched.append(to_numpy(meta["pixdim"]))
        self._values = list(map(np.ndarray.tobytes, self._watched))
        self.new_meta = container_copier(meta.copy(), changeable.items())
        self.new_trace = container_copier(list(trace), enumerate(trace))

    def patch(
        self,
        header: MetaTensor,
        voxels: torch.Tensor,
        affine: np.ndarray,
        note: Note,
        records: Sequence[Record],
        has_same_spacing: bool = False,
    ) -> MetaTensor:
        """`voxels`, which nobody else may hold, with the metadata of `header`. Its trace gains `records`."""
        meta, trace = add_note(self.new_meta(), note), self.new_trace()
        meta[_AFFINE] = torch.from_numpy(affine)
        if not has_same_spacing and len(self._watched) > 1:
            meta["pixdim"] = with_spacing_of(affine, meta["pixdim"])
        trace += records
        return meta_tensor_like(meta_state(header), voxels, meta, trace, [])

    def fits(self, header: MetaTensor) -> bool:
        try:  # objects that are still the same ones are not compared by value
            same = self._outline == [header.meta, header.applied_operations]
        except (ValueError, RuntimeError, TypeError):  # an array was replaced
            return False
        return same and self._values == list(map(np.ndarray.tobytes, self._watched))


_templates: dict[int, Template] = {}


def template_of(header: MetaTensor) -> Template:
    """The `Template` for patches of the volume of `header`. It is made once, and again after an edit."""
    template = _templates.get(id(header))
    if template is None:
        weakref.finalize(header, _templates.pop, id(header), None).atexit = False
    elif template.fits(header):
        return template
    template = _templates[id(header)] = Template(header)
    return template


def changeable_entries(meta: dict[Any, Any]) -> dict[Any, Any]:
    """The 0-d arrays, which are the scalars of a file header, stay shared: they are most of its entries."""
    return {key: value for key, value in meta.items() if type(value) is not np.ndarray or value.ndim}


def with_spacing_of(affine: np.ndarray, pixdim: Any) -> Any:
    """A copy of a NIfTI ``pixdim`` that is in line with `affine`, as MONAI 1.6 keeps it."""
    rank = min(len(affine) - 1, 3, len(pixdim) - 1)
    spacing = [math.hypot(*column) or 1.0 for column in affine[:rank, :rank].T.tolist()]
    pixdim = pixdim.copy() if isinstance(pixdim, np.ndarray) else pixdim.clone()
    pixdim[1 : rank + 1] = spacing if isinstance(pixdim, np.ndarray) else pixdim.new_tensor(spacing)
    return pixdim
