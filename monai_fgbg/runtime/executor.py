"""Drawing the steps of a group for a sample. Its arrays become patches, and no voxel of those is made yet."""

from __future__ import annotations

import copy
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
from monai.data import MetaTensor, get_track_meta
from monai.transforms import MapTransform, apply_transform
from monai.utils import LazyAttr, TraceKeys

from .._core.copies import replicate, with_metadata_of
from .._core.interop import spatial_rank
from .._core.warnings import warn_once
from ..geometry.maps import identity_map
from ..ops.bookkeeping import Choice, Convert, Rearrange
from ..ops.intensities import IntensityMapOp
from ..ops.moves import Crop
from ..ops.op import TO_FLOAT, Effect, KeyedOp, Kind, Retype
from ..patches.records import Record
from ..patches.renderer import render
from ..patches.views import plain_view
from ..volumes.volume import Volume
from .label_checks import check_padded_label, check_warped_labels
from .patch import Patch, after, patch_of, remade, restarted, shared, why_not_a_patch, with_one_record
from .program import GeneratorSource, Group, Step, crops_in
from .random_crop import cropped
from .samples import Data, Sample, each, loaded, make, samples_in
from .trace_ids import id_table, retraced

_WITH_METADATA = Effect((Retype(has_metadata=True, keeps_trace=True),))


class Suspended(NamedTuple):
    """A sample whose steps from `at` on draw only after all other samples of the batch have had their turn."""

    data: Data
    at: int


class GroupRunner:
    """One group with the hands that it draws with. The patches of a stage's `is_first` group are as they came."""

    def __init__(self, group: Group, generator_source: GeneratorSource, is_first: bool) -> None:
        self._group, self._generator_source, self._is_first = group, generator_source, is_first
        self._keys, self._crop_at, self._is_a_choice = set(group.keys), group.crop_at, group.is_a_choice
        self._has_warps = group.has_warps
        self._merges = group.resample_once and self._has_warps
        self._is_barrier = group.resample_once and (self._has_warps or self._crop_at is not None)
        self._labels = [(step, key) for step in group.steps for key in step.labels]

    def begin(self, data: Data) -> Data:
        """What this returns must go through `end`."""
        if isinstance(data, (list, tuple)) and not self._is_a_choice:
            return [self.begin(item) for item in data]
        return self._from(0, each(self._opened, data), may_wait=True)

    def end(self, data: Data | Suspended) -> Data:
        if isinstance(data, Suspended):
            return self._from(data.at, data.data, may_wait=False)
        return [self.end(item) for item in data] if isinstance(data, list) else data

    def _from(self, first: int, data: Data, may_wait: bool) -> Data:
        for at, step in enumerate(self._group.steps[first:], first):
            if may_wait and isinstance(step.op, IntensityMapOp) and (self._crop_at is None or at > self._crop_at):
                sample = next(samples_in(data), {})
                if _lift(step, sample) is None and step.op.obstacle(_patches_at(step, sample)):
                    return Suspended(data, at)  # type: ignore[return-value]
            data = self._apply(step, data)
        return each(self._closed, data)

    def _opened(self, sample: Sample) -> Sample:
        sample = dict(sample)
        if (self._is_barrier or self._group.boxes) and not self._is_first:
            for key in self._keys:
                if type(sample.get(key)) is Patch:
                    sample[key] = restarted(sample[key], self._is_barrier)
        return sample

    def _closed(self, sample: Sample) -> Sample:
        for step, key in self._labels:
            if type(sample.get(key)) is Patch:
                check_padded_label(step, key, sample[key])
        if not (self._is_barrier or self._group.boxes):
            return sample
        patches: dict[Hashable, Patch] = {key: sample[key] for key in self._keys if type(sample.get(key)) is Patch}
        resampled = self._merges or (
            self._is_barrier and any(each.view.linear is not None for each in patches.values())
        )
        if (boxes := self._group.boxes) and (image := boxes.image_in(patches)) is not None:
            place = patches[image].matrix, patches[image].size
            columns = boxes.columns(sample, [place], resampled or self._has_warps)
            sample |= {key: column[0] for key, column in columns.items()}
        return sample | {key: with_one_record(each, self._is_first) for key, each in patches.items() if resampled}

    def _apply(self, step: Step, data: Data) -> Data:
        op = step.op
        if isinstance(data, (list, tuple)) and not (isinstance(op, Choice) and op.takes_lists):
            return [self._apply(step, item) for item in data]
        if isinstance(op, Choice):
            chosen, info = op.choose(self._generator_source.generators(step))
            for number in chosen:
                data = self._apply(step.children[number], data)
            return _noting(op, info, data) if isinstance(data, dict) and op.trace_ids and get_track_meta() else data
        assert isinstance(data, dict)
        if not all(key in data for key in step.keys) and not (isinstance(op, Rearrange) and op.drops):
            assert isinstance(step.transform, MapTransform)
            list(step.transform.key_iterator(data))  # raises, unless it allows missing keys
        if isinstance(op, Rearrange):
            return _rearranged(op, data)
        if isinstance(op, Crop):
            data = op.cropper._naming_boxes(data)
        reason = _converted_apart(step, data) if isinstance(op, Convert) else _lift(step, data)
        patches = _patches_at(step, data)
        if not isinstance(op, Convert):
            patches |= {
                key: after(each, _WITH_METADATA) for key, each in patches.items() if not each.metadata.has_metadata
            }
        if isinstance(op, Crop):
            order = self._generator_source.order(step)
            return self._as_it_is(step, data, reason) if reason else cropped(step, self._group, data | patches, order)
        assert isinstance(op, KeyedOp)
        if reason := reason or op.obstacle(patches) or _rank_obstacle(step, patches):
            return self._as_it_is(step, data, reason)
        effects = op.draw(self._generator_source.generators(step), patches)
        for key, patch in patches.items():
            if (effect := effects.get(key)) is not None:
                patch = after(patch, _lazily(effect, patch) if step.is_lazy else effect, self._merges)
            data[key] = patch
        if op.kind is Kind.WARP:
            check_warped_labels(step, self._group, patches, data, effects)
        return data

    def _as_it_is(self, step: Step, sample: Sample, reason: str) -> Data:
        if not isinstance(step.op, Crop) or len(self._group.steps) > 1:
            left = " The detection boxes do not follow it." if self._group.boxes and step.moves_voxels else ""
            warn_once(step, reason, f"{step.name} runs as it is, and is not folded, because {reason}.{left}")
        live, patches = self._generator_source.live(step), _patches_at(step, sample)
        if isinstance(step.op, IntensityMapOp) and all(key in patches for key in step.keys if key in sample):
            values = live(sample | dict(zip(patches, render([patch.view for patch in patches.values()]))))
            return sample | {key: remade(each._replace(view=plain_view(values[key]))) for key, each in patches.items()}
        sample = self._closed(sample)
        make([sample], None if step.crops else step.keys)
        if not step.crops or self._group.on_source:
            sample |= {key: loaded(sample[key]) for key in step.keys if isinstance(sample.get(key), Volume)}
        if self._group.on_source and step.moves_voxels:  # the indices count in a source that is now left behind
            sample = _without_indices(sample, self._group.steps)
        elif isinstance(step.op, Crop) and step.op.indexed:
            sample = _without_indices(sample, [step])
        result = retraced(apply_transform(live, sample, lazy=False), id_table(live, step.user_ids))
        return each(_restarted_all, result)


def _without_indices(sample: Sample, steps: Sequence[Step]) -> Sample:
    stale = {key for crop in crops_in(steps) for key in crop.index_keys}
    return {key: value for key, value in sample.items() if key not in stale}


def _restarted_all(sample: Sample) -> Sample:
    return {key: restarted(value) if type(value) is Patch else value for key, value in sample.items()}


def _patches_at(step: Step, sample: Sample) -> dict[Hashable, Patch]:
    return {key: sample[key] for key in step.keys if type(sample.get(key)) is Patch}


def _lift(step: Step, sample: Sample) -> str | None:
    """Make patches of the values at the keys of `step`, or say why not."""
    arrays = [key for key in step.keys if key in sample and type(sample[key]) is not Patch]
    if not (reason := next(filter(None, (why_not_a_patch(sample[key]) for key in arrays)), None)):
        sample.update({key: remade(patch_of(sample[key])) for key in arrays})
    return reason


def _converted_apart(step: Step, sample: Sample) -> str | None:
    """Leave the values that are not patches, such as the class of an image, to the step itself."""
    if others := {key: sample[key] for key in step.keys if key in sample and type(sample[key]) is not Patch}:
        lenient = copy.copy(step.transform)
        assert isinstance(lenient, MapTransform)
        lenient.allow_missing_keys = True
        sample.update(retraced(lenient(others), id_table(lenient, step.user_ids)))
    return None


def _rank_obstacle(step: Step, patches: dict[Hashable, Patch]) -> str | None:
    if step.joins or step.op is None or step.op.kind not in (Kind.WARP, Kind.FILTER):
        return None
    fits = all(spatial_rank(patch.metadata.header, len(patch.size)) == len(patch.size) for patch in patches.values())
    return None if fits else "the metadata of its input has fewer spatial axes than its shape"


def _rearranged(op: Rearrange, sample: Sample) -> Sample:
    origins = op.origins(list(sample))
    for origin in {origin for key, origin in origins.items() if key != origin and type(sample[origin]) is Patch}:
        sample[origin] = shared(sample[origin])
    return {
        key: sample[origin] if key == origin or type(sample[origin]) is Patch else replicate(sample[origin], 1)[0]
        for key, origin in origins.items()
    }


def _noting(op: Choice, info: Record, sample: Sample) -> Sample:
    """A choice is noted on every value that has a trace."""
    for key, value in sample.items():
        if type(value) is Patch and value.metadata.has_metadata:
            sample[key] = after(value, Effect(record=op.record(value.size, replicate(info, 1)[0])))
        elif isinstance(value, MetaTensor):
            sample[key] = with_metadata_of(value, value.as_tensor())
            sample[key].applied_operations.append(op.record(tuple(value.shape[1:]), replicate(info, 1)[0]))
    return sample


def _lazily(effect: Effect, patch: Patch) -> Effect:
    """What MONAI's lazy mode makes of a move: float32, and a record that still has the pending shape and matrix."""
    record = inner = effect.record
    while inner and TraceKeys.LAZY in inner:
        inner[TraceKeys.LAZY], inner = True, inner[TraceKeys.EXTRA_INFO]
    if record is not None:
        matrix = identity_map(3) if effect.matrix is None else effect.matrix
        record[LazyAttr.SHAPE] = after(patch, effect).size
        record[LazyAttr.AFFINE] = torch.from_numpy(matrix.copy())
    return effect._replace(actions=(*effect.actions, TO_FLOAT))
