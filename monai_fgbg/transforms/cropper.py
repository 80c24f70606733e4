"""The bases of the croppers. They hand a plan to the cutting code, and put patches back."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from monai.data import MetaTensor, get_track_meta
from monai.transforms import InvertibleTransform, LazyTransform, MapTransform, MultiSampleTrait
from monai.utils import TraceKeys, TransformBackends

from .._core.arrays import plain
from .._core.copies import replicate, with_metadata_of
from .._core.names import Naming, file_name
from .._core.warnings import warn_once
from ..arrays.metadata import Record
from ..arrays.padding import Padding
from ..geometry.maps import shift_map
from ..geometry.plan import Plan
from ..index.blended_labels import require_unblended
from ..index.coarse import on_fine_grid
from ..index.voxel_index import is_coarse
from ..patches.boxes import BoxKeys
from ..patches.cutter import Cutter
from ..patches.records import put_back
from ..rules.rule import allowing
from ..sampling.controls import DEFAULT_DRAW, Controls, DrawOptions
from ..sampling.placement import carried_plan
from ..volumes.agreement import require_aligned
from .options import Sample, TakesAllow, built_from, pad_mode_of, per_key

LARGE_BYTES = 1 << 20


class Cropper(InvertibleTransform, LazyTransform, TakesAllow):
    """The base of the array croppers. It reads the shared options from the `arguments` of the subclass."""

    backend = [TransformBackends.TORCH]
    _inverse_is_optional = False  # in the place of a cropper that MONAI cannot invert, whose record a step may drop

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        LazyTransform.__init__(self, arguments["lazy"])
        self._allow(arguments["allow"])
        self._copy = arguments["copy"]  # None copies too, but lets a lazy crop stay pending
        self._padding = Padding.from_options(pad_mode_of(arguments), arguments["pad_value"])
        self._controls = built_from(Controls, arguments, padded=self._padding is not None)

    def _defers(self, lazy: bool | None) -> bool:
        """Whether crops are left pending. MONAI's resampler would not pad as asked."""
        return bool(self.lazy if lazy is None else lazy) and not (self._copy or self._padding) and get_track_meta()

    @property
    def _gives_views(self) -> bool:
        return self._copy is not None and not self._copy

    @property
    def requires_current_data(self) -> bool:
        """Before a crop that runs at once, `Compose` should apply what is pending: only it has the overrides."""
        return not self._defers(lazy=True)

    def _trace_steps(self) -> list[Record]:
        """MONAI's croppers record the `SpatialCrop` that they ran inside their own record."""
        info = self.get_transform_info()
        return [info, {**info, TraceKeys.CLASS_NAME: "SpatialCrop"}]

    def _cutter(self, plan: Plan, lazy: bool | None) -> Cutter:
        steps = self._trace_steps() if get_track_meta() else None
        return Cutter(plan, steps, not self._gives_views, self._defers(lazy))

    def inverse(self, data: Any) -> Any:
        """Return a patch, or each of a list, to its place in a volume of zeros."""
        if isinstance(data, (list, tuple)):
            return [self.inverse(patch) for patch in data]
        if self._inverse_is_optional and not self._has_cut(data):
            return data
        if not isinstance(data, MetaTensor):
            raise ValueError(f"Only a MetaTensor knows where it was cut; got {type(data).__name__}.")
        patch = with_metadata_of(data, data.as_tensor())
        return put_back(patch, self.pop_transform(patch))

    def _has_cut(self, data: Any) -> bool:
        trace = data.applied_operations if isinstance(data, MetaTensor) else ()
        return any(record.get(TraceKeys.CLASS_NAME) == type(self).__name__ for record in trace)


class Planned(NamedTuple):
    """A plan, and the key of the sample that it was drawn on, with its role."""

    plan: Plan
    role: str
    key: Hashable


class CropPlan(NamedTuple):
    """A `plan` for all keys, with the padding of each. On a `MovedGrid`, also the `voxels` that were drawn."""

    plan: Plan
    paddings: Mapping[Hashable, Padding | None]
    voxels: np.ndarray | None = None


class Cropperd(MapTransform, InvertibleTransform, LazyTransform):
    """The base of the dictionary croppers. It builds the array `cropper` from the `arguments` of the subclass."""

    backend = Cropper.backend
    cropper: Any
    _boxes: BoxKeys | None = None

    def __init__(self, array_form: type[Cropper], arguments: Mapping[str, Any]) -> None:
        MapTransform.__init__(self, arguments["keys"], arguments["allow_missing_keys"])
        LazyTransform.__init__(self, arguments["lazy"])
        modes = per_key(pad_mode_of(arguments), self.keys, "pad_mode", "constant")
        values = per_key(arguments["pad_value"], self.keys, "pad_value", 0)
        if None in modes and any(modes):
            raise ValueError(f"pad_mode must be set for every key or for none, got {arguments['pad_mode']!r}.")
        self._paddings = dict(zip(self.keys, map(Padding.from_options, modes, values)))
        self.cropper = built_from(array_form, arguments, pad_mode=modes[0], pad_value=0)
        self._boxes = BoxKeys.from_options(arguments.get("box_key"), arguments.get("box_label_keys"), self.keys)

    @property
    def _allowed(self) -> tuple[str, ...]:
        return self.cropper._allowed

    def _plan(self, sample: dict[Hashable, Any], order: DrawOptions = DEFAULT_DRAW) -> Planned | None:
        """Draw the plan, and take what it was drawn from, such as indices, out of `sample`. None leaves it as it is."""
        raise NotImplementedError

    def _consumed_keys(self) -> tuple[Hashable, ...]:
        """The keys of the indices that `_plan` takes out."""
        return ()

    @LazyTransform.lazy.setter  # type: ignore[attr-defined]
    def lazy(self, value: bool) -> None:
        self._lazy = value
        self.cropper.lazy = value

    @property
    def requires_current_data(self) -> bool:
        return self.cropper.requires_current_data

    def __call__(self, data: Sample, lazy: bool | None = None) -> Any:
        with allowing(self._allowed):
            sample = self._prepared(data)
            if (planned := self._plan(sample)) is None:
                return assemble(self, sample, {}, 1)
            cutter = self.cropper._cutter(planned.plan, self.lazy if lazy is None else lazy)
            columns = self._for_each_key(sample, planned, lambda key: cutter(sample[key], self._padding_of(key)))
            if self._boxes is not None and columns:
                places = [(shift_map(start), size) for start, size in planned.plan.boxes]
                columns |= self._boxes.columns(sample, places, resampled=False)
            return assemble(self, sample, columns, len(planned.plan.boxes))

    def _plan_patches(self, sample: dict[Hashable, Any], options: DrawOptions) -> CropPlan | None:
        """All that the runtime asks of a cropper: draw a plan, and check that each key lies on its grid.

        It takes the indices out of `sample`, reads no other voxels than it must scan, and changes nothing else.
        """
        with allowing(self._allowed):
            planned = self._plan(sample, options._replace(single_voxels=True) if options.moved_by else options)
            if planned is None:
                return None
            if options.moved_by is None:
                return CropPlan(planned.plan, self._for_each_key(sample, planned, self._padding_of))
        request = self.cropper._request(options.moved_by.size, options)
        plan = carried_plan(self.cropper._random(options), planned.plan, options.moved_by.matrix, request)
        paddings = {key: self._padding_of(key) for key in self.keys}
        return CropPlan(plan, paddings, np.array([box.start for box in planned.plan.boxes]))

    def _prepared(self, data: Sample) -> dict[Hashable, Any]:
        """A copy of `data` in which coarse masks lie on the grid of their indices, and that names its boxes."""
        sample = with_masks_enlarged(data, self.keys, self._consumed_keys())
        if self._boxes is not None:
            self._boxes.note_in(sample, self)
        return sample

    def _padding_of(self, key: Hashable) -> Padding | None:
        return self._paddings.get(key, self.cropper._padding)

    def _for_each_key(self, sample: Sample, planned: Planned, work: Callable[[Hashable], Any]) -> dict[Hashable, Any]:
        """Do `work` for each of our keys, once it is known to lie on the grid of the plan."""
        plan, role, reference = planned
        results = {}
        with Naming(sample, {role: reference}) as naming:
            for key in self.key_iterator(sample):
                naming.keys["input"] = key
                require_aligned(sample[key], "input", plan.shape, sample.get(reference), role)
                if key != reference or role != "label":
                    require_unblended(self.cropper, sample[key], "input", key)
                results[key] = work(key)
        return results

    def inverse(self, data: Any) -> Any:
        """Return the patches of a sample, or of each of a list, to their place in volumes of zeros."""
        if isinstance(data, (list, tuple)):
            return [self.inverse(sample) for sample in data]
        restored = {**data, **{key: self.cropper.inverse(data[key]) for key in self.key_iterator(data)}}
        return restored if self._boxes is None else self._boxes.moved_back(data, restored)


def with_masks_enlarged(data: Sample, keys: Sequence[Hashable], index_keys: Sequence[Hashable]) -> dict[Hashable, Any]:
    """A copy of `data` in which the coarse masks among `keys` lie on the grid of the indices at `index_keys`."""
    sample = dict(data)
    if index_keys and is_coarse(index := sample.get(index_keys[0])):
        sample |= on_fine_grid({key: sample[key] for key in keys if key in sample}, index)
    return sample


def assemble(cropper: object, sample: Sample, columns: Mapping[Hashable, Sequence[Any]], count: int) -> Any:
    """What `cropper` returns: `count` samples with the patches in `columns` and copies of the other values, or one."""
    if not isinstance(cropper, MultiSampleTrait):
        return {**sample, **dict(zip(columns, map(operator.itemgetter(0), columns.values())))}
    ordered = [columns[key] if key in columns else _copies(cropper, key, sample, count) for key in sample]
    return [dict(zip(sample, values)) for values in zip(*ordered)]


def _copies(cropper: object, key: Hashable, sample: Sample, count: int) -> list[Any]:
    value = sample[key]
    if isinstance(value, (np.ndarray, torch.Tensor)) and (size := plain(value).nbytes) >= LARGE_BYTES:
        warn_once(
            cropper,
            f"uncropped {key!r}",
            f"The key {key!r} of {file_name(*sample.values()) or 'the sample'} is not among the keys of "
            f"{type(cropper).__name__}, so all its {size / 1e6:,.0f} MB are copied for each patch. Add it to the "
            "keys, or remove it with DeleteItemsd; ToVolumed avoids the copies of a key that the cropper needs.",
        )
    return replicate(value, count)
