"""From drawn voxels to patch centers. A patch of length ``size`` starts at ``center - size // 2``."""

from __future__ import annotations

import operator

import numpy as np

from .._naming import describe
from ..grid import Shape
from .controls import Controls

ANYWHERE = -1  # in place of a flat position or a group: a patch that is tied to no voxel


def center_bounds(size: Shape, shape: Shape, allow_smaller: bool, controls: Controls) -> tuple[list[int], list[int]]:
    """The lowest and the highest center on each axis."""
    if not (allow_smaller or controls.padded) and any(map(operator.gt, size, shape)):
        raise ValueError(
            f"The size of the proposed random crop ROI is larger than the image size: {size} against {shape} for the "
            f"{describe('label')}. pad_mode gives full-size patches, allow_smaller=True smaller ones."
        )
    lows, highs = [], []
    for patch, length in zip(size, shape):
        if controls.keep_center:
            low, high = -patch, length + patch
        elif patch <= length:
            low, high = patch // 2, length - patch + patch // 2
        else:  # padded like SpatialPad, or cut down to the axis
            low = high = patch // 2 - (patch - length) // 2 if controls.padded else length // 2
        lows.append(low)
        highs.append(high)
    return lows, highs


def place(
    random: np.random.RandomState,
    positions: np.ndarray,
    size: Shape,
    shape: Shape,
    allow_smaller: bool,
    controls: Controls,
) -> np.ndarray:
    """The (N, D) centers of patches that hold the voxels at flat `positions`."""
    lows, highs = center_bounds(size, shape, allow_smaller, controls)
    anywhere = (positions == ANYWHERE).nonzero()[0] if controls.uniform or controls.on_empty == "uniform" else None
    centers = np.array(np.unravel_index(positions if anywhere is None else np.maximum(positions, 0), shape)).T
    if controls.jitter:
        before = [int(controls.jitter * ((patch - 1) // 2) + 0.5) for patch in size]
        after = [int(controls.jitter * (patch // 2) + 0.5) for patch in size]
        centers += random.randint(np.negative(before), np.add(after, 1), centers.shape)
    if anywhere is not None:
        # Drawn among the places where a patch fits; clamping a uniform voxel would crowd the corners.
        first, last = (0, np.subtract(shape, 1)) if controls.keep_center else (lows, highs)
        centers[anywhere] = random.randint(first, np.add(last, 1), (len(anywhere), len(shape)))
    return np.minimum(np.maximum(centers, lows), highs)
