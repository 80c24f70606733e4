"""From the steps of a chain to the stages that do their work, with a line of the report for each."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import monai.transforms as mt
import torch

from ...ops.bookkeeping import Convert, Rearrange
from ...ops.intensities import IntensityMapOp
from ...ops.moves import Crop
from ...ops.op import Kind
from ...ops.warps import WarpOp
from ...runtime.compose import is_cacheable, step_name
from ...runtime.fused import Fused, FusedSamples, array_keys_of
from ...runtime.program import Group, Step, Transform, crops_in, leaves_of
from ...runtime.trace_ids import Retraced
from ...transforms.to_volume import ToVolumed
from ..front import Copied, Deferring, Indexing, Protected, Unstored
from ..frontend.copies import parts
from ..report import AS_IT_IS, CACHED, FOLDED, Line, Remark, as_it_is, folded
from .groups import Policy, is_pad
from .indices import add_indexer, serves, with_compact_indexer

_SAME = "it is the same at every fetch"
_PROTECTED = Remark("(Volumes)", CACHED, "added, so that no cache copies whole volumes")


@dataclass
class _Item:
    """A stage, or a group that shares one with the groups next to it."""

    work: Group | Transform
    remarks: Sequence[Remark] = ()
    step: Step | None = None  # that it runs as it is


class Staging:
    """Goes through flat `steps` from left to right.

    What it adds to the cached front decides the names of stored entries, so new additions must be `Unstored`.
    """

    def __init__(self, steps: Sequence[Step], policy: Policy) -> None:
        self._items: list[_Item] = []
        self._policy, self.crops = policy, False
        self._views_of: list[Step] = []  # the crops whose patches may still be views of their volume
        waiting = list(steps)
        while (at := next((at for at, step in enumerate(waiting) if isinstance(step.op, Crop)), None)) is not None:
            waiting = self._add_crop(waiting[:at], waiting[at], waiting[at + 1 :])
        self._add_others(waiting)
        self._end_views()
        self._add_unstored_front()
        self._mark_scanned_keys()
        self.unfolded = [item.step for item in self._items if item.step is not None]
        if traced := [step for step in self.unfolded[self._count_cached() :] if step.user_ids]:
            retraced = Retraced([step.transform for step in traced], [step.user_ids for step in traced])
            self._add(retraced, Remark("(trace)", AS_IT_IS, "added, so that your own chain can invert the result"))
        self.stages, self.lines = self._assembled()

    def _add(self, work: Group | Transform, *remarks: Remark, step: Step | None = None) -> None:
        self._items.append(_Item(work, remarks, step))

    def _front(self) -> list[_Item]:
        return list(itertools.takewhile(lambda item: is_cacheable(item.work), self._items))

    def _count_cached(self) -> int:
        return sum(item.step is not None for item in self._front())

    def _in_front(self) -> bool:
        return len(self._front()) == len(self._items)

    def _has(self, *kinds: type) -> bool:
        return any(isinstance(item.work, kinds) for item in self._items)

    def _add_others(self, steps: Sequence[Step]) -> None:
        waiting, policy = list(steps), self._policy
        while waiting:
            step, run = waiting[0], None
            if self._in_front() and step.is_fixed:
                self._add(step.transform, self._cached(step), step=step)
            elif run := policy.run_after(waiting, None, self.crops):
                self._protect(list(dict.fromkeys(key for each in run for key in each.keys)), None)
                self._add_group(Group(tuple(run), policy.boxes.of(run), policy.resample_once))
            elif reason := policy.why_not(step):
                self._add_as_it_is(step, reason)
            else:
                self._add_group(Group((step,), policy.boxes.of([step])))
            waiting = waiting[len(run or [step]) :]

    def _cached(self, step: Step, further: str = "") -> Remark:
        reason = "it does not say that it is random" if step.is_users_code else _SAME
        obstacle = self._policy.boxes.obstacles.get(id(step.transform))
        return Remark(step.name, CACHED, reason + further + (f"; {obstacle}" if obstacle else ""))

    def _add_group(self, group: Group) -> None:
        self._end_views()
        for crop in crops_in(group.steps):
            for part in parts(crop.cropper)[1:]:
                part._copy = True  # for input that the kernels cannot read
        self._add(group)
        self.crops |= any(step.crops for step in group.steps) or _has_fixed_size(group)

    def _add_as_it_is(self, step: Step, reason: str) -> None:
        if not (self._policy.lazy and step.can_be_lazy and not step.may_write):
            self._end_views()
        remark = as_it_is(step, reason, self.crops, self._policy.boxes.left_behind.get(id(step.transform)))
        self._add(step.transform, remark, step=step)
        if not self.crops:
            self._views_of += [leaf for leaf in step.leaves() if leaf.crops and not isinstance(leaf.transform, Fused)]
        self.crops |= step.crops

    def _end_views(self) -> None:
        if self._views_of:
            keys = list(dict.fromkeys(key for step in self._views_of for key in step.keys))
            self._views_of = []
            self._add(Copied(keys), Remark("(copy)", AS_IT_IS, "added, so that no later step can write into a cache"))

    def _protect(self, keys: Sequence[Hashable], weights_key: Hashable) -> None:
        if self._in_front() and not self._has(Protected):
            self._add(Protected(keys, weights_key, self._has(mt.LoadImaged)), _PROTECTED)

    def _add_crop(self, earlier: list[Step], step: Step, later: list[Step]) -> list[Step]:
        """Add all up to the crop of `step` and the rest of its group, and return the steps that remain."""
        policy, crop = self._policy, step.op
        assert isinstance(crop, Crop)
        earlier = with_compact_indexer(earlier, crop)
        run = policy.run_before(earlier, crop, self._in_front())
        self._add_others(earlier[: len(earlier) - len(run)])
        steps = [each for each in run if not serves(each, crop)]
        fixed = list(itertools.takewhile(lambda each: each.is_fixed, steps)) if self._in_front() else []
        on_source = self._add_front(run, fixed, crop)
        if reason := policy.why_not(step):
            self._add_as_it_is(replace(step, scans=step.scans and not crop.index_keys), reason)
            return later
        after = policy.run_after(later, crop.keys, after_a_crop=True)
        boxes = step.boxes or policy.boxes.of([step])
        members = (*steps[len(fixed) :], step, *after)
        self._add_group(Group(members, boxes, policy.resample_once, on_source, _clipped_first(fixed)))
        return later[len(after) :]

    def _add_front(self, run: list[Step], fixed: list[Step], crop: Crop) -> bool:
        """Add the `fixed` steps of `run` and the indexer. Return whether indices count in the source."""
        indexer = next((step for step in run if serves(step, crop)), None)
        steps, in_front = [step for step in run if step is not indexer], self._in_front()
        exact = all(map(is_pad, steps)) and len(steps) < 2 and crop.cropper.cropper._padding is None
        indexed = not crop.draws_centers or (crop.label_key is not None and in_front)
        on_source = bool(steps) and not (exact and indexed)
        for at, step in enumerate(fixed):
            if all(map(is_pad, fixed[at:])):
                self._protect(crop.keys, crop.weights_key)
            remark = Remark(step.name, FOLDED, "into the crop")
            is_on_volumes = self._has(Protected, ToVolumed)
            self._add(
                Deferring(step.transform),
                remark if is_on_volumes else self._cached(step, "; on Volumes it is folded into the crop"),
            )
        if indexer is not None and in_front:
            self._add(Indexing(indexer.transform, on_source) if fixed else indexer.transform, self._cached(indexer))
        elif indexer is not None:
            self._add(
                indexer.transform, as_it_is(indexer, "it comes after a step that is not cached", self.crops, None)
            )
        elif in_front and crop.scans_label:
            added = add_indexer(crop.cropper)
            self._add(Indexing(added, on_source), _of_indexer(added))
        if not (self._policy.obstacle or self._policy.lazy):
            self._protect(crop.keys, crop.weights_key)
        return on_source

    def _add_unstored_front(self) -> None:
        """Indices and Volumes for the groups right after the front, where those do not begin with their crop."""
        front = self._front()
        items = list(itertools.takewhile(lambda item: isinstance(item.work, Group), self._items[len(front) :]))
        added: list[_Item] = []
        written: set[Hashable] = set()
        touched: set[Hashable] = set()
        casts: list[tuple[str, Hashable, torch.dtype]] = []

        def indexed(step: Step) -> Step:
            if isinstance(step.op, Rearrange):
                written.update(name for _, name in step.op.copies)
            elif isinstance(step.op, Convert):
                casts.extend((step.name, key, dtype) for key, dtype in step.op.dtypes.items() if dtype is not None)
            elif step.op is not None and step.op.kind is Kind.POINT and step.op.prob is None:
                written.update(step.keys)
            earlier = frozenset(touched)
            touched.update(step.keys)
            if not (isinstance(step.op, Crop) and step.op.scans_label) or step.op.scanned & written:
                return step
            if step.op.scanned & earlier and not step.op.scanned <= set(step.keys):
                return step  # a crop can tell only of its own keys what has become of them
            cropper = copy.copy(step.op.cropper)
            indexer = add_indexer(cropper, str(len(added)))
            added.append(_Item(Unstored(Indexing(indexer, on_source=False)), [_of_indexer(indexer)]))
            return replace(step, op=replace(step.op, indexed=cropper, casts=tuple(casts)))

        groups = [item.work for item in items if isinstance(item.work, Group)]
        for item, group in zip(items, groups):
            item.work = replace(group, steps=tuple(step.changing_leaves(indexed) for step in group.steps))
            if any(step.crops for step in group.steps):
                break
        protected = [key for item in front if isinstance(item.work, Protected) for key in item.work.keys]
        if keys := [key for key in array_keys_of(groups) if key not in protected]:
            weights = next((crop.weights_key for group in groups for crop in crops_in(group.steps)), None)
            added.append(_Item(Unstored(Protected(keys, weights, self._has(mt.LoadImaged))), [_PROTECTED]))
        self._items[len(front) : len(front)] = added

    def _mark_scanned_keys(self) -> None:
        """One voxel of a label more or less moves the centers that are drawn from it, so there no tie is rare."""
        scanned: set[Hashable] = set()

        def marked(step: Step) -> Step:
            if isinstance(step.op, WarpOp) and not step.op.merges and scanned & set(step.keys):
                return replace(step, op=replace(step.op, scanned=frozenset(scanned)))
            return step

        for item in reversed(self._items):
            if isinstance(group := item.work, Group):
                item.work = replace(group, steps=tuple(step.changing_leaves(marked) for step in group.steps))
                scanned.update(key for crop in crops_in(group.steps) for key in crop.scanned)
            elif item.step is not None and item.step.crops:
                scanned.update(item.step.keys)

    def _assembled(self) -> tuple[list[Transform], list[Line]]:
        stages: list[Transform] = []
        lines, cropped = [], False
        for are_groups, run in itertools.groupby(self._items, lambda item: isinstance(item.work, Group)):
            items = list(run)
            if not are_groups:
                for item in items:
                    assert not isinstance(item.work, Group)
                    lines += [remark.line(len(stages)) for remark in item.remarks]
                    stages.append(item.work)
                    cropped |= item.step is not None and item.step.crops and not item.step.is_fixed
                continue
            groups = [item.work for item in items if isinstance(item.work, Group)]
            steps = [step for group in groups for step in group.steps]
            lines += [remark.line(len(stages)) for remark in folded(groups, cropped)]
            makes_lists = any(isinstance(leaf.transform, mt.MultiSampleTrait) for leaf in leaves_of(steps))
            stages.append((FusedSamples if makes_lists else Fused)(groups))
            cropped |= any(step.crops for step in steps) or any(map(_has_fixed_size, groups))
        return stages, lines


def _of_indexer(indexer: object) -> Remark:
    return Remark(f"({step_name(indexer)})", CACHED, "added, so that the label is scanned once")


def _has_fixed_size(group: Group) -> bool:
    return any(isinstance(step.op, WarpOp) and step.op.crops for step in group.steps)


def _clipped_first(fixed: Sequence[Step]) -> frozenset[Hashable]:
    """The keys on which, of these deferred steps, a clip comes before the first that interpolates."""
    clipped: set[Hashable] = set()
    first: dict[Hashable, bool] = {}
    for step in fixed:
        if isinstance(step.op, IntensityMapOp) and step.op.intensity_map.clips:
            clipped.update(step.keys)
        elif isinstance(step.op, WarpOp):
            first = {key: key in clipped for key, mode in step.op.modes.items() if mode.linear} | first
    return frozenset(key for key, is_clipped in first.items() if is_clipped)
