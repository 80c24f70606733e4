"""Patches placed anywhere. With no controls, the random state is used exactly as MONAI uses it."""

from __future__ import annotations

import operator

import numpy as np

from ..geometry.grid import Shape
from ..geometry.plan import Box, Plan, numbered_plan
from .controls import Request
from .placement import center_bounds, plan_at


def sample_uniform(random: np.random.RandomState, request: Request, largest: Shape | None, centered: bool) -> Plan:
    """With `largest`, each patch has a random size from that of the `request` up to it."""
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
        boxes += plan_at((tuple(center),), request._replace(size=size)).boxes
    return numbered_plan(request.shape, boxes)
