"""LazyArrays into batches, at the cost of one copy."""

from __future__ import annotations

import copy
import itertools
import math
import operator
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import reduce
from typing import Any, cast

import numpy as np
import torch
from monai.config import KeysCollection
from monai.data import MetaTensor, get_track_meta, list_data_collate
from monai.utils import MetaKeys, TraceKeys, ensure_tuple
from torch.utils.data import get_worker_info

from .._core.arrays import plain, to_numpy, torch_can_view, torch_dtype
from .._core.buffers import MIN_POOLED_BYTES, BufferPool
from .._core.checks import whole_number
from .._core.interop import empty_shared, meta_state, meta_tensor_like
from .._core.names import digits, file_name
from .._core.warnings import warn
from ..arrays.lazy_array import LazyArray, batch_meta
from ..patches.boxes import LISTED
from ..rules.scans import collated_fractions
from ..volumes.sources import default_header

_FORM = operator.attrgetter("dtype", "shape")


class PatchCollate:
    """A ``collate_fn`` with the results of MONAI's `list_data_collate` that copies each patch once, into reused memory.

    A buffer is used again only when no batch or view of it is left. The boxes of a cropper with `box_key`, and their
    labels, become lists with one tensor for each patch.

    Args:
        dtype: a dtype for each key that is to be converted during the copy, or one dtype for samples that are bare
            tensors. On the host, a value outside its range is a ValueError, and so is a soft mask in an integer dtype.
            On a GPU that is not checked, since it would wait for the device, and the cast is that of ``Tensor.to``.
        pin_memory: put batches in pinned memory, for ``non_blocking`` copies to a GPU. Worker processes cannot; give
            their DataLoader ``pin_memory=True``.
        max_buffers: how many idle buffers to keep. A batch takes one per key.
        list_keys: further keys to give as lists, such as boxes that come from MONAI's own transforms.

    Example:
        >>> case = {"image": np.ones((1, 8, 8)), "label": np.eye(8)[None]}
        >>> PatchCollate(dtype={"label": np.uint8})([[case, case], [case, case]])["label"].shape
        torch.Size([4, 1, 8, 8])
    """

    def __init__(
        self,
        *,
        dtype: Mapping[Hashable, Any] | Any = None,
        pin_memory: bool = False,
        max_buffers: int = 8,
        list_keys: KeysCollection = (),
    ) -> None:
        self._list_keys = ensure_tuple(list_keys)
        by_key = dtype if isinstance(dtype, Mapping) else {} if dtype is None else {None: dtype}
        self._dtypes = {key: torch_dtype(value) for key, value in by_key.items()}
        self._pool = BufferPool(whole_number(max_buffers, "max_buffers", 0))
        self._pin = pin_memory and torch.cuda.is_available()
        if pin_memory and not self._pin:
            warn("pin_memory=True has no effect, as there is no CUDA device.", stacklevel=2)

    def __call__(self, batch: Sequence[Any]) -> Any:
        samples = [sample for case in batch for sample in case] if isinstance(batch[0], list) else list(batch)
        return self._batch(samples, {}, lambda at: name_of(samples[at], at))

    def _for_loader(self, pool: BufferPool, pin: bool, list_keys: Sequence[Hashable]) -> PatchCollate:
        own = copy.copy(self)
        own._pool, own._pin, own._list_keys = pool, pin or self._pin, (*self._list_keys, *list_keys)
        return own

    def _batch(self, samples: list[Any], filled: Mapping[Hashable, torch.Tensor], name: Callable[[int], str]) -> Any:
        """`filled` has, for some keys, the memory into which their patches were cut. Errors `name` the samples."""
        require_same_keys(samples, name)
        keys = list(samples[0]) if isinstance(samples[0], Mapping) else [None]
        if unknown := [key for key in self._dtypes if key not in keys]:
            raise ValueError(f"dtype must map keys of the samples, which are {keys}, to dtypes; it has {unknown}.")
        if not isinstance(samples[0], Mapping):
            return self._collate(samples, None, None)
        has_note = isinstance(samples[0].get(LISTED), tuple)
        listed = (*self._list_keys, *(samples[0][LISTED] if has_note else ()))
        return {
            key: [self._entry(sample[key], key) for sample in samples]
            if key in listed
            else self._collate(list(map(operator.itemgetter(key), samples)), key, filled.get(key))
            for key in keys
            if not (has_note and key == LISTED)
        }

    def _takes_as_cut(self, key: Hashable) -> bool:
        """Whether the batch at `key` is just the memory that its patches were cut into, so that none needs a tensor."""
        return key not in self._dtypes and key not in self._list_keys

    def _entry(self, value: Any, key: Hashable) -> Any:
        if not _is_dense_array(value):
            return value
        entry = _as_tensor(value)
        if key in self._dtypes:
            require_in_range(entry, self._dtypes[key], value, key)
        return entry.to(self._dtypes.get(key, entry.dtype))

    def _collate(self, values: list[Any], key: Hashable, filled: torch.Tensor | None) -> Any:
        if filled is not None and type(values[0]) is LazyArray:
            return (
                _with_metadata_of_patches(filled, values)
                if values[0].metadata.has_metadata and get_track_meta()
                else filled
            )
        if not all(map(_is_dense_array, values)):
            collated = _collate_small(values)
            if key not in self._dtypes:
                return collated
            require_in_range(collated, self._dtypes[key], None, key)
            return collated.to(self._dtypes[key])
        patches = [_as_tensor(value) for value in values]
        require_alike(patches, values, key)
        dtype = self._dtypes.get(key) or reduce(torch.promote_types, {patch.dtype for patch in patches})
        for patch, value in zip(patches, values) if key in self._dtypes else ():
            require_in_range(patch, dtype, value, key)
        if filled is not None and filled.dtype is dtype and _are_rows_of(filled, patches):
            collated = filled
        elif any(patch.requires_grad for patch in patches):
            collated = torch.stack(patches).to(dtype)
        else:
            collated = self._empty((len(patches), *patches[0].shape), dtype, patches[0].device)
            _copy_into(collated, patches)
        if get_track_meta() and isinstance(values[0], MetaTensor):
            return _with_batch_metadata(collated, values)
        return collated

    def _empty(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        if device.type != "cpu":
            return torch.empty(shape, dtype=dtype, device=device)
        large = math.prod(shape) * dtype.itemsize >= MIN_POOLED_BYTES
        if _in_worker_process():
            # A worker cannot know when the training process lets go of a batch, so it reuses nothing.
            return empty_shared(shape, dtype) if large else torch.empty(shape, dtype=dtype, device=device)
        if large and not self._pin:
            return self._pool.empty(shape, dtype)
        # Torch's own pool of pinned blocks also waits for the copies to a GPU that read them.
        return torch.empty(shape, dtype=dtype, device=device, pin_memory=self._pin)


def _are_rows_of(batch: torch.Tensor, patches: list[torch.Tensor]) -> bool:
    """Whether the steps after the cut have left each patch where it was."""
    first, step = batch.data_ptr(), batch[0].nbytes
    return (len(patches), *patches[0].shape) == batch.shape and all(
        patch.data_ptr() == first + number * step and patch.dtype is batch.dtype and patch.is_contiguous()
        for number, patch in enumerate(patches)
    )


def _in_worker_process() -> bool:
    """Thread workers have worker information too, but their batches cross no process boundary."""
    return get_worker_info() is not None and threading.current_thread() is threading.main_thread()


def _is_dense_array(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "biuf"
    return isinstance(value, torch.Tensor) and plain(value).layout is torch.strided


def _as_tensor(value: Any) -> torch.Tensor:
    if not isinstance(value, np.ndarray):
        return cast(torch.Tensor, plain(value))
    if value.flags.writeable and torch_can_view(value):
        return torch.from_numpy(value)
    return torch.from_numpy(np.array(value, dtype=value.dtype.newbyteorder("="), order="C"))


def _copy_into(batch: torch.Tensor, patches: list[torch.Tensor]) -> None:
    if not batch.is_cpu and all(patch.dtype == batch.dtype for patch in patches):
        torch.stack(patches, out=batch)
        return
    for row, patch in zip(batch.unbind(), patches):
        row.copy_(patch)  # torch spreads a large copy over its own threads


def _with_batch_metadata(collated: torch.Tensor, values: list[Any]) -> MetaTensor:
    if not all(isinstance(value, MetaTensor) for value in values):
        raise TypeError(
            "Some patches of one key have metadata and others have none. PersistentDataset drops it on a hit unless "
            "track_meta=True."
        )
    meta = _collated_metas([value.meta for value in values])
    rank = min(getattr(value, "spatial_ndim", 3) for value in values)
    return _as_batch(collated, meta, [value.applied_operations for value in values], rank)


def _with_metadata_of_patches(collated: torch.Tensor, patches: list[LazyArray]) -> MetaTensor:
    metas, affines, traces, rank = batch_meta(patches)
    meta = _collated_metas(metas, MetaKeys.AFFINE) | {MetaKeys.AFFINE: torch.from_numpy(affines)}
    if isinstance(pixdim := meta.get("pixdim"), torch.Tensor) and pixdim.ndim == 2:  # as `with_spacing_of` does for one
        axes = min(affines.shape[-1] - 1, 3, pixdim.shape[1] - 1)
        spacings = np.linalg.norm(affines[:, :axes, :axes], axis=1)
        pixdim[:, 1 : axes + 1] = torch.from_numpy(spacings + (spacings == 0))
    return _as_batch(collated, meta, traces, rank)


def _collated_metas(metas: Sequence[Mapping[Any, Any]], left_out: Hashable = None) -> dict[Any, Any]:
    shared = set(metas[0]).intersection(*metas[1:]) - {left_out}
    return {name: _collate_small(list(map(operator.itemgetter(name), metas))) for name in metas[0] if name in shared}


def _as_batch(collated: torch.Tensor, meta: dict[Any, Any], traces: Sequence[Any], rank: int) -> MetaTensor:
    traces = [trace or TraceKeys.NONE for trace in traces]
    batch = meta_tensor_like(meta_state(default_header(collated.ndim)), collated[...], meta, traces, [])
    batch.is_batch = True
    if hasattr(batch, "spatial_ndim"):  # since MONAI 1.6
        batch.spatial_ndim = min(rank, max(collated.ndim - 1, 1))
    return batch


def _collate_small(values: list[Any]) -> Any:
    """A NIfTI header is dozens of tiny arrays, and making a tensor of each would take longer than the patches."""
    first = values[0]
    kind = type(first)
    if len(set(map(type, values))) == 1:
        if (
            kind is np.ndarray
            and len(set(map(_FORM, values))) == 1
            and first.dtype.kind in "biuf"
            and first.dtype.isnative
        ):
            return torch.from_numpy(np.array(values))
        if kind in (bool, float) or (kind is int and max(map(abs, values)) < 2**63):
            return torch.from_numpy(np.array(values))
        if kind is tuple and len(set(map(len, values))) == 1 and set(map(type, itertools.chain(*values))) == {int}:
            return list(map(torch.from_numpy, np.array(values).T.copy()))  # such as the centers of crops
        if issubclass(kind, str):
            return values
        if kind is torch.Tensor and len(set(map(_FORM, values))) == 1 and not _in_worker_process():
            return torch.stack(values)
    return list_data_collate([{"value": value} for value in values])["value"]


def name_of(sample: Any, position: int) -> str:
    values = sample.values() if isinstance(sample, Mapping) else [sample]
    return file_name(*values) or f"sample {position} of the batch"


def require_same_keys(samples: list[Any], name: Callable[[int], str]) -> None:
    for at, sample in enumerate(samples) if isinstance(samples[0], Mapping) else ():
        if sample.keys() != samples[0].keys():
            key = next(key for key in (*samples[0], *sample) if (key in sample) != (key in samples[0]))
            has, lacks = map(name, (at, 0) if key in sample else (0, at))
            raise ValueError(
                f"The key {key!r} is in {has}, but not in {lacks}, so they cannot go into one batch. Give every case "
                "that key, remove it with DeleteItemsd or SelectItemsd, or pass a collate_fn that deals with it."
            )


def require_alike(patches: list[torch.Tensor], values: list[Any], key: Hashable) -> None:
    first = patches[0]
    for patch, value in zip(patches, values):
        if patch.shape != first.shape or patch.device != first.device:
            which = _patches_of(key)
            case = f" (from {file_name(values[0])} and {file_name(value)})" if file_name(value) else ""
            if patch.device != first.device:
                raise ValueError(f"{which} are on different devices, {first.device} and {patch.device}{case}.")
            raise ValueError(
                f"{which} have unequal shapes {tuple(first.shape)} and {tuple(patch.shape)}{case}. "
                + _way_out(value, key)
            )


def _way_out(value: Any, key: Hashable) -> str:
    as_list = f"Pass collate_fn=PatchCollate(list_keys={[key]}) to get them as a list"
    if value.ndim < 2 or (value.ndim == 2 and value.shape[1] in (4, 6)):
        return f"They look like boxes or their labels. {as_list}, or use MONAI's no_collation."
    pad = "give the cropper a pad_mode, so that small volumes yield full-size patches"
    crop = "add the key to the cropper's keys, or delete it with DeleteItemsd"
    if not isinstance(value, MetaTensor):
        return f"If they were not cropped, {crop}; if they were, {pad}."
    steps = [str(record.get(TraceKeys.CLASS_NAME)) for record in value.applied_operations]
    if "patch_index" in value.meta or "RandSpatialCrop" in steps:
        return f"To make them equal, {pad}."
    return f"They were not cropped: {crop}. For whole volumes, pass collate_fn=pad_list_data_collate."


def require_in_range(patch: torch.Tensor, dtype: torch.dtype, value: Any, key: Hashable) -> None:
    """Only on the host: reading the range back from a GPU would wait for it."""
    has_no_range = any(kind is torch.bool or kind.is_complex for kind in (dtype, patch.dtype))
    if has_no_range or not (patch.is_cpu and patch.numel()):
        return
    held, given = (torch.finfo(kind) if kind.is_floating_point else torch.iinfo(kind) for kind in (dtype, patch.dtype))
    if held.min <= given.min and given.max <= held.max:
        return
    voxels = to_numpy(patch)
    if dtype.is_floating_point and not np.isfinite([voxels.min(), voxels.max()]).all():
        voxels = np.nan_to_num(voxels, posinf=0, neginf=0)  # these stay what they are
    low, high = voxels.min().item(), voxels.max().item()
    if patch.is_floating_point() and not dtype.is_floating_point and voxels.ndim > 2 and low >= 0 and 0 < high < 1.001:
        collated_fractions(_patches_of(key, value), dtype, voxels[:, ::8])  # a blended border crosses many planes
    for extreme in (low, high):
        if not held.min - 1 < extreme < held.max + 1:
            whose = _patches_of(key, value)
            raise ValueError(
                f"{whose} hold {digits(extreme)}, which does not fit {dtype}. Give PatchCollate a wider dtype."
            )


def _patches_of(key: Hashable, value: Any = None) -> str:
    patches = "The patches" if key is None else f"The patches of {key!r}"
    return f"{patches} of {file}" if (file := file_name(value)) else patches
