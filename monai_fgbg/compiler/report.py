"""What `accelerate` did with each step of a chain."""

from __future__ import annotations

import copy
import time
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from .._core.compiled import is_numba_installed
from ..ops.moves import Crop
from ..ops.op import Kind
from ..runtime.fused import Fused
from ..runtime.program import (
    Group,
    Node,
    Placement,
    Program,
    Step,
    crops_in,
    has_patches,
    is_in_front,
    leaves_of,
    nodes_by_stage,
    steps_of,
)
from ..transforms.compose import is_cacheable
from .checks import Checked
from .fixed_steps import FoldingCompose
from .front import Protected
from .frontend.copies import own_copy

CACHED, FOLDED, AS_IT_IS = "cached", "folded", "run as it is"
_REPEATS = 3
_AFTER_THE_CROP, _NO_CROP = "move it after the crop", "the chain has no crop that we know"
_BOX_CROPPER = "it is MONAI's cropper for boxes; those of monai_fgbg take a box_key, and read only the patch"


class Line(NamedTuple):
    """What became of one step of the user's chain.

    `stage` is the position of the step that does its work in the accelerated chain.
    """

    name: str
    status: str
    reason: str
    stage: int
    whole_volume: bool = False  # it passes over a whole volume at each fetch
    milliseconds: float | None = None
    leaves_boxes: bool = False  # it moves the image, and the detection boxes do not follow
    is_unavoidable: bool = False  # no other order of the steps would spare that pass over a whole volume
    is_folded: bool = False  # our code has done all its work so far, whether it is cached or not
    fallbacks: Mapping[str, int] = {}  # for each reason, on how many samples a step that can be folded has run as it is

    @property
    def is_added(self) -> bool:
        """Whether the step is one that `accelerate` has added, and not one of the user's."""
        return self.name.startswith("(")


class Report:
    """What `accelerate` did with each step.

    Print it, or go through its `lines`. Call it with a case for a report with times.
    """

    def __init__(self, lines: Sequence[Line], chain: FoldingCompose) -> None:
        self.lines, self._chain = tuple(lines), chain

    def __call__(self, case: Any) -> Report:
        """Time each step on `case`. The random state of the chain stays as it is."""
        chain = own_copy(self._chain, {})
        data, times = case, []
        for at, step in enumerate(chain.transforms):
            alone, taken = chain.part(at, at + 1), []
            for _ in range(1 if is_cacheable(step) else _REPEATS):  # the first call may compile a kernel
                given = copy.deepcopy(data)  # a step may work in place
                start = time.perf_counter()
                result = alone(given)
                if torch.cuda.is_initialized():
                    torch.cuda.synchronize()
                taken.append(1000 * (time.perf_counter() - start))
            data = result
            times.append(min(taken))
        first_lines = {line.stage: line for line in reversed(self.lines)}
        timed = [
            line._replace(milliseconds=times[line.stage]) if first_lines[line.stage] is line else line
            for line in self.lines
        ]
        return Report(timed, self._chain)

    def __str__(self) -> str:
        timed = any(line.milliseconds is not None for line in self.lines)
        width = max([len(line.name) for line in self.lines], default=0)
        rows = []
        for line in self.lines:
            time_taken = f"{'same pass':>12}  " if line.milliseconds is None else f"{line.milliseconds:9.2f} ms  "
            rows.append(
                f"{line.name:{width}}  {line.status:{len(AS_IT_IS)}}  {time_taken if timed else ''}{line.reason}"
            )
        return "\n".join(rows) or "The chain has no steps."

    __repr__ = __str__


def lines_of(program: Program, is_cached: bool = True) -> list[Line]:
    """A line for each step of `program`, which says what has become of it so far, and why.

    Unless its front `is_cached`, the steps of that are only folded or not.
    """
    lines: list[Line] = []
    earlier: list[Node] = []
    stages = nodes_by_stage(program)
    for stage, nodes in enumerate(stages):
        cropped = has_patches(earlier) or any(leaf.traits.crops_boxes for leaf in leaves_of(steps_of(earlier)))
        later = steps_of(node for own in stages[stage:] for node in own)
        advice = _AFTER_THE_CROP if any(step.gives_patches or step.traits.crops_boxes for step in later) else _NO_CROP
        steps = [step for step in steps_of(nodes) if not isinstance(step.transform, Checked)]
        if isinstance(nodes[0], Step):
            planned = [_of_step(step, earlier, cropped, advice, is_cached) for step in steps]
        else:
            planned = list(_of_groups([node for node in nodes if isinstance(node, Group)], cropped, advice))
        own = list(map(_with_log, planned, steps))
        lines += [line._replace(stage=stage) for line in own]
        earlier += nodes
    return lines


def _with_log(line: Line, step: Step) -> Line:
    """`line` with what has happened to its `step` at run time."""
    fallbacks, differences = Counter[str](), []
    for leaf in step.leaves():
        inner = "" if leaf is step else f"of its {leaf.name}, "
        fallbacks.update({inner + reason: count for reason, count in leaf.log.fallbacks.copy().items()})
        differences += [inner + leaf.log.difference] if leaf.log.difference and not leaf.log.fallbacks else []
    causes = [f"on {count:,} sample(s), because {reason}" for reason, count in sorted(fallbacks.items())]
    if causes := causes + [f"because {difference}" for difference in differences]:
        if line.status == CACHED:
            line = line._replace(reason=f"{line.reason.partition('; ')[0]}; it runs as it is {'; '.join(causes)}")
        else:
            line = line._replace(status=AS_IT_IS, reason="; ".join(causes))
    line = line._replace(is_folded=(line.is_folded or line.status == FOLDED) and not causes, fallbacks=dict(fallbacks))
    return corrected(line, [how for leaf in step.leaves() for how in leaf.log.corrections.copy()])


def corrected(line: Line, corrections: Sequence[str]) -> Line:
    """`line` with the ways in which its step departs from MONAI's, because that would be wrong."""
    return line._replace(reason="; ".join([line.reason, *(f"corrected: {each}" for each in corrections)]))


def _line(step: Step, status: str, reason: str, **flags: Any) -> Line:
    return Line(step.name, status, reason, 0, **flags)


def _of_step(step: Step, earlier: Sequence[Node], cropped: bool, advice: str, is_cached: bool) -> Line:
    is_folded = any(leaf.exact for leaf in step.leaves())
    if step.is_added:
        return _line(step, CACHED if is_in_front(step) else AS_IT_IS, step.reason)
    if not is_in_front(step):
        line = _of_unfolded(step, cropped, advice)
        where = "a pass over each patch" if cropped else f"a pass over the whole volume at each fetch; {advice}"
        return line._replace(status=FOLDED, reason=f"into {where}{_hints(step)}") if is_folded else line
    if not is_cached and step.placement is Placement.CACHED:
        reason = "on the whole volume" + _hints(step) if is_folded else step.reason or "it is a chain of such steps"
        return _line(step, FOLDED if is_folded else AS_IT_IS, reason)
    reason = "it does not say that it is random" if step.traits.is_users_code else "it is the same at every fetch"
    if step.placement is Placement.DEFERRED:
        if any(each.traits.loads == "Volumes" or isinstance(each.transform, Protected) for each in steps_of(earlier)):
            return _line(step, FOLDED, "into the crop")
        reason += "; on Volumes it is folded into the crop"
    notes = [reason, step.box_path.obstacle, "it is folded" + _hints(step) if is_folded else None]
    return _line(step, CACHED, "; ".join(filter(None, notes)), is_folded=is_folded)


def _of_unfolded(step: Step, cropped: bool, advice: str) -> Line:
    reason, traits, left = step.reason, step.traits, step.box_path.left_behind
    if traits.crops_boxes:
        return _line(step, AS_IT_IS, _BOX_CROPPER, whole_volume=not cropped, is_unavoidable=True)
    whole = not cropped and (traits.scans or not traits.crops) and not isinstance(step.transform, Fused)
    if whole and traits.crops:
        reason += ". It scans a whole volume at each fetch; give it indices from the cached front"
    elif whole:
        wrap = ". If it is not random, wrap it in Lambda so that it is cached" if traits.is_plain_function else ""
        reason += f". It gets the whole volume at each fetch; {advice}{wrap}"
    if left is not None:
        reason += f". It moves the image but not the boxes {left.key!r}; use MONAI's box transforms instead"
    is_weighted = step.crop is not None and step.crop.weights_key is not None
    return _line(step, AS_IT_IS, reason, whole_volume=whole, leaves_boxes=left is not None, is_unavoidable=is_weighted)


def _of_groups(groups: Sequence[Group], cropped: bool, advice: str) -> Iterator[Line]:
    """The lines for the groups of one stage, whose input is `cropped` already or not."""
    members = [(group, step) for group in groups for step in group.steps]
    crop_at = -1 if cropped else next((at for at, (_, step) in enumerate(members) if step.gives_patches), None)
    has_said = False
    for at, (group, step) in enumerate(members):
        assert step.op is not None
        if at == crop_at and crops_in([step]):
            yield _of_first_crop(
                step, group, [each for own, each in members[:at] if own is not group or not group.on_source]
            )
        elif crop_at is None and (step.children or not step.op.kind.is_bookkeeping):
            reason = f"into a pass over the whole volume at each fetch; {advice}"
            yield _line(step, FOLDED, reason + _hints(step), whole_volume=not has_said)
            has_said = True
        elif crop_at is not None and at < crop_at and (work := _whole_volume_work(step)):
            yield _line(step, FOLDED, f"{work}, which is the whole volume; {_AFTER_THE_CROP}", whole_volume=True)
        else:
            yield _line(step, FOLDED, _where(step, crop_at is not None and at < crop_at) + _hints(step))


def _whole_volume_work(step: Step) -> str | None:
    return next(filter(None, (leaf.op.whole_volume_work() for leaf in step.leaves() if leaf.op)), None)


def _where(step: Step, before_the_crop: bool) -> str:
    assert step.op is not None
    if step.crop is not None:
        return "each patch is read and written once"
    if step.children:
        return "what it chooses is folded"
    if step.op.kind.is_bookkeeping:
        return "it copies nothing"
    if step.op.is_merged if step.kind is Kind.WARP else step.can_merge or step.moves_voxels:
        return "into the crop" if before_the_crop else "into the copy of the patch"
    where = "the box that a patch needs" if before_the_crop else "the patch"
    return f"one pass over {where}, " + (
        "on a Numba kernel" if is_numba_installed() else "in plain torch, since Numba is not installed"
    )


def _hints(step: Step) -> str:
    if any(leaf.op is not None and leaf.op.has_faster_noise for leaf in step.leaves()):
        return "; fast_noise=True would draw it faster"
    if step.exact is not None and not is_numba_installed():
        return "; the extra monai_fgbg[numba] would make it faster"
    if is_in_front(step):
        return ""
    can_merge = step.op is not None and not step.op.is_merged and step.op.merged() is not None
    return "; resample_once=True would make it one pass with the crop and any other warp" if can_merge else ""


def _of_first_crop(step: Step, group: Group, earlier: Sequence[Step]) -> Line:
    reason = "each patch is read and written once"
    for crop in crops_in([step]):
        if crop.weights_key is not None:
            reason += ". It sums the whole weight map at each fetch; a label cropper would need only cached indices"
            return _line(step, FOLDED, reason, whole_volume=True, is_unavoidable=True)
        if crop.scans_label:
            reason += ". It scans the whole label at each fetch; move the steps that are not cached after the crop"
            return _line(step, FOLDED, reason, whole_volume=True)
        if changing := [leaf for leaf in leaves_of(earlier) if crop.late_index_keys and _changes(leaf, crop)]:
            once = ", or pass resample_once=True" * (
                not group.resample_once and all(leaf.can_merge for leaf in changing)
            )
            names = " or ".join(dict.fromkeys(leaf.name for leaf in changing))
            reason += f". It scans a whole volume again whenever {names} fires; {_AFTER_THE_CROP}{once}"
            return _line(step, FOLDED, reason, whole_volume=True)
    return _line(step, FOLDED, reason)


def _changes(step: Step, crop: Crop) -> bool:
    """Whether `step` can make the cached indices of `crop` useless."""
    touched: frozenset[Hashable] = crop.scanned & set(step.keys)
    if step.op is not None and step.op.only_reorients and crop.turns_indices and touched == crop.scanned:
        return False
    return bool(touched) and step.op is not None and not step.op.kind.is_bookkeeping
