"""Labels, masks and weight maps whose values would mislead an indexer or a cropper."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from .._core.arrays import to_numpy
from .._core.names import describe, digits
from ..geometry.grid import Shape
from .rule import rule
from .voxels import EQUAL_NEIGHBORS

_UNANNOTATED = 255  # by a wide custom
_ROUNDING = 1e-3
_MOST_INSIDE = 0.75  # of the fractions of a blended label, the share that has only fractions for neighbors


@rule("stray-classes")
def stray_classes(label: Any, strays: np.ndarray, count: int) -> str | None:
    """`strays` are values of `label`, in order, that are none of its `count` classes."""
    fractions = strays[strays != np.floor(strays)]
    if len(fractions) and not is_soft_mask(strays, count):
        return (
            f"The {describe('label', label)} holds fractions, such as {digits(fractions[0])}, which belong to no "
            "class. Resample it with mode='nearest', or round it with AsDiscreted(rounding='torchrounding')."
        )
    number = int(next(iter(strays[(strays >= count) & np.isfinite(strays)]), _UNANNOTATED))
    if number < _UNANNOTATED or number == count != _UNANNOTATED:
        return (
            f"The {describe('label', label)} holds the class {number}, which would never be drawn, since "
            f"num_classes={count} counts the background too. Raise num_classes, or pass ignore_values=[{number}]."
        )
    return None


def is_soft_mask(strays: np.ndarray, count: int) -> bool:
    """Whether the `strays` of a label of `count` classes are only the blended border of a binary mask."""
    is_scaled = len(strays) == 1 and abs(strays[0] - 1) < _ROUNDING  # as by the slope in a NIfTI header
    return count == 2 and not is_scaled and bool(np.all((strays > -_ROUNDING) & (strays < 1 + _ROUNDING)))


@rule("lazy-blending")
def lazy_blending(name: str, step: str, block: Any, is_label: bool) -> str | None:
    """`block` is a part of the array `name`, after a lazy `step` that was asked for nearest neighbor.

    An image may hold fractions. So unless it `is_label`, they count only as thin borders between flat areas.
    """
    values = to_numpy(block)
    with np.errstate(invalid="ignore"):
        rounded = values.round()
        fractional = np.abs(values - rounded) > _ROUNDING
    if not fractional.any() or not (is_label or (_is_thin(fractional) and _is_flat(np.where(fractional, 0, rounded)))):
        return None
    return (
        f"The {name} was blended, though {step} has mode='nearest' for it: MONAI's lazy mode ignores the mode of a "
        "step. Give Compose overrides={key: {'mode': 'nearest'}} for this key, or accelerate the chain."
    )


def _is_thin(mask: np.ndarray) -> bool:
    inside = mask.copy()
    for axis in range(1, mask.ndim):
        kept, lines = np.moveaxis(inside, axis, 0), np.moveaxis(mask, axis, 0)
        kept[1:] &= lines[:-1]
        kept[:-1] &= lines[1:]
    return bool(np.count_nonzero(inside) < _MOST_INSIDE * np.count_nonzero(mask))


def _is_flat(values: np.ndarray) -> bool:
    first, second = values[..., :-1], values[..., 1:]
    counted = (first != 0) & (second != 0)
    return bool(np.count_nonzero(counted & (first == second)) > EQUAL_NEIGHBORS * np.count_nonzero(counted))


@rule("merged-ids")
def merged_ids(name: str, dtype: Any, limit: int) -> str:
    """The label `name` has ids from `limit` up, where its floating `dtype` skips whole numbers."""
    return (
        f"The {name} holds ids from {limit:,} up, which {dtype} does not tell apart, so objects merge. Store it as "
        "integers, and load it with dtype=None."
    )


@rule("narrow-dtype", can_misjudge=False)
def narrow_dtype(name: str, dtype: Any, value: int, held: tuple[int, int]) -> str | None:
    """The array `name` holds `value`, and is read in an integer `dtype` with the range `held`."""
    if held[0] <= value <= held[1]:
        return None
    return f"The {name} holds {value:,}, but {dtype} has only {held[0]:,} to {held[1]:,}. Choose a wider dtype."


@rule("collated-fractions", can_misjudge=False)
def collated_fractions(name: str, dtype: Any, values: np.ndarray) -> str | None:
    """`values` from 0 to 1, of the patches `name`, are about to be cast to an integer `dtype`."""
    if not (cut := values[(values > _ROUNDING) & (values < 1)]).size:
        return None
    return (
        f"{name} hold fractions, such as {digits(cut[0])}, which become 0 in {dtype}. Give PatchCollate a floating "
        "dtype for them, or end the chain with AsDiscreted(threshold=0.5)."
    )


@rule("transposed-mask")
def transposed_mask(label: Any, coarse: Shape, fine: Shape) -> str | None:
    """MONAI loads a PNG with its columns first, and slides have their rows first."""
    if len(coarse) != 2 or min(coarse) < 16:
        return None
    as_it_is, turned = (abs(math.log(fine[0] * b / (fine[1] * a))) for a, b in (coarse, coarse[::-1]))
    if turned >= 0.02 or as_it_is <= 0.05 + 2 * turned:
        return None
    return (
        f"The {describe('label', label)} has shape {coarse}, which fits the shape {fine} of its reference only when "
        "it is transposed. If it is a picture, load it with LoadImaged(..., reverse_indexing=False)."
    )
