"""What it takes to fold one kind of MONAI transform."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from monai.data import get_track_meta
from monai.utils import TraceKeys

from ...geometry.grid import Shape
from ...patches.records import Record
from ...patches.views import View

Views = dict[Hashable, View]

TURN, PAD, TONE, WARP = "turn", "pad", "tone", "warp"
_ORIG_SIZE, _LAZY, _EXTRA = TraceKeys.ORIG_SIZE, TraceKeys.LAZY, TraceKeys.EXTRA_INFO


class Rule(NamedTuple):
    """`fold` draws from the step's random state just as a call would, and returns the views that it changes."""

    kind: str
    fold: Callable[[Any, Views], Views]
    obstacle: Callable[[Any], str | None] = lambda _: None  # why the arguments of a step keep it from being folded


def record(step: Any, size: Shape, extra_info: Record) -> Record | None:
    """The trace record that MONAI's `step` leaves on an input of `size`."""
    if not get_track_meta() or not (info := step.get_transform_info())[TraceKeys.TRACING]:
        return None
    info[_ORIG_SIZE], info[_LAZY], info[_EXTRA] = size, False, extra_info
    return info


def first_view(step: Any, views: Views) -> View | None:
    return next((views[key] for key in step.key_iterator(views)), None)
