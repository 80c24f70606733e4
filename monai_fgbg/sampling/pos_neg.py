"""Patches on foreground or background. With no controls, the random state is used exactly as MONAI uses it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from .._core.names import describe
from .._core.warnings import warn
from ..geometry.plan import Plan
from .alternating import alternating_draws
from .candidates import Candidates
from .controls import Controls, Request
from .groups import choose_groups, draw_in_groups, look_up, refuse_unless_uniform
from .placement import plan_around

POSITIVE, NEGATIVE = 0, 1


def sample_pos_neg(
    random: np.random.RandomState, pair: Sequence[Candidates], request: Request, pos_ratio: float, uniform_share: float
) -> Plan:
    """A plan of patches around voxels from a `pair` of foreground and background candidates."""
    return plan_around(random, draw_pos_neg(random, pair, request, pos_ratio, uniform_share), request)


def draw_pos_neg(
    random: np.random.RandomState, pair: Sequence[Candidates], request: Request, pos_ratio: float, uniform_share: float
) -> Any:
    """Flat positions from a `pair` of foreground and background candidates."""
    controls, sizes = request.controls, (pair[POSITIVE].count, pair[NEGATIVE].count)
    pos_ratio, uniform_share = pos_neg_shares(*sizes, pos_ratio, uniform_share, controls)
    if uniform_share or controls.exact_ratio:
        groups = choose_groups(random, (pos_ratio, 1 - pos_ratio), uniform_share, request.patches, controls.exact_ratio)
        return draw_in_groups(random, pair, groups)
    return look_up(pair, *alternating_draws(random, pos_ratio, sizes, request.patches))


def pos_neg_shares(
    foreground: int, background: int, pos_ratio: float, uniform_share: float, controls: Controls
) -> tuple[float, float]:
    """`pos_ratio` and `uniform_share` for a case with these numbers of candidates."""
    if (foreground and background) or uniform_share >= 1 or controls.aimed:
        return pos_ratio, uniform_share
    if not (foreground or background):
        refuse_unless_uniform(
            f"No sampling location available: the {describe('label')} has no foreground, and no background either. "
            "Background counts only where the image exceeds image_threshold and the label is not ignored, so lower "
            "image_threshold, leave the image out,",
            controls,
        )
        return pos_ratio, 1.0
    pos_ratio = 1 if foreground else 0
    warn(
        f"Num foregrounds {foreground}, Num backgrounds {background} in the {describe('label')}, unable to generate "
        f"class balanced samples, setting `pos_ratio` to {pos_ratio}. Check the label and image_threshold.",
        stacklevel=4,
    )
    return pos_ratio, uniform_share
