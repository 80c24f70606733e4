"""Patches placed anywhere. With no controls, the random state is used exactly as MONAI uses it."""

from __future__ import annotations

import operator

import numpy as np

from ..geometry.grid import Shape
from ..geometry.plan import Box, Plan, numbered_plan
from .controls import Request
from .placement import box_at, center_bounds


def sample_uniform(random: np.random.RandomState, request: Request, largest: Shape | None, centered: bool) -> Plan:
    """A plan of patches anywhere in the source.

    With `largest`, each patch has a random size from that of the `request` up to it.
    """
    if largest is not None and any(map(operator.gt, request.size, largest)):
        raise ValueError(f"min ROI size: {request.size} is larger than max ROI size: {largest}.")
    boxes: list[Box] = []
    for _ in range(request.patches):
        size = request.size
        if largest is not None:
            size = tuple([random.randint(low, high + 1) for low, high in zip(size, largest)])
        lows, highs = center_bounds(size, request.shape, True, request.controls)
        if centered:
            center = [low if low == high else length // 2 for low, high, length in zip(lows, highs, request.shape)]
        elif request.controls.keep_center:
            center = [random.randint(length) for length in request.shape]
        else:
            center = [random.randint(low, high + 1) for low, high in zip(lows, highs)]
        fits = not (centered or request.controls.keep_center) and all(map(operator.le, size, request.shape))
        boxes.append(box_at(center, size, request.shape, request.controls.padded or fits))
    return numbered_plan(request.shape, boxes)
