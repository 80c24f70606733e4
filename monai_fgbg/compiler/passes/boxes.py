"""The pass that decides which geometric steps the detection boxes of a cropper can follow."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from ...patches.boxes import BoxKeys
from ...runtime.program import BoxPath, Program, Step, count_fixed

_CONVERSIONS = ("ConvertBox", "AffineBoxTo")  # MONAI's steps on the far side of which boxes are not corners in voxels


def follow_boxes(program: Program) -> Program:
    """Give its `box_path` to each step that moves the image of some boxes and not those."""
    steps = program.steps
    croppers = {at: step.boxes for at, step in enumerate(steps) if step.boxes}
    if not croppers:
        return program
    return program.with_nodes(replace(step, box_path=_path_at(at, steps, croppers)) for at, step in enumerate(steps))


def _path_at(at: int, steps: Sequence[Step], croppers: Mapping[int, BoxKeys]) -> BoxPath:
    crop = max((each for each in croppers if each <= at), default=min(croppers))
    boxes = croppers[crop]
    if not any(_moves_only_the_image(leaf, boxes) for leaf in steps[at].leaves()):
        return BoxPath()
    if at < count_fixed(steps):
        return BoxPath(obstacle=f"the boxes {boxes.key!r} count in the voxels of its result")
    between = steps[at + 1 : crop] if at < crop else steps[crop + 1 : at]
    converter = next((other for other in between if any(_may_convert(leaf, boxes) for leaf in other.leaves())), None)
    are_remade = any(later.name == "MaskToBoxd" for later in steps[at:]) or (at < crop and converter is not None)
    left_behind = None if are_remade else boxes
    if converter is None:
        return BoxPath(boxes, None, left_behind)
    return BoxPath(None, f"{converter.name} may change the form of the boxes {boxes.key!r}", left_behind)


def _moves_only_the_image(step: Step, boxes: BoxKeys) -> bool:
    return step.traits.is_spatial and not step.boxes and boxes.images[0] in step.keys and boxes.key not in step.keys


def _may_convert(step: Step, boxes: BoxKeys) -> bool:
    return boxes.key in step.keys and (step.traits.is_users_code or step.name.startswith(_CONVERSIONS))
