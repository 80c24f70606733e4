"""Running the steps of a group on samples. Their arrays become patches, and no voxel of those is made yet."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, cast

import torch
from monai.data import MetaTensor, get_track_meta
from monai.transforms import MapTransform, apply_transform
from monai.utils import LazyAttr, TraceKeys

from .._core.copies import replicate, with_metadata_of, with_own_memory
from .._core.interop import spatial_rank
from .._core.steps import with_missing_keys_allowed
from .._core.warnings import warn_once
from ..arrays.actions import TO_FLOAT, Effect, Retype
from ..arrays.lazy_array import (
    LazyArray,
    after,
    lazy_array_of,
    remade,
    restarted,
    shared,
    why_not_lazy,
    with_one_record,
)
from ..arrays.metadata import Record
from ..arrays.renderer import render
from ..arrays.samples import Data, Sample, loaded, map_samples, materialize
from ..arrays.views import plain_view
from ..geometry.maps import identity_map
from ..ops.bookkeeping import Rearrange
from ..ops.containers import Choice
from ..ops.moves import Crop
from ..ops.op import KeyedOp, Kind
from ..rules.moves import boxes_left_behind
from ..transforms.compose import runs_in_order
from ..volumes.volume import Volume
from .generators import GeneratorSource
from .history import Historian
from .program import Group, Step, crops_in
from .random_crop import crop_patches
from .trace_ids import id_table, retraced

_WITH_METADATA = Effect((Retype(has_metadata=True, keeps_trace=True),))
_NEED_ALL_AXES = Kind.WARP, Kind.FILTER

Runner = Callable[[Any], Data]  # runs one step on a sample, which it may change


class GroupRunner:
    """Runs a `group` of folded steps on samples, with the generators that it gets from `generator_source`.

    The samples must be dictionaries that it may change. In a stage's `is_first` group, patches are as they came.
    """

    def __init__(
        self, group: Group, generator_source: GeneratorSource, is_first: bool, historian: Historian | None
    ) -> None:
        self._historian = historian
        self._group, self._source, self._is_first = group, generator_source, is_first
        self._keys, self._has_warps, crop_at = set(group.keys), group.has_warps, group.crop_at
        self._merges = group.resample_once and self._has_warps
        self._is_barrier = group.resample_once and (self._has_warps or crop_at is not None)
        self._restarts = (self._is_barrier or bool(group.boxes)) and not is_first
        self._runners = [self._runner(step) for step in group.steps]

    def run(self, data: Data) -> Data:
        """Run the steps on a sample or a list of samples."""
        data = map_samples(self._restarted, data) if self._restarts else data
        for run, takes_lists in self._runners:
            data = run(data) if takes_lists or type(data) is dict else map_samples(run, data)
        return map_samples(self._finished, data) if self._is_barrier or self._group.boxes else data

    def _runner(self, step: Step, is_chosen: bool = False) -> tuple[Runner, bool]:
        """The function that runs `step`, and whether it takes a whole list of samples."""
        op: Any = step.op
        if op.kind is Kind.CHOICE:
            children = [self._runner(own, is_chosen or not runs_in_order(step.transform)) for own in step.children]
            return partial(self._choose, step, op, children), op.takes_lists
        run: Any = {Kind.REKEY: self._rekey, Kind.RANDOM_CROP: self._crop, Kind.CONVERT: self._convert}.get(op.kind)
        if run is not None:
            run = partial(run, step, op)
        else:
            run = partial(self._draw, step, op, op.kind in _NEED_ALL_AXES or op.has_obstacles)
        return run if self._historian is None else partial(self._historian.folded, step, is_chosen, run), False

    def _draw(self, step: Step, op: KeyedOp, may_refuse: bool, sample: Sample) -> Data:
        patches: dict[Hashable, Any] = {}
        for key in step.keys:
            patch = patches[key] = sample.get(key)
            if type(patch) is not LazyArray or not patch.metadata.has_metadata:
                if reason := (not op.gives_metadata and _why_type_is_lost(step, sample)) or _lift(step, sample):
                    return self._as_it_is(step, sample, reason)
                patches = _with_metadata(step, sample) if op.gives_metadata else _patches_at(step, sample)
                break
        if may_refuse and (reason := op.obstacle(patches) or _rank_obstacle(step, patches)):
            return self._as_it_is(step, sample, reason)
        effects = op.draw(self._source.generators(step), patches)
        for key, own in patches.items():
            if (effect := effects.get(key)) is not None:
                own = after(own, _as_if_lazy(effect, own) if step.is_lazy else effect, self._merges)
            sample[key] = own
        return sample

    def _crop(self, step: Step, op: Crop, sample: Sample) -> Data:
        reason = _lift(step, sample)
        if step.boxes is not None:
            step.boxes.note_in(sample, step.transform)
        if reason:
            return self._as_it_is(step, sample, reason)
        return crop_patches(
            step, op, self._group, sample, _with_metadata(step, sample), self._source.draw_options(step)
        )

    def _convert(self, step: Step, op: KeyedOp, sample: Sample) -> Data:
        """Values that are not patches, such as the class of an image, are left to the step itself."""
        _require_keys(step, sample)
        if others := converted(step.transform, sample):
            sample.update(retraced(others, id_table(step.transform, step.user_ids)))
        if reason := op.obstacle(patches := _patches_at(step, sample)):
            return self._as_it_is(step, sample, reason)
        return sample | {key: after(patches[key], effect) for key, effect in op.draw((), patches).items()}

    def _rekey(self, step: Step, op: Rearrange, sample: Sample) -> Data:
        if not op.drops:
            _require_keys(step, sample)
        return rekeyed(op, sample, shared)

    def _choose(self, step: Step, op: Choice, children: Sequence[tuple[Runner, bool]], data: Data) -> Data:
        chosen, info = op.choose(self._source.generators(step))
        for run, takes_lists in map(children.__getitem__, chosen):
            data = run(data) if takes_lists else map_samples(run, data)
        return (
            _with_choice_noted(op, info, data) if isinstance(data, dict) and op.trace_ids and get_track_meta() else data
        )

    def _restarted(self, sample: Sample) -> Sample:
        for key in self._keys:
            if type(sample.get(key)) is LazyArray:
                sample[key] = restarted(sample[key], self._is_barrier)
        return sample

    def _finished(self, sample: Sample) -> Sample:
        if not (self._is_barrier or self._group.boxes):
            return sample
        patches: dict[Hashable, LazyArray] = {
            key: sample[key] for key in self._keys if type(sample.get(key)) is LazyArray
        }
        resampled = self._merges or (self._is_barrier and any(own.view.linear is not None for own in patches.values()))
        if (boxes := self._group.boxes) and (image := boxes.image_in(patches)) is not None:
            place = patches[image].matrix, patches[image].size
            columns = boxes.columns(sample, [place], resampled or self._has_warps)
            sample |= {key: column[0] for key, column in columns.items()}
        return sample | {key: with_one_record(own, self._is_first) for key, own in patches.items() if resampled}

    def _as_it_is(self, step: Step, sample: Sample, reason: str) -> Data:
        """Run the transform of `step`, since its op cannot take this sample."""
        assert step.op is not None
        step.log.fall_back(reason)
        if self._group.boxes and step.moves_voxels and step.crop is None:
            boxes_left_behind(step.name, self._group.boxes.key, reason)
        if step.crop is None or self._group.on_source or any(each.can_merge for each in self._group.steps):
            warn_once(step, reason, f"{step.name} runs as it is, and is not folded, because {reason}.")
        live, patches = self._source.transform(step), _patches_at(step, sample)
        if step.op.intensity_map is not None and all(key in patches for key in step.keys if key in sample):
            values = live(sample | dict(zip(patches, render([patch.view for patch in patches.values()]))))
            return sample | {key: remade(own._replace(view=plain_view(values[key]))) for key, own in patches.items()}
        sample = self._finished(sample)
        materialize([sample], None if step.traits.crops else step.keys)
        if not step.traits.crops or self._group.on_source:
            sample |= {key: loaded(sample[key]) for key in step.keys if isinstance(sample.get(key), Volume)}
        if self._group.on_source and step.moves_voxels:  # the indices count in a source that is now left behind
            sample = _without_indices(sample, self._group.steps)
        elif step.indexed is not None:
            sample = _without_indices(sample, [step])
        result = retraced(apply_transform(live, sample, lazy=False), id_table(live, step.user_ids))
        return map_samples(partial(_after_running_as_it_is, step), result)


def converted(transform: Any, sample: Sample) -> Sample:
    """What the `transform` of a `Convert` makes of the values at its keys that are not lazy."""
    others = {key: sample[key] for key in transform.keys if key in sample and type(sample[key]) is not LazyArray}
    if not others:
        return {}
    lenient = with_missing_keys_allowed(transform)
    return cast(Sample, retraced(lenient(others), {id(lenient): id(transform)}))


def rekeyed(op: Rearrange, sample: Sample, share: Callable[[LazyArray], LazyArray]) -> Sample:
    """`sample` with the keys that `op` gives. It calls `share` for each lazy array that gets a copy."""
    origins = op.origins(list(sample))
    copied = {origin for key, origin in origins.items() if key != origin}
    arrays = {origin: share(sample[origin]) for origin in copied if type(sample[origin]) is LazyArray}
    return {
        key: arrays[origin] if origin in arrays else sample[key] if key == origin else replicate(sample[origin], 1)[0]
        for key, origin in origins.items()
    }


def _after_running_as_it_is(step: Step, sample: Sample) -> Sample:
    sample = {key: restarted(value) if type(value) is LazyArray else value for key, value in sample.items()}
    viewed = [key for key in step.keys if key in sample] if step.crop else []  # no later step may write into a cache
    return sample | {key: with_own_memory(sample[key]) for key in viewed}


def _without_indices(sample: Sample, steps: Sequence[Step]) -> Sample:
    stale = {key for crop in crops_in(steps) for key in crop.index_keys}
    return {key: value for key, value in sample.items() if key not in stale}


def _patches_at(step: Step, sample: Sample) -> dict[Hashable, LazyArray]:
    return {key: sample[key] for key in step.keys if type(sample.get(key)) is LazyArray}


def _with_metadata(step: Step, sample: Sample) -> dict[Hashable, Any]:
    """The patches at the keys of `step`. As in MONAI, a step gives metadata to those that have none."""
    return {
        key: patch if patch.metadata.has_metadata else after(patch, _WITH_METADATA)
        for key in step.keys
        if type(patch := sample.get(key)) is LazyArray
    }


def _why_type_is_lost(step: Step, sample: Sample) -> str | None:
    keeps_type = all(isinstance(sample[key], (LazyArray, MetaTensor, Volume)) for key in step.keys if key in sample)
    return None if keeps_type else "its input is not a MetaTensor"


def _require_keys(step: Step, sample: Sample) -> None:
    if not all(map(sample.__contains__, step.keys)):
        list(cast(MapTransform, step.transform).key_iterator(sample))  # raises, unless it allows missing keys


def _lift(step: Step, sample: Sample) -> str | None:
    """Make patches of the values at the keys of `step`, or say why not."""
    if set(map(type, map(sample.get, step.keys))) == {LazyArray}:
        return None
    _require_keys(step, sample)
    return _as_patches([key for key in step.keys if key in sample], sample)


def _as_patches(keys: Sequence[Hashable], sample: Sample) -> str | None:
    arrays = [key for key in keys if type(sample[key]) is not LazyArray]
    if not (reason := next(filter(None, (why_not_lazy(sample[key]) for key in arrays)), None)):
        sample.update({key: remade(lazy_array_of(sample[key])) for key in arrays})
    return reason


def _rank_obstacle(step: Step, patches: dict[Hashable, LazyArray]) -> str | None:
    if step.op is not None and step.op.kind in _NEED_ALL_AXES and not step.op.is_merged:
        for patch in patches.values():
            if spatial_rank(patch.metadata.header, len(patch.size)) != len(patch.size):
                return "the metadata of its input has fewer spatial axes than its shape"
    return None


def _with_choice_noted(op: Choice, info: Record, sample: Sample) -> Sample:
    """A choice is noted on every value that has a trace."""
    for key, value in sample.items():
        if type(value) is LazyArray and value.metadata.has_metadata:
            sample[key] = after(value, Effect(record=op.record(value.size, replicate(info, 1)[0])))
        elif isinstance(value, MetaTensor):
            sample[key] = with_metadata_of(value, value.as_tensor())
            sample[key].applied_operations.append(op.record(tuple(value.shape[1:]), replicate(info, 1)[0]))
    return sample


def _as_if_lazy(effect: Effect, patch: LazyArray) -> Effect:
    """What MONAI's lazy mode makes of a move: float32, and a record that still has the pending shape and matrix."""
    record = inner = effect.record
    while inner and TraceKeys.LAZY in inner:
        inner[TraceKeys.LAZY], inner = True, inner[TraceKeys.EXTRA_INFO]
    if record is not None:
        matrix = identity_map(3) if effect.matrix is None else effect.matrix
        record[LazyAttr.SHAPE] = after(patch, effect).size
        record[LazyAttr.AFFINE] = torch.from_numpy(matrix.copy())
    return effect._replace(actions=(*effect.actions, TO_FLOAT))
