"""Predictions and labels whose score would not be the one that a user means."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from .._core.names import digits
from ..geometry.grid import Grid
from .places import HALF_A_VOXEL, voxels_apart
from .rule import rule


@rule("not-discrete")
def not_discrete(name: str, value: float, is_map: bool) -> str | None:
    """A `value` that is no class number, or in one of several channels neither 0 nor 1."""
    if float(value).is_integer() and (is_map or value in (0, 1)):
        return None
    wanted = "whole class numbers" if is_map else "only 0 and 1 in its channels"
    return (
        f"The {name} has the value {digits(value)}, but a metric needs {wanted}. Turn logits or probabilities into "
        "labels with AsDiscrete(argmax=True) or AsDiscrete(threshold=...), and resample labels with mode='nearest'."
    )


@rule("unscored-classes")
def unscored_classes(name: str, value: float, count: int) -> str | None:
    """A class number `value` that is not below the `count` of classes. A count of 1 stands for a mask of class 1."""
    if not float(value).is_integer() or 0 <= value < max(count, 2):
        return None
    scored = "only class 1 is scored" if count == 1 else f"only the classes below {count} are scored"
    return (
        f"The {name} has class {digits(value)}, but {scored}. Give the metric num_classes, which counts the background "
        "too. If that value marks voxels that were not annotated, name it in ignore_index."
    )


@rule("misaligned-prediction")
def misaligned_prediction(prediction: Grid, label: Grid, names: Sequence[str]) -> str | None:
    """A prediction and a label of one shape whose affines put a voxel over half a voxel apart."""
    if (distance := voxels_apart(prediction, label)) <= HALF_A_VOXEL:
        return None
    return (
        f"The affines of the {names[0]} and the {names[1]} differ by up to {distance:.3g} voxels, so they cannot be "
        "compared voxel by voxel. Give the label the spatial transforms of the image, or move the prediction back with "
        "Invertd or ResampleToMatch."
    )


@rule("unit-of-distance", can_misjudge=False)
def unit_of_distance(name: str, sizes: np.ndarray) -> str | None:
    """Voxels of these `sizes` in a distance that was given no spacing."""
    if np.abs(sizes - 1).max() <= 1e-3:
        return None
    return (
        f"The {name} has voxels of size {sizes.round(3).tolist()}, but the metric was given no spacing. Pass "
        'spacing="affine" for distances in the unit of the affine, which is mostly mm, or spacing=1 for voxels.'
    )
