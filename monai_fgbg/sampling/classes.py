"""Patches on the voxels of chosen classes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from .._core.checks import weights
from .._core.names import describe
from .._core.warnings import warn
from ..geometry.plan import Plan
from .candidates import Candidates
from .controls import Request
from .groups import choose_groups, draw_in_groups, refuse_unless_uniform
from .placement import plan_around


def sample_classes(
    random: np.random.RandomState, classes: Sequence[Candidates], request: Request, ratios: Any, loud: bool
) -> Plan:
    """A plan of patches around voxels of `classes`, which are chosen in proportion to `ratios`."""
    return plan_around(random, draw_classes(random, classes, request, ratios, loud), request)


def draw_classes(
    random: np.random.RandomState, classes: Sequence[Candidates], request: Request, ratios: Any, loud: bool
) -> Any:
    """Flat positions from one group of candidates per class."""
    controls = request.controls
    stated = (1.0,) * len(classes) if ratios is None else tuple(weights(ratios, "ratios"))
    if len(stated) != len(classes):
        raise ValueError(f"There are {len(stated)} ratios, but the {describe('label')} has {len(classes)} classes.")
    uniform_share = controls.uniform_share(sum(stated))  # absent classes pass their share to the other classes
    shares = tuple([share if group.count else 0.0 for share, group in zip(stated, classes)])

    def absent() -> list[int]:
        return [number for number, share in enumerate(stated) if share != shares[number]]

    if uniform_share < 1 and not any(shares):
        refuse_unless_uniform(
            f"The {describe('label')} has no voxel of any class with a ratio above zero (classes {absent()}). "
            "Give a ratio to a class that it has, check image_threshold,",
            controls,
        )
        uniform_share = 1.0
    elif loud and shares != stated:
        warn(
            f"no available indices of class {', '.join(map(str, absent()))} to crop in the {describe('label')}, "
            "setting the crop ratio of this class to zero. Pass warn=False if that is expected.",
            stacklevel=4,
        )
    groups = choose_groups(random, shares, uniform_share, request.patches, controls.exact_ratio)
    return draw_in_groups(random, classes, groups)
