"""One step that does the work of a crop and of the steps around it, and touches each voxel once."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from monai.data import get_track_meta
from monai.transforms import InvertibleTransform, MapTransform, MultiSampleTrait, Randomizable, apply_transform
from monai.utils import MAX_SEED

from .._core.arrays import plain
from .._core.copies import replicate
from .._core.doubts import warn_once
from .._core.limits import require_paddable
from ..geometry.plan import Note, is_inside
from ..patches.boxes import BoxKeys
from ..patches.records import CropTrace
from ..patches.rendering import render
from ..patches.views import View, view_of
from ..transforms.options import Sample
from ..volumes.pending import with_pending_applied
from ..volumes.volume import Volume
from .placing import is_moved, on_one_grid, place
from .results import finished, inverse_of, loaded, resampled_back, was_resampled
from .rules import fold, input_obstacle, kind_of, moves_voxels, source_obstacle
from .rules.rule import WARP, Views
from .splitting import step_name


class Draft(NamedTuple):
    """All that was drawn for one case. No voxel of a patch has been read yet."""

    sample: dict[Hashable, Any]  # without the indices
    patches: list[Views]
    notes: Sequence[Note]
    resampled: bool
    unfolded: Sequence[Any]  # the steps that remain to be run as they are


class Fused(Randomizable, MapTransform, InvertibleTransform):
    """The random steps `before` a `cropper`, the cropper, and the steps `after` it. The cropper may be None.

    With `on_source`, the cropper's indices count in the voxels of the source. With `resample_once`, keys on different
    grids are brought to one. The `boxes` follow all steps.
    """

    def __init__(
        self,
        before: Sequence[Any],
        cropper: Any,
        after: Sequence[Any],
        on_source: bool,
        resample_once: bool,
        boxes: BoxKeys | None = None,
    ) -> None:
        self.boxes = boxes if cropper is None else cropper._boxes or boxes
        self.before, self.cropper, self.after = tuple(before), cropper, tuple(after)
        self.on_source, self.resample_once = on_source, resample_once
        keys = dict.fromkeys(key for step in self.steps for key in step.keys)
        MapTransform.__init__(self, tuple(keys), allow_missing_keys=False)
        self._warps = on_source or any(kind_of(step) == WARP for step in self.steps)

    @property
    def steps(self) -> tuple[Any, ...]:
        return (*self.before, *([] if self.cropper is None else [self.cropper]), *self.after)

    @property
    def _left(self) -> str:
        is_lone_move = self.boxes is not None and len(self.steps) == 1 and moves_voxels(self.steps[0])
        return " The detection boxes do not follow it." if is_lone_move else ""

    def __repr__(self) -> str:
        return f"Fused({', '.join(map(step_name, self.steps))})"

    def set_random_state(self, seed: int | None = None, state: np.random.RandomState | None = None) -> Fused:
        super().set_random_state(seed, state)
        for step in self.steps:
            if isinstance(step, Randomizable):
                step.set_random_state(int(self.R.randint(MAX_SEED, dtype="uint32")))
        return self

    def randomize(self, data: Any = None) -> None:
        """The steps draw during the call."""

    def _consumed_keys(self) -> tuple[Hashable, ...]:
        return () if self.cropper is None else self.cropper._consumed_keys()

    def __call__(self, data: Sample) -> Any:
        draft = self.draft(data)
        if not isinstance(draft, Draft):
            return draft
        return self.finish(draft, iter(self.voxels([view for views in draft.patches for view in views.values()])))

    def voxels(self, views: Sequence[View], out: Sequence[torch.Tensor | None] | None = None) -> list[torch.Tensor]:
        """The voxels of `views`, each in its tensor of `out` if it has one."""
        out = out or [None] * len(views)
        # Without a crop, what no step has touched stays the tensor that it was, as in MONAI.
        kept = [self.cropper is None and own is None and _is_untouched(view) for view, own in zip(views, out)]
        changed = [not keep for keep in kept]
        rendered = iter(render([*itertools.compress(views, changed)], [*itertools.compress(out, changed)]))
        return [plain(view.source)[...] if keep else next(rendered) for view, keep in zip(views, kept)]

    def draft(self, data: Sample) -> Draft | Any:
        """A Draft; or, for input that the kernels cannot read, the result of running the steps as they are."""
        sample = dict(data) if self.cropper is None else self.cropper._prepared(data)
        keys = [key for key in self.keys if key in sample]
        if reason := source_obstacle(sample[key] for key in keys):
            return self._run_unfolded(sample, self.steps, reason)
        views = {key: view_of(with_pending_applied(sample[key])) for key in keys}
        for done, step in enumerate(self.before):
            if reason := input_obstacle(step, views):
                sample |= {key: own[0] for key, own in self._moved_boxes(sample, [views], self._warps).items()}
                sample |= dict(zip(views, map(finished, views.values(), render([*views.values()]))))
                return self._run_unfolded(sample, self.steps[done:], reason)
            views = fold(step, views)

        patches, notes, resampled = self._crop(sample, views)
        for done, step in enumerate(self.after):
            if reason := input_obstacle(step, patches[0]):
                problem = f"{step_name(step)} runs as it is, and is not folded, because {reason}."
                warn_once(self, reason, problem + self._left)
                return Draft(sample, patches, notes, resampled, self.after[done:])
            patches = [fold(step, views) for views in patches]
        return Draft(sample, patches, notes, resampled, ())

    def _crop(self, sample: dict[Hashable, Any], views: Views) -> tuple[list[Views], Sequence[Note], bool]:
        cropper = self.cropper
        if cropper is None:
            return [views], [()], self._warps
        aligned = on_one_grid(cropper, views) if self.resample_once else views
        resampled = self._warps or any(aligned[key] is not views[key] for key in views)
        if (placed := place(cropper, sample, aligned, self.on_source, is_fixed=not self.before)) is None:
            return [views], [()], resampled
        plan, moves = placed
        patches: list[Views] = [{} for _ in plan.boxes]
        traced = get_track_meta() and not resampled
        trace = CropTrace(plan, cropper.cropper._trace_steps(), lazy=False) if traced else None
        for key, view in aligned.items():
            records = trace.records() if trace and trace.enabled else [None] * len(patches)
            for own, box, move, noted in zip(patches, plan.boxes, moves, records):
                padding = cropper._padding_of(key)
                source = view
                if padding is not None and not is_inside(box, plan.shape):
                    require_paddable(box.size)
                    source = view.padded(padding)
                if view.records:  # of steps before the crop, which each patch must have to itself
                    source = source._replace(records=tuple(replicate(list(view.records), 1)[0]))
                own[key] = source.moved(move, box.size, noted)
        return patches, plan.notes, resampled

    def finish(self, draft: Draft, rendered: Iterator[torch.Tensor]) -> Any:
        """The result for `draft`, from the `rendered` voxels of its views in order."""
        columns: dict[Hashable, list[Any]] = {}
        for views, note in zip(draft.patches, draft.notes):
            for key, view in views.items():
                columns.setdefault(key, []).append(finished(view, next(rendered), note, draft.resampled))
        columns |= self._moved_boxes(draft.sample, draft.patches, draft.resampled)
        if self.cropper is None:
            result = {**draft.sample, **{key: patches[0] for key, patches in columns.items()}}
        else:
            result = self.cropper._assemble(draft.sample, columns, len(draft.patches))
        return self._apply(draft.unfolded, result)

    def _moved_boxes(self, sample: Sample, patches: Sequence[Views], resampled: bool) -> dict[Hashable, list[Any]]:
        if self.boxes is None or (image := self.boxes.image_in(patches[0])) is None:
            return {}
        return self.boxes.columns(sample, [(views[image].matrix, views[image].size) for views in patches], resampled)

    def _apply(self, steps: Sequence[Any], data: Any) -> Any:
        """Run `steps` one by one. Those that move voxels are still folded if there are boxes to follow them."""
        for step in steps:
            if self.boxes is not None and len(self.steps) > 1 and moves_voxels(step):
                step = Fused((), None, [step], False, self.resample_once, self.boxes)
            data = apply_transform(step, data, lazy=False)
        return data

    def _run_unfolded(self, sample: dict[Hashable, Any], steps: Sequence[Any], reason: str) -> Any:
        if len(self.steps) > 1 or self.cropper is None:
            warn_once(
                self, reason, f"{', '.join(map(step_name, steps))} run as they are, because {reason}.{self._left}"
            )
        if steps[0] is not self.cropper or self.on_source:
            sample |= {key: loaded(sample[key]) for key in self.keys if isinstance(sample.get(key), Volume)}
            sample = {key: value for key, value in sample.items() if key not in self._consumed_keys()}
        return self._apply(steps, sample)

    def inverse(self, data: Any) -> Any:
        """Return the patches of a sample, or of each of a list, to their place in volumes of zeros."""
        if isinstance(data, (list, tuple)):
            return [self.inverse(sample) for sample in data]
        restored = self._inverted(dict(data))
        return restored if self.boxes is None else self.boxes.moved_back(data, restored)

    def _inverted(self, sample: dict[Hashable, Any]) -> dict[Hashable, Any]:
        for step in reversed(self.steps):
            if resampled := [key for key in self.keys if was_resampled(sample.get(key))]:
                return sample | {key: resampled_back(sample[key]) for key in resampled}
            if isinstance(step, InvertibleTransform):
                sample = inverse_of(step, sample, self.allow_missing_keys)
        return sample


class FusedSamples(Fused, MultiSampleTrait):
    """A `Fused` step that returns a list."""


def _is_untouched(view: View) -> bool:
    in_memory = isinstance(view.source, torch.Tensor) and plain(view.source).dtype is view.dtype
    return in_memory and view.tone is None and not is_moved(view)
