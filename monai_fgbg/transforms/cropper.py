"""What every cropper shares: cutting boxes, and putting patches back."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import torch
from monai.config import KeysCollection
from monai.data import MetaTensor, get_track_meta
from monai.transforms import InvertibleTransform, LazyTransform, MapTransform, MultiSampleTrait
from monai.utils import TransformBackends

from .._arrays import plain, replicate, with_metadata_of
from .._naming import Naming
from ..grid import Shape, Source, header_of
from ..patches.records import annotate, put_back
from ..patches.voxels import Box, Padding, cut_voxels
from ..volumes.volume import Volume, with_pending_applied

Sample = Mapping[Any, Any]
Value = TypeVar("Value")
PerKey: TypeAlias = Value | Sequence[Value] | Mapping[Any, Value]


class Cropper(InvertibleTransform, LazyTransform, MultiSampleTrait):
    """The base of the array croppers."""

    backend = [TransformBackends.TORCH]

    def __init__(self, lazy: bool, copy: bool, pad_mode: str | None, pad_value: float) -> None:
        LazyTransform.__init__(self, lazy)
        self._copy = copy
        self._padding = Padding.from_options(pad_mode, pad_value)

    def _defers(self, lazy: bool | None) -> bool:
        """Whether crops are left pending. MONAI's resampler would neither pad as asked nor promise a copy."""
        return bool(self.lazy if lazy is None else lazy) and not (self._copy or self._padding) and get_track_meta()

    @property
    def requires_current_data(self) -> bool:
        """Before a crop that runs at once, `Compose` should apply what is pending: only it has the overrides."""
        return not self._defers(lazy=True)

    def _cut(
        self,
        data: Source,
        shape: Shape,
        boxes: Sequence[Box],
        notes: Sequence[Mapping[str, Any]],
        padding: Padding | None,
        lazy: bool | None,
    ) -> list[torch.Tensor]:
        deferred = self._defers(lazy) and not isinstance(data, Volume) and len(shape) in (2, 3)
        if deferred:
            whole = Box((0,) * len(shape), plain(data).shape[1:])
            voxels = cut_voxels(data, shape, [whole], None, copy=False) * len(boxes)
        else:
            data = with_pending_applied(data)
            voxels = cut_voxels(data, shape, boxes, padding, self._copy)
        return self._annotate(voxels, data, shape, boxes, notes, deferred)

    def _annotate(
        self,
        voxels: list[torch.Tensor],
        data: Source,
        shape: Shape,
        boxes: Sequence[Box],
        notes: Sequence[Mapping[str, Any]],
        deferred: bool,
    ) -> list[torch.Tensor]:
        if not get_track_meta():
            return voxels
        return annotate(voxels, header_of(data), shape, boxes, notes, self.get_transform_info(), deferred)

    def inverse(self, data: Any) -> Any:
        """Return a patch, or each of a list, to its place in a volume of zeros."""
        if isinstance(data, (list, tuple)):
            return [self.inverse(patch) for patch in data]
        if not isinstance(data, MetaTensor):
            raise ValueError(f"Only a MetaTensor knows where it was cut; got {type(data).__name__}.")
        patch = with_metadata_of(data, data.as_tensor())
        return put_back(patch, self.pop_transform(patch))


class Cropperd(MapTransform, InvertibleTransform, LazyTransform, MultiSampleTrait):
    """The base of the dictionary croppers, which cut every key with one array `cropper`."""

    backend = Cropper.backend
    cropper: Any

    def __init__(
        self, keys: KeysCollection, allow_missing_keys: bool, lazy: bool, pad_mode: Any, pad_value: Any
    ) -> None:
        MapTransform.__init__(self, keys, allow_missing_keys)
        LazyTransform.__init__(self, lazy)
        modes = per_key(pad_mode, self.keys, "pad_mode", "constant")
        values = per_key(pad_value, self.keys, "pad_value", 0)
        if None in modes and any(modes):
            raise ValueError(f"pad_mode must be set for every key or for none, got {pad_mode!r}.")
        self._paddings = dict(zip(self.keys, map(Padding.from_options, modes, values)))
        self._any_pad_mode = modes[0]

    @LazyTransform.lazy.setter  # type: ignore[attr-defined]
    def lazy(self, value: bool) -> None:
        self._lazy = value
        self.cropper.lazy = value

    @property
    def requires_current_data(self) -> bool:
        return True

    def _consumed_keys(self) -> tuple[Hashable, ...]:
        """The keys of the indices that this transform takes out of the sample."""
        return ()

    def _first_input(self, sample: Sample) -> Any:
        return next((sample[key] for key in self.key_iterator(sample)), None)

    def _split(
        self, sample: Sample, count: int, cut: Callable[[Any, Padding | None], Sequence[Any]], **roles: Hashable
    ) -> list[dict[Hashable, Any]]:
        """`count` samples with the patches that `cut` gives for our keys, and copies of the other values."""
        columns = {}
        for key in self.key_iterator(sample):
            with Naming(sample, input=key, **roles):
                columns[key] = cut(sample[key], self._paddings.get(key, self.cropper._padding))
        ordered = [columns[key] if key in columns else replicate(value, count) for key, value in sample.items()]
        return [dict(zip(sample, values)) for values in zip(*ordered)]

    def inverse(self, data: Any) -> Any:
        """Return the patches of a sample, or of each of a list, to their place in volumes of zeros."""
        if isinstance(data, (list, tuple)):
            return [self.inverse(sample) for sample in data]
        return {**data, **{key: self.cropper.inverse(data[key]) for key in self.key_iterator(data)}}


def per_key(value: Any, keys: Sequence[Hashable], name: str, default: Any) -> list[Any]:
    """One value per key, from one for all, a sequence in the order of `keys`, or a mapping with gaps."""
    if isinstance(value, Mapping):
        if unknown := [key for key in value if key not in keys]:
            raise ValueError(f"{name} names {unknown}, which are not among the keys {list(keys)}.")
        return [value.get(key, default) for key in keys]
    if not isinstance(value, (list, tuple)):
        return [value] * len(keys)
    if len(value) != len(keys):
        raise ValueError(f"{name} needs one value, or one for each of the keys {list(keys)}, got {value!r}.")
    return list(value)
