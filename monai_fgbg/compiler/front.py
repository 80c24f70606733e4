"""The steps that `accelerate` adds to the cached front of a chain.

The names of the entries of the patch cache hash the names of these classes and of their attributes, so those must not
change.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, cast

from monai.data import MetaTensor
from monai.transforms import InvertibleTransform, MapTransform, Transform

from .._core.copies import with_metadata_of, with_own_memory
from .._core.names import Naming
from .._core.steps import step_name
from .._core.warnings import warn_once
from ..arrays.actions import merged
from ..arrays.deferred import Deferred, IntensityMap, deferred_on, has_deferred_steps, is_deferred
from ..arrays.lazy_array import lazy_array_of, why_not_lazy
from ..arrays.samples import loaded
from ..ops.op import KeyedOp
from ..ops.registry import REGISTRY, ReadContext
from ..rules.indices import unused_indices
from ..rules.rule import allowing
from ..runtime.random_crop import in_voxels_of, voxels_of
from ..transforms.compose import inverse_of
from ..transforms.options import Sample
from ..volumes.narrow_dtypes import compacted
from ..volumes.volume import Volume, volume_of_array
from .frontend.indexers import ADDED_POSTFIX


class Unstored(Transform):
    """A `step` that only saves time. The patch cache leaves it out of its entries and their names."""

    users_steps = ()

    def __init__(self, step: Transform) -> None:
        self.step = step

    def __call__(self, data: Any) -> Any:
        try:
            return self.step(data)
        except ValueError:  # the steps up to the crop may mend the sample; if they do not, the crop says what is wrong
            return data


class Protected(MapTransform):
    """Wraps arrays in Volumes, which no cache copies and no later step can write to."""

    users_steps = ()

    def __init__(self, keys: Sequence[Hashable], weights_key: Hashable, compact: bool) -> None:
        super().__init__(keys, allow_missing_keys=True)
        self.weights_key = weights_key
        self.compact = compact  # it takes a copy, so only where loading a file has cost far more

    def __call__(self, data: Sample) -> dict[Hashable, Any]:
        return {**data, **{key: self._wrapped(key, data[key]) for key in self.key_iterator(data)}}

    def _wrapped(self, key: Hashable, value: Any) -> Any:
        if isinstance(value, Volume) or why_not_lazy(value):
            return value
        if key == self.weights_key and not isinstance(value, MetaTensor):
            return value  # the type of a weight map decides the type of the centers
        volume = volume_of_array(value)
        return compacted(volume) if self.compact and key != self.weights_key else volume


class Deferring(MapTransform, InvertibleTransform):
    """A fixed `step` before the crop. Volumes only note it, for the crop to carry out; arrays undergo it."""

    def __init__(self, step: Any) -> None:
        MapTransform.__init__(self, step.keys, step.allow_missing_keys)
        self.step = step

    @property
    def users_steps(self) -> tuple[Any, ...]:
        return (self.step,)

    def __call__(self, data: Sample) -> dict[Hashable, Any]:
        sources = {key: data[key] for key in self.key_iterator(data)}
        volumes = {key: source for key, source in sources.items() if isinstance(source, Volume)}
        if len(volumes) < len(sources) and not any(map(has_deferred_steps, volumes.values())):
            return self.step({**data, **{key: volume.load() for key, volume in volumes.items()}})
        reason = next(filter(None, map(why_not_lazy, sources.values())), None)
        if reason is None:
            op = cast(KeyedOp, REGISTRY[type(self.step)].read(self.step, ReadContext({})))
            wrapped = {key: volumes.get(key) or volume_of_array(source) for key, source in sources.items()}
            if (reason := op.obstacle({key: lazy_array_of(volume) for key, volume in wrapped.items()})) is None:
                return {**data, **{key: noted.noted() for key, noted in _deferring(op, wrapped).items()}}
        warn_once(self, "whole", f"{step_name(self.step)} loads whole volumes, because {reason}.")
        return self.step({**data, **{key: loaded(volume) for key, volume in volumes.items()}})

    def inverse(self, data: Any) -> Any:
        sample = dict(data)
        if not isinstance(self.step, InvertibleTransform):
            return without_markers(sample, self.key_iterator(sample))[0]
        sample, undone = without_markers(sample, self.key_iterator(sample))
        return sample if undone else inverse_of(self.step, sample, self.allow_missing_keys)


def _deferring(op: KeyedOp, volumes: Mapping[Hashable, Volume]) -> dict[Hashable, Deferred]:
    deferred = {key: deferred_on(volume) for key, volume in volumes.items()}
    if op.intensity_map is not None:
        return {key: earlier.with_intensity_map(op.intensity_map) for key, earlier in deferred.items()}
    op = cast(KeyedOp, op.merged() or op)
    for key, effect in op.draw((), {key: lazy_array_of(volume) for key, volume in volumes.items()}).items():
        view, intensity_map, records = deferred[key]
        for action in effect.actions:
            view = merged(view, action, merging=True)
        deferred[key] = Deferred(view, intensity_map, (*records, *filter(None, [effect.record])))
    return deferred


def without_markers(sample: dict[Hashable, Any], keys: Iterable[Hashable]) -> tuple[dict[Hashable, Any], bool]:
    """Take the record of a deferred step off `keys`. Where there is one, the crop's inverse has undone that step."""
    found = False
    for key in keys:
        trace = getattr(sample[key], "applied_operations", None)
        if trace and is_deferred(trace[-1]):
            sample[key] = with_metadata_of(sample[key], sample[key].as_tensor())
            sample[key].applied_operations.pop()
            found = True
    return sample, found


class Indexing(MapTransform):
    """Runs `indexer` for the cropper of a fused step, on inputs whose fixed steps may be deferred.

    With `on_source`, the indices count in the voxels of the source, and the crop carries the centers through the steps.
    """

    def __init__(self, indexer: Any, on_source: bool) -> None:
        super().__init__((*indexer.keys, *filter(None, [indexer.image_key])), allow_missing_keys=True)
        self.indexer = indexer
        self.on_source = on_source

    @property
    def users_steps(self) -> tuple[Any, ...]:
        return (self.indexer,)

    def __call__(self, data: Sample) -> dict[Hashable, Any]:
        indexer, inputs = copy.copy(self.indexer), dict(data)
        if getattr(indexer, "fg_postfix", "").startswith(ADDED_POSTFIX):
            with Naming(data, {"label": indexer.keys[0]}), allowing(indexer.converter._allowed):
                unused_indices(data)
        if indexer.image_key not in data and indexer.allow_missing_keys:
            indexer.image_key = None  # as a cropper that scans would do
        for key in self.key_iterator(data):
            if not has_deferred_steps(data[key]):
                continue
            view, intensity_map, _ = deferred_on(data[key])
            if not self.on_source and view.size != data[key].shape[1:]:
                inputs[key] = voxels_of(
                    lazy_array_of(data[key]), keeps_dtype=False
                )  # smaller than the patch on some axis
            elif intensity_map is not None and key == indexer.image_key:
                indexer.converter = copy.copy(indexer.converter)
                indexer.converter.image_threshold = _threshold_before(intensity_map, indexer.converter.image_threshold)
        image, label = inputs.get(indexer.image_key), inputs.get(indexer.keys[0])
        if not (why_not_lazy(image) or why_not_lazy(label)) and image.shape[1:] != label.shape[1:]:  # type: ignore[union-attr]
            inputs[indexer.image_key] = in_voxels_of(image, label)  # type: ignore[arg-type]
        return {**indexer(inputs), **{key: data[key] for key in self.key_iterator(data)}}


def _threshold_before(intensity_map: IntensityMap, threshold: float) -> float:
    """Deferred steps treat all channels alike, and one that reverses the intensities is not deferred."""
    scale, shift, low, high = (float(each[0]) for each in intensity_map)
    return -math.inf if threshold < low else math.inf if threshold >= high else (threshold - shift) / scale


class Copied(MapTransform):
    """Gives patches memory of their own after a crop that takes views. Without keys, it works on a bare array."""

    users_steps = ()

    def __init__(self, keys: Sequence[Hashable] | None) -> None:
        super().__init__(keys or (None,), allow_missing_keys=True)

    def __call__(self, data: Any) -> Any:
        if isinstance(data, (list, tuple)):
            return type(data)(map(self, data))
        if not isinstance(data, Mapping):
            return with_own_memory(data)
        return {**data, **{key: with_own_memory(data[key]) for key in self.key_iterator(data)}}
