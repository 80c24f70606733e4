"""What `accelerate` did with each step of a chain."""

from __future__ import annotations

import copy
import time
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from monai.transforms import Compose

from .._core.compiled import is_numba_installed
from ..ops.fields import Noise
from ..ops.moves import Crop, Flip, FlipAnyAxis, QuarterTurns
from ..ops.op import KeyedOp, Kind
from ..ops.warps import WarpOp
from ..patches.boxes import BoxKeys
from ..runtime.compose import is_cacheable, with_steps
from ..runtime.fused import Fused
from ..runtime.program import Group, Step, crops_in, leaves_of
from .frontend.copies import own_copy

CACHED, FOLDED, AS_IT_IS = "cached", "folded", "run as it is"
_REPEATS = 3


class Line(NamedTuple):
    """One step. `stage` is the position of the step that does its work in the accelerated chain."""

    name: str
    status: str
    reason: str
    stage: int
    whole_volume: bool = False  # it passes over a whole volume at each fetch
    milliseconds: float | None = None
    leaves_boxes: bool = False  # it moves the image, and the detection boxes do not follow
    is_unavoidable: bool = False  # no other order of the steps would spare that pass over a whole volume

    @property
    def is_added(self) -> bool:
        """Whether the step is one that `accelerate` has added, and not one of the user's."""
        return self.name.startswith("(")


class Report:
    """Print it, or go through its `lines`. Call it with a case for a report with times."""

    def __init__(self, lines: Sequence[Line], chain: Compose) -> None:
        self.lines, self._chain = tuple(lines), chain

    def __call__(self, case: Any) -> Report:
        """Time each step on `case`. The random state of the chain stays as it is."""
        chain = own_copy(self._chain, {})
        data, times = case, []
        for step in chain.transforms:
            alone, taken = with_steps(chain, [step]), []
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


_AFTER_THE_CROP = "move it after the crop"


class Remark(NamedTuple):
    """A line of the report before its stage is known."""

    name: str
    status: str
    reason: str
    whole_volume: bool = False
    leaves_boxes: bool = False
    is_unavoidable: bool = False

    def line(self, stage: int) -> Line:
        return Line(*self[:3], stage, self.whole_volume, None, *self[4:])


def as_it_is(step: Step, reason: str, cropped: bool, left: BoxKeys | None) -> Remark:
    whole = not cropped and (step.scans or not step.crops) and not isinstance(step.transform, Fused)
    if whole and step.crops:
        reason += ". It scans a whole volume at each fetch; give it indices from the cached front"
    elif whole:
        wrap = ", or wrap it in Lambda so that it is cached" if step.is_plain_function else ""
        reason += f". It gets the whole volume at each fetch; {_AFTER_THE_CROP}{wrap}"
    if left is not None:
        reason += f". It moves the image but not the boxes {left.key!r}; use MONAI's box transforms instead"
    is_weighted = isinstance(step.op, Crop) and step.op.weights_key is not None
    return Remark(step.name, AS_IT_IS, reason, whole, left is not None, is_weighted)


def folded(groups: Sequence[Group], cropped: bool) -> Iterator[Remark]:
    """For the groups of one stage, whose input is `cropped` already or not."""
    members = [(group, step) for group in groups for step in group.steps]
    ends = [at for at, (_, step) in enumerate(members) if step.crops or (isinstance(step.op, WarpOp) and step.op.crops)]
    crop_at = -1 if cropped else min(ends, default=None)
    has_said = False
    for at, (group, step) in enumerate(members):
        if at == crop_at and crops_in([step]):
            yield _of_first_crop(
                step, group, [each for own, each in members[:at] if own is not group or not group.on_source]
            )
        elif crop_at is None and step.op is not None and (step.children or step.op.kind is not Kind.BOOKKEEPING):
            reason = f"into a pass over the whole volume at each fetch; {_AFTER_THE_CROP}"
            yield Remark(step.name, FOLDED, reason + _hints(step, group), whole_volume=not has_said)
            has_said = True
        elif crop_at is not None and at < crop_at and (work := _whole_volume_work(step)):
            yield Remark(step.name, FOLDED, f"{work}, which is the whole volume; {_AFTER_THE_CROP}", whole_volume=True)
        else:
            yield Remark(step.name, FOLDED, _where(step, crop_at is not None and at < crop_at) + _hints(step, group))


def _whole_volume_work(step: Step) -> str | None:
    return next(
        filter(None, (leaf.op.whole_volume_work() for leaf in step.leaves() if isinstance(leaf.op, KeyedOp))), None
    )


def _where(step: Step, before_the_crop: bool) -> str:
    assert step.op is not None
    if isinstance(step.op, Crop):
        return "each patch is read and written once"
    if step.children:
        return "what it chooses is folded"
    if step.op.kind is Kind.BOOKKEEPING:
        return "it copies nothing"
    if step.op.merges if isinstance(step.op, WarpOp) else step.joins or step.moves_voxels:
        return "into the crop" if before_the_crop else "into the copy of the patch"
    where = "the box that a patch needs" if before_the_crop else "the patch"
    return f"one pass over {where}, " + (
        "on a Numba kernel" if is_numba_installed() else "in plain torch, since Numba is not installed"
    )


def _hints(step: Step, group: Group) -> str:
    ops = [leaf.op for leaf in step.leaves()]
    if any(isinstance(op, Noise) and not op.is_counted for op in ops):
        return "; fast_noise=True would draw it faster"
    if isinstance(step.op, WarpOp) and step.op.can_merge and not step.op.merges and not step.children:
        return "; resample_once=True would share one pass among the warps"
    return ""


def _of_first_crop(step: Step, group: Group, earlier: Sequence[Step]) -> Remark:
    reason = "each patch is read and written once"
    for crop in crops_in([step]):
        if crop.weights_key is not None:
            reason += ". It sums the whole weight map at each fetch; a label cropper would need only cached indices"
            return Remark(step.name, FOLDED, reason, whole_volume=True, is_unavoidable=True)
        if crop.scans_label:
            reason += ". It scans the whole label at each fetch; move the steps that are not cached after the crop"
            return Remark(step.name, FOLDED, reason, whole_volume=True)
        if changing := [leaf for leaf in leaves_of(earlier) if crop.indexed and _changes(leaf, crop)]:
            once = ", or pass resample_once=True" * (not group.resample_once and all(leaf.joins for leaf in changing))
            names = " or ".join(dict.fromkeys(leaf.name for leaf in changing))
            reason += f". It scans a whole volume again whenever {names} fires; {_AFTER_THE_CROP}{once}"
            return Remark(step.name, FOLDED, reason, whole_volume=True)
    return Remark(step.name, FOLDED, reason)


def _changes(step: Step, crop: Crop) -> bool:
    """Whether `step` can make the cached indices of `crop` useless."""
    touched: frozenset[Hashable] = crop.scanned & set(step.keys)
    if isinstance(step.op, (Flip, FlipAnyAxis, QuarterTurns)) and crop.turns_indices and touched == crop.scanned:
        return False
    return bool(touched) and step.op is not None and step.op.kind is not Kind.BOOKKEEPING
