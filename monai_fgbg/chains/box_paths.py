"""Which geometric steps of a chain the detection boxes of its cropper can follow."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import monai.transforms as mt

from ..patches.boxes import BoxKeys
from ..transforms.cropper import Cropperd
from .fused import Fused
from .rules import moves_voxels
from .splitting import is_cacheable, leaves, step_name

_CONVERSIONS = ("ConvertBox", "AffineBoxTo")  # MONAI's steps on the far side of which boxes are not corners in voxels


class BoxPaths(NamedTuple):
    """By the id of a step: the boxes that it moves if it is folded, or why it is not folded, or what it leaves."""

    carried: dict[int, BoxKeys]
    obstacles: dict[int, str]
    left_behind: dict[int, BoxKeys]

    def of(self, steps: Sequence[Any]) -> BoxKeys | None:
        return next((self.carried[id(step)] for step in steps if id(step) in self.carried), None)


def boxes_in(step: Any) -> list[BoxKeys]:
    """Those that `step`, or any step inside it, keeps in line with its patches."""
    inner = leaves(step, any_order=True)
    found = (
        each._boxes if isinstance(each, Cropperd) else each.boxes if isinstance(each, Fused) else None for each in inner
    )
    return [boxes for boxes in found if boxes is not None]


def box_paths(steps: Sequence[Any]) -> BoxPaths:
    paths = BoxPaths({}, {}, {})
    croppers = [at for at, step in enumerate(steps) if boxes_in(step)]
    front = len(list(itertools.takewhile(is_cacheable, steps)))
    for at, step in enumerate(steps if croppers else ()):
        crop = max((each for each in croppers if each <= at), default=croppers[0])
        boxes = boxes_in(steps[crop])[0]
        if not any(_moves_only_the_image(inner, boxes) for inner in leaves(step, any_order=True)):
            continue
        between = steps[at + 1 : crop] if at < crop else steps[crop + 1 : at]
        converter = next((other for other in between if _may_convert(other, boxes)), None)
        if at < front:
            paths.obstacles[id(step)] = f"the boxes {boxes.key!r} count in the voxels of its result"
        elif converter is not None:
            paths.obstacles[id(step)] = f"{step_name(converter)} may change the form of the boxes {boxes.key!r}"
        else:
            paths.carried[id(step)] = boxes
        remade = any(step_name(later) == "MaskToBoxd" for later in steps[at:])
        if at >= front and not remade and not (at < crop and converter):
            paths.left_behind[id(step)] = boxes
    return paths


def _moves_only_the_image(step: Any, boxes: BoxKeys) -> bool:
    if not isinstance(step, mt.MapTransform) or boxes.key in step.keys or boxes_in(step):
        return False
    is_spatial = isinstance(step, mt.LazyTrait) or any(".spatial." in kind.__module__ for kind in type(step).__mro__)
    return (is_spatial or moves_voxels(step)) and boxes.images[0] in step.keys


def _may_convert(step: Any, boxes: BoxKeys) -> bool:
    if isinstance(step, mt.Compose):
        return any(_may_convert(inner, boxes) for inner in step.transforms)
    is_foreign = not type(step).__module__.startswith("monai") or "Lambda" in step_name(step)
    return boxes.key in getattr(step, "keys", ()) and (is_foreign or step_name(step).startswith(_CONVERSIONS))
