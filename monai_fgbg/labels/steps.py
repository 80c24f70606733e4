"""The work of MONAI's transforms that clean up labels, with the arguments read from MONAI's own objects.

Each function takes a channel-first array, tensor or MetaTensor of any dtype, which it leaves as it is. The result is of
the same kind and dtype, on the same device. What is left to MONAI raises an `UnsupportedError` before anything is done.
"""

from __future__ import annotations

import math
import warnings
from functools import cache
from numbers import Integral
from typing import Any

import monai.transforms as mt
import numpy as np
import torch
from monai.data import MetaTensor
from monai.utils import ensure_tuple_rep

from .._core.arrays import Array, to_numpy
from .._core.checks import require
from .._core.compiled import is_compilable
from . import clean_up


def keep_largest_connected_component(step: mt.KeepLargestConnectedComponent, labels: Array) -> Array:
    """What `step` makes of `labels`."""
    values = _voxels(labels)
    is_one_hot = len(values) > 1 if step.is_onehot is None else bool(step.is_onehot)
    require(is_one_hot or len(values) == 1, "it takes several channels for a label map")
    require(step.connectivity is None or step.connectivity in range(1, values.ndim), "its connectivity is out of range")
    require(isinstance(step.num_components, Integral) and step.num_components > 0, "it keeps no component")
    applied = _applied(step.applied_labels, len(values) if is_one_hot else None)
    options = is_one_hot, step.independent, step.connectivity, step.num_components
    return _like(labels, clean_up.keep_largest_components(values, applied, *options))


def fill_holes(step: mt.FillHoles, labels: Array) -> Array:
    """What `step` makes of `labels`."""
    values = _voxels(labels)
    require(step.connectivity is None or step.connectivity >= 0, "its connectivity is negative")
    applied = _applied(step.applied_labels, len(values) if len(values) > 1 else None)
    return _like(labels, clean_up.fill_holes(values, applied, step.connectivity))


def remove_small_objects(step: mt.RemoveSmallObjects, labels: Array) -> Array:
    """What `step` makes of `labels`, except that the small objects of a map of several classes go too.

    With ``by_measure``, the size of a voxel is that of a MetaTensor, or else the step's ``pixdim``.
    """
    values, size = _voxels(labels), step.min_size
    if step.by_measure:
        if isinstance(labels, MetaTensor):
            pixdim = np.asarray(labels.pixdim)
        else:
            require(step.pixdim is not None, "the size of a voxel is unknown")
            pixdim = np.array(ensure_tuple_rep(step.pixdim, values.ndim - 1))
        size = np.ceil(size / (pixdim.prod() or 1))
    smallest = math.floor(size) + 1 if _removes_objects_of_min_size() else size
    connectivity = max(step.connectivity, 1)
    return _like(labels, clean_up.remove_small_objects(values, smallest, connectivity, step.independent_channels))


@cache
def _removes_objects_of_min_size() -> bool:
    """MONAI leaves this to scikit-image, which has done so since its version 0.26."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return not mt.RemoveSmallObjects(1)(np.array([[[True, False]]])).any()
        except RuntimeError:  # it is not installed, and MONAI's manual says "smaller than"
            return False


def _applied(numbers: Any, channels: int | None) -> list[int] | None:
    if numbers is None:
        return None
    require(all(isinstance(number, Integral) for number in numbers), "its applied_labels are not integers")
    require(channels is None or all(0 <= number < channels for number in numbers), "it names a channel that is absent")
    return [int(number) for number in numbers]


def _voxels(labels: Array) -> np.ndarray:
    require(isinstance(labels, (np.ndarray, torch.Tensor)), "its input is not an array or a tensor")
    require(not getattr(labels, "pending_operations", None), "its input has pending operations")
    values = to_numpy(labels)
    require(values.ndim in (3, 4), "its input is neither 2D nor 3D")
    require(
        is_compilable(values) or (values.size and values.dtype == np.float16), "its input is empty, or of a rare dtype"
    )
    return values


def _like(labels: Array, values: np.ndarray) -> Array:
    if isinstance(labels, np.ndarray):
        return values
    tensor = torch.from_numpy(values).to(labels.device, labels.dtype)
    return MetaTensor(tensor).copy_meta_from(labels) if isinstance(labels, MetaTensor) else tensor
