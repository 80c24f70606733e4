"""Whether a step finds a key on the grid that it asks for, and so resamples nothing."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from .chain import Link
from .voxels import Voxels

_CROPS = {
    **dict.fromkeys(("CenterSpatialCrop", "RandSpatialCrop", "RandSpatialCropSamples"), "roi_size"),
    **dict.fromkeys(
        ("RandCropByPosNegLabel", "RandCropByLabelClasses", "RandCropByRegions", "RandWeightedCrop"), "spatial_size"
    ),
}
_SET_SIZE = {"Resize", "ResizeWithPadOrCrop", "Affine", "RandAffine", "Rand2DElastic", "Rand3DElastic"}
_KEEP_SIZE = {"Flip", "RandFlip", "RandAxisFlip", "GridDistortion", "RandGridDistortion", "RandSmoothDeform"}
_TURNS = {"Rotate90", "RandRotate90", "Orientation", "Transpose"}


def leaves_alone(link: Link, voxels: Voxels, passed: Sequence[Link]) -> bool:
    """Whether `link` blends nothing of what the steps that have been `passed` will make of `voxels`."""
    if link.family == "Spacing":
        return _has_spacing(link, voxels, passed)
    if link.family != "Resize":
        return False
    shape: np.ndarray | None = np.array(voxels.shape[1:])
    for step in passed:
        shape = None if shape is None else _shape_after(step, shape)
    if shape is None or (wanted := _shape_after(link, shape)) is None:
        return False
    only_repeats = link.option("mode", voxels.key) == "area" and link.overrides is None
    return not (wanted % shape if only_repeats and shape.all() else wanted - shape).any()


def _has_spacing(link: Link, voxels: Voxels, passed: Sequence[Link]) -> bool:
    sizes = np.linalg.norm(np.asarray(voxels.header.affine)[:-1, : len(voxels.shape) - 1], axis=0)
    wanted = np.ravel(link.option("pixdim"))[: len(sizes)]
    keeps_spacing = (any(part in step.family for part in ("Crop", "Pad", "Flip")) for step in passed if step.is_spatial)
    if link.option("diagonal") or len(wanted) not in (1, len(sizes)) or not all(keeps_spacing):
        return False
    return np.allclose(np.where(wanted > 0, wanted, sizes), sizes, 0, 1e-3)


def _shape_after(link: Link, shape: np.ndarray) -> np.ndarray | None:
    """The spatial shape that `link` always gives for this one, or None if that is not known."""
    family = link.family
    if family == "SqueezeDim":
        axis = (link.option("dim") or 0) % (len(shape) + 1)
        return np.delete(shape, axis - 1) if axis else None
    if family in _TURNS:
        axes = link.option("spatial_axes") or range(len(shape))
        return shape if len({shape[axis % len(shape)] for axis in axes}) == 1 else None
    if not link.is_spatial or family in _KEEP_SIZE or np.all(link.option("keep_size") or False):
        return shape
    given = link.option(_CROPS.get(family, "spatial_size"))
    if link.option("size_mode") == "longest":
        size = np.rint(shape * np.ravel(given)[0] / shape.max()).astype(int)
    elif (size := _per_axis(given, shape)) is None or link.option("random_size"):
        return None
    if family in _CROPS:
        size = np.minimum(size, shape) if link.option("_padding") is None else size
    elif family == "SpatialPad":
        size = np.maximum(size, shape)
    elif family not in _SET_SIZE:
        return None
    return size if link.is_certain or np.array_equal(size, shape) else None


def _per_axis(given: Any, shape: np.ndarray) -> Any:
    """A size as MONAI reads it, where None or a length below 1 stands for that of the input."""
    size = np.array([length or 0 for length in np.ravel(np.array(given, object))], int)
    return np.where(size > 0, size, shape) if len(size) in (1, len(shape)) else None
