"""The table of the steps that can be folded. A subclass is not in it, since it may do anything."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import monai.transforms as mt
import numpy as np
import torch
from monai.data import get_track_meta

from ..._core.arrays import plain
from ...volumes.sources import spatial_shape
from ...volumes.volume import Volume
from .rule import TONE, Rule, Views
from .tones import TONE_RULES
from .turns import TURN_RULES
from .warps import WARP_RULES

RULES: dict[type, Rule] = {**TURN_RULES, **TONE_RULES, **WARP_RULES}  # type: ignore[dict-item]


def kind_of(step: Any) -> str | None:
    return RULES[type(step)].kind if type(step) in RULES else None


def moves_voxels(step: Any) -> bool:
    """Whether `step` has a rule, and that is not one for intensities."""
    return kind_of(step) not in (None, TONE)


def fold(step: Any, views: Views) -> Views:
    return {**views, **RULES[type(step)].fold(step, views)}


def input_obstacle(step: Any, views: Views) -> str | None:
    """Why `step` cannot be folded for these inputs. It is asked before the step draws anything."""
    if isinstance(step, (mt.Spacingd, mt.Orientationd)) and not get_track_meta():
        return "it needs the metadata that set_track_meta(False) drops"
    if RULES[type(step)].kind == TONE:
        floats = all(views[key].dtype is torch.float32 for key in step.keys if key in views)
        return None if floats else "its input is not float32; cast it first"
    return None


def source_obstacle(sources: Iterable[Any]) -> str | None:
    """Why the kernels cannot read `sources`."""
    for source in sources:
        if not isinstance(source, (np.ndarray, torch.Tensor, Volume)):
            return f"its input is a {type(source).__name__}"
        if len(spatial_shape(source, "input")) not in (2, 3):
            return "the kernels need two or three spatial axes"
        values = plain(source)
        if isinstance(values, torch.Tensor) and (values.requires_grad or values.is_complex()):
            return "its input is complex or needs gradients"
        if isinstance(values, np.ndarray) and values.dtype.kind not in "biuf":
            return f"its input has the dtype {values.dtype}"
    return None
