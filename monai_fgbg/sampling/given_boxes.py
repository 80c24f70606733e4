"""Boxes that the user supplies."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from operator import lt, sub
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

from .._core.arrays import to_numpy
from .._core.names import composed, describe, file_name
from ..geometry.grid import Shape
from ..geometry.plan import Box, Plan, is_inside, numbered_plan
from ..volumes.sources import Source, spatial_shape


def as_corners(rois: Any, per_channel: bool, whose: Callable[[], str]) -> np.ndarray:
    """`rois` as integers of shape (patches, boxes per patch, 2 * D): each box is its start, then its end."""

    def malformed(got: Any) -> ValueError:
        layout = "one box per channel, or a list of such groups" if per_channel else "one box or a list of boxes"
        return ValueError(
            f"The ROIs of {whose()} must be whole numbers [start_0, start_1, ..., end_0, end_1, ...] or tuples of "
            f"slices: {layout}; got {got!r}."
        )

    try:
        corners: np.ndarray = np.asarray(_without_slices(rois), np.float64)
    except (TypeError, ValueError) as error:
        raise malformed(rois) from error
    if not corners.size:
        raise ValueError(f"There are no ROIs for {whose()}.")
    single = 2 if per_channel else 1
    whole = all(map(float.is_integer, corners.ravel().tolist()))
    if corners.ndim not in (single, single + 1) or corners.shape[-1] % 2 or not whole:
        raise malformed(corners.tolist())
    rank = corners.shape[-1] // 2
    corners = corners.astype(np.int64).reshape(-1, corners.shape[-2] if per_channel else 1, 2 * rank)
    sizes = corners[..., rank:] - corners[..., :rank]
    if sizes.min() <= 0:
        raise ValueError(f"The ROI {corners[(sizes <= 0).any(-1)][0].tolist()} of {whose()} is empty.")
    if per_channel and (unequal := (sizes != sizes[:, :1]).any((1, 2))).any():
        raise ValueError(f"The per-channel ROIs of {whose()} have unequal sizes {sizes[unequal][0].tolist()}.")
    return corners


def plan_given(corners: np.ndarray, data: Source, padded: bool, per_channel: bool) -> Plan:
    """The plan for the result of `as_corners`. With `per_channel`, a patch takes its place from its first box."""
    shape, group = spatial_shape(data, "input"), corners.shape[1]
    boxes = _boxes_in(corners.reshape(-1, corners.shape[-1]), shape, padded, data)
    plan = numbered_plan(shape, boxes[::group])
    if not per_channel:
        return plan
    groups = tuple(tuple(boxes[first : first + group]) for first in range(0, len(boxes), group))
    return plan._replace(channel_boxes=groups).noting("channel_rois", corners)


def path_parts(name: Any) -> tuple[str, ...]:
    """The folders and the file name of a path, with accents spelled in one way."""
    return PurePath(composed(os.fspath(name))).parts


def corners_by_name(table: Mapping[tuple[str, ...], np.ndarray], named: Sequence[Any]) -> np.ndarray:
    """The boxes for the first of `named` whose file name, or an end of its path, is in `table`."""
    names = [name for name in map(file_name, named) if name is not None]
    if not names:
        whose = describe("input", named[0])
        raise ValueError(f"ROIs are given by file name, but the {whose} has none in its metadata. Use roi_key.")
    for name in names:
        parts = path_parts(os.path.abspath(name))
        for candidate in (path_parts(name), *(parts[first:] for first in range(len(parts)))):
            if candidate in table:
                return table[candidate]
    raise ValueError(f"The mapping of ROIs has no entry for {names[0]}, nor for an end of that path.")


def _boxes_in(corners: np.ndarray, shape: Shape, padded: bool, data: Source) -> list[Box]:
    """Rows of `corners` as boxes, once they are known to fit `data`."""
    if corners.shape[-1] != 2 * len(shape):
        raise ValueError(
            f"An ROI for the {describe('input', data)}, with spatial shape {shape}, needs {2 * len(shape)} numbers, "
            f"got {corners[0].tolist()}. If it has no channel axis, apply EnsureChannelFirstd."
        )
    boxes = []
    for row in corners.tolist():
        start, end = row[: len(shape)], row[len(shape) :]
        box = Box(tuple(start), tuple(map(sub, end, start)))
        fits = min(end) > 0 and all(map(lt, start, shape)) if padded else is_inside(box, shape)
        if not fits:
            raise ValueError(
                f"The ROI {row} is out of range for the {describe('input', data)}, with spatial shape {shape}. "
                "With pad_mode, an ROI may lie partly outside."
            )
        boxes.append(box)
    return boxes


def _without_slices(rois: Any) -> Any:
    if not isinstance(rois, (list, tuple)):
        return to_numpy(rois) if isinstance(rois, torch.Tensor) else rois
    if set(map(type, rois)) == {slice} and {axis.step for axis in rois} <= {None, 1}:
        return [axis.start or 0 for axis in rois] + [axis.stop for axis in rois]
    return list(map(_without_slices, rois))
