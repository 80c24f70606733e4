"""From the steps of a chain to the stages that do their work, with a line of the report for each."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence
from typing import Any

import monai.transforms as mt

from ..transforms.center_cropper import CenterCropperd
from ..transforms.to_volume import ToVolumed
from ..transforms.weighted_crop import RandWeightedCropd
from .filters import with_kernel
from .folding import Policy
from .front import Copied, Deferring, Indexing, Protected
from .fused import Fused, FusedSamples
from .generators import Drawing, is_users_code
from .indexing import add_indexer, scans_at_each_call, serves, with_compact_indexer
from .report import AS_IT_IS, CACHED, FOLDED, Line
from .rules import kind_of
from .rules.rule import PAD
from .splitting import is_cacheable, leaves, step_name
from .swapping import is_ours, parts
from .traits import can_fuse, is_cropper, may_write, reads_whole_volume

_SAME = "it is the same at every fetch"
_TRUSTED = "it does not say that it is random"
_SCANS = "scans the whole label at each fetch; move the steps that are not cached after the crop"


class Staging:
    """Goes through flat `steps` from left to right. In a `lazy` chain, crops stay pending as MONAI's do."""

    def __init__(self, steps: Sequence[Any], policy: Policy, lazy: bool) -> None:
        self.stages: list[Any] = []
        self.lines: list[Line] = []
        self._policy, self._lazy, self._cropped = policy, lazy, False
        self._views_of: list[Any] = []  # the crops whose patches may still be views of their volume
        waiting = list(steps)
        while (at := next((at for at, step in enumerate(waiting) if can_fuse(step)), None)) is not None:
            waiting = self._add_crop(waiting[:at], waiting[at], waiting[at + 1 :])
        self._add_others(waiting)
        self._end_views()

    def _add(self, stage: Any, *lines: tuple[Any, str, str], whole_volume: Any = None) -> None:
        """`whole_volume` is the step of `lines`, if any, that passes over a whole volume at each fetch."""
        for step, status, reason in lines:
            name = step if isinstance(step, str) else step_name(step)
            left = self._policy.boxes.left_behind.get(id(step)) if status == AS_IT_IS else None
            if left is not None:
                reason += f". It moves the image but not the boxes {left.key!r}; use MONAI's box transforms instead"
            elif status == CACHED and id(step) in self._policy.boxes.obstacles:
                reason += f"; {self._policy.boxes.obstacles[id(step)]}"
            line = Line(name, status, reason, len(self.stages), step is whole_volume, leaves_boxes=left is not None)
            self.lines.append(line)
        self.stages.append(stage)

    def _in_front(self) -> bool:
        return all(map(is_cacheable, self.stages))

    def _add_others(self, steps: Sequence[Any]) -> None:
        waiting = list(steps)
        while waiting:
            if self._in_front() and is_cacheable(waiting[0]):
                self._add(waiting[0], (waiting[0], CACHED, _TRUSTED if is_users_code(waiting.pop(0)) else _SAME))
            elif run := self._policy.run_after(waiting, None):
                self._add_run(run)
                waiting = waiting[len(run) :]
            else:
                self._add_as_it_is(waiting.pop(0))

    def _add_run(self, run: list[Any]) -> None:
        """Steps that fold into one copy, with no crop among them."""
        self._end_views()
        fused = Fused((), None, run, False, self._policy.resample_once, self._policy.boxes.of(run))
        crops = any(getattr(getattr(step, "rand_affine", None), "spatial_size", None) for step in run)
        if self._cropped or crops:
            reason, whole = "into one copy of the patch", None
        else:
            reason, whole = "into one copy of the whole volume at each fetch; move it after the crop", run[0]
        self._protect(fused.keys, None)
        self._add(fused, *((step, FOLDED, reason) for step in run), whole_volume=whole)
        self._cropped |= crops

    def _add_as_it_is(self, step: Any) -> None:
        if not (self._lazy and isinstance(step, mt.LazyTrait) and not any(map(may_write, leaves(step, True)))):
            self._end_views()
        croppers = [inner for inner in leaves(step, any_order=True) if is_cropper(inner)]
        reason = self._policy.why_not(step) or "a pad folds only right before a crop, if its indices can be cached"
        if (quickened := with_kernel(step)) is not None:
            step, reason = quickened, "it needs the whole patch; float32 on the CPU goes through a Numba kernel"
        if isinstance(step, Drawing):
            reason = f"it draws from {step.generator}, so it is not cached"
        if croppers:
            are_ours = all(map(is_ours, croppers))
            reason = "it is a crop that takes no other steps in" if are_ours else "it is not a cropper of monai_fgbg"
        scans = any(map(reads_whole_volume, croppers))
        whole = not self._cropped and (scans or not croppers) and not isinstance(step, Fused)
        if whole and croppers:
            reason += ". It scans a whole volume at each fetch; give it indices from the cached front"
        elif whole:
            wrap = "" if isinstance(step, mt.Transform) else ", or wrap it in Lambda so that it is cached"
            reason += f". It gets the whole volume at each fetch; move it after the crop{wrap}"
        self._add(step, (step, AS_IT_IS, reason), whole_volume=step if whole else None)
        self._views_of += [inner for inner in croppers if not isinstance(inner, Fused)] if not self._cropped else []
        self._cropped |= bool(croppers)

    def _end_views(self) -> None:
        if self._views_of:
            keys = list(dict.fromkeys(key for step in self._views_of for key in getattr(step, "keys", ())))
            self._views_of = []
            self._add(Copied(keys), ("(copy)", AS_IT_IS, "added, so that no later step can write into a cache"))

    def _protect(self, keys: Sequence[Hashable], weights_key: Hashable) -> None:
        if self._in_front() and not any(isinstance(stage, Protected) for stage in self.stages):
            from_files = any(isinstance(stage, mt.LoadImaged) for stage in self.stages)
            line = "(Volumes)", CACHED, "added, so that no cache copies whole volumes"
            self._add(Protected(keys, weights_key, from_files), line)

    def _add_crop(self, earlier: list[Any], cropper: Any, later: list[Any]) -> list[Any]:
        """Add all up to `cropper` and what folds into it, and return the steps that remain."""
        earlier = with_compact_indexer(earlier, cropper)
        run = [] if self._policy.obstacle else self._policy.run_before(earlier, cropper, self._in_front())
        self._add_others(earlier[: len(earlier) - len(run)])
        on_source, deferred_steps = self._add_front(run, cropper)
        if self._policy.obstacle is not None:
            self._add_as_it_is(cropper)
            return later

        self._end_views()
        before = [step for step in run if not serves(step, cropper)][deferred_steps:]
        after = self._policy.run_after(later, cropper.keys)
        for part in parts(cropper)[1:]:
            part._copy = True  # for input that the kernels cannot read
        kind = FusedSamples if isinstance(cropper, mt.MultiSampleTrait) else Fused
        slow = not self._cropped and reads_whole_volume(cropper)
        reason = "each patch is read and written once"
        if slow and isinstance(cropper, RandWeightedCropd):
            reason += ". It sums the whole weight map at each fetch; a label cropper would need only cached indices"
        elif slow:
            reason += f". It {_SCANS}"
        fused = kind(before, cropper, after, on_source, self._policy.resample_once, self._policy.boxes.of([cropper]))
        lines = [(step, FOLDED, reason if step is cropper else "into the crop") for step in fused.steps]
        self._add(fused, *lines, whole_volume=cropper if slow else None)
        self._cropped = True
        return later[len(after) :]

    def _add_front(self, run: list[Any], cropper: Any) -> tuple[bool, int]:
        """Add the fixed steps of `run` and the indexer. Return whether indices count in the source, and how many."""
        indexer = next((step for step in run if serves(step, cropper)), None)
        steps = [step for step in run if step is not indexer]
        in_front = self._in_front()
        fixed = list(itertools.takewhile(is_cacheable, steps)) if in_front else []
        exact = all(kind_of(step) == PAD for step in steps) and len(steps) < 2 and cropper.cropper._padding is None
        indexed = not isinstance(cropper, CenterCropperd) or (hasattr(cropper, "label_key") and in_front)
        on_source = bool(steps) and not (exact and indexed)
        weights_key = getattr(cropper, "w_key", None)
        for at, step in enumerate(fixed):
            if all(kind_of(later) == PAD for later in fixed[at:]):
                self._protect(cropper.keys, weights_key)
            if any(isinstance(stage, (Protected, ToVolumed)) for stage in self.stages):
                self._add(Deferring(step), (step, FOLDED, "into the crop"))
            else:
                self._add(Deferring(step), (step, CACHED, f"{_SAME}; on Volumes it is folded into the crop"))
        if indexer is not None:
            line = (indexer, CACHED, _SAME) if in_front else (indexer, AS_IT_IS, f"it {_SCANS}")
            whole = None if in_front or self._cropped else indexer
            self._add(Indexing(indexer, on_source) if fixed else indexer, line, whole_volume=whole)
        elif in_front and scans_at_each_call(cropper):
            added = add_indexer(cropper)
            line = f"({step_name(added)})", CACHED, "added, so that the label is scanned once"
            self._add(Indexing(added, on_source), line)
        if self._policy.obstacle is None:
            self._protect(cropper.keys, weights_key)
        return on_source, len(fixed)
