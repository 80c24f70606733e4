"""The steps that are built on MONAI's `SmoothField`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import monai.transforms as mt
import numpy as np
import torch

from ..._core.checks import require
from ...ops import smooth_fields
from ...ops.op import Mode
from .rule import ReadContext, Rule


def _field(step: Any, context: ReadContext, modes: Sequence[Any]) -> dict[str, Any]:
    inner = step.trans.sfield
    require(inner.spatial_size is not None and len(inner.spatial_size) in (2, 3), "it has no spatial_size in 2D or 3D")
    require(inner.field.is_cpu, "it has a device; leave that out, and give the device to PatchLoader")
    linear = "bilinear" if len(inner.spatial_size) == 2 else "trilinear"
    known = (linear,) if inner.align_corners is not None else (linear, "area", "nearest", "nearest-exact")
    require(all(str(mode) in known for mode in modes), "the kernels lack the mode of its field")
    for old, new, zoom in zip(inner.total_rand_size, inner.spatial_size, inner.spatial_zoom):
        # MONAI gives torch a factor and not a size.
        is_same = math.floor(old * zoom) == new and np.float32(1 / zoom) == np.float32(old) / np.float32(new)
        require(is_same, "its spatial_size over its rand_size rounds badly; change one of them")
    return context.basics(step) | {
        "size": tuple(inner.spatial_size),
        "coarse_size": tuple(inner.rand_size),
        "pad": inner.pad,
        "pad_value": inner.field.ravel()[0].item(),
        "values": (inner.low, inner.high),
        "field_modes": {key: Mode(mode, align_corners=inner.align_corners) for key, mode in zip(step.keys, modes)},
    }


def _adjust(step: Any, context: ReadContext) -> smooth_fields.AdjustByField:
    is_exponent = isinstance(step, mt.RandSmoothFieldAdjustContrastd)
    return smooth_fields.AdjustByField(**_field(step, context, step.mode), is_exponent=is_exponent)


def _deform(step: mt.RandSmoothDeformd, context: ReadContext) -> smooth_fields.DeformByField:
    inner = step.trans
    require({*map(str, step.grid_mode)} <= {"bilinear", "nearest"}, "its grid_mode is neither bilinear nor nearest")
    require(inner.grid_dtype is torch.float32, "its grid_dtype is not float32")
    modes = (Mode(own, inner.grid_padding_mode, inner.grid_align_corners) for own in step.grid_mode)
    return smooth_fields.DeformByField(**_field(step, context, step.field_mode), modes=dict(zip(step.keys, modes)))


SMOOTH_FIELDS: dict[type, Rule] = {
    mt.RandSmoothFieldAdjustContrastd: Rule(_adjust, ("trans", "trans.sfield")),
    mt.RandSmoothFieldAdjustIntensityd: Rule(_adjust, ("trans", "trans.sfield")),
    mt.RandSmoothDeformd: Rule(_deform, ("trans", "trans.sfield")),
}
