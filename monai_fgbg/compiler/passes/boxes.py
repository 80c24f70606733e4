"""Which geometric steps of a chain the detection boxes of its cropper can follow."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from ...patches.boxes import BoxKeys
from ...runtime.program import Step

_CONVERSIONS = ("ConvertBox", "AffineBoxTo")  # MONAI's steps on the far side of which boxes are not corners in voxels


class BoxPaths(NamedTuple):
    """By the id of a transform: the boxes that it moves if it is folded, or why it is not folded, or what it leaves."""

    carried: dict[int, BoxKeys]
    obstacles: dict[int, str]
    left_behind: dict[int, BoxKeys]

    def of(self, steps: Sequence[Step]) -> BoxKeys | None:
        return next((self.carried[id(step.transform)] for step in steps if id(step.transform) in self.carried), None)


def box_paths(steps: Sequence[Step]) -> BoxPaths:
    paths = BoxPaths({}, {}, {})
    croppers = {at: step.boxes for at, step in enumerate(steps) if step.boxes}
    front = len(list(itertools.takewhile(lambda step: step.is_fixed, steps)))
    for at, step in enumerate(steps if croppers else ()):
        crop = max((each for each in croppers if each <= at), default=min(croppers))
        boxes, name = croppers[crop], id(step.transform)
        if not any(_moves_only_the_image(leaf, boxes) for leaf in step.leaves()):
            continue
        between = steps[at + 1 : crop] if at < crop else steps[crop + 1 : at]
        converter = next(
            (other for other in between if any(_may_convert(leaf, boxes) for leaf in other.leaves())), None
        )
        if at < front:
            paths.obstacles[name] = f"the boxes {boxes.key!r} count in the voxels of its result"
        elif converter is not None:
            paths.obstacles[name] = f"{converter.name} may change the form of the boxes {boxes.key!r}"
        else:
            paths.carried[name] = boxes
        remade = any(later.name == "MaskToBoxd" for later in steps[at:])
        if at >= front and not remade and not (at < crop and converter):
            paths.left_behind[name] = boxes
    return paths


def _moves_only_the_image(step: Step, boxes: BoxKeys) -> bool:
    return step.is_spatial and not step.boxes and boxes.images[0] in step.keys and boxes.key not in step.keys


def _may_convert(step: Step, boxes: BoxKeys) -> bool:
    return boxes.key in step.keys and (step.is_users_code or step.name.startswith(_CONVERSIONS))
