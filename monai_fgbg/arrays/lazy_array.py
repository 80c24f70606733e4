"""`LazyArray`, which stands for a tensor between folded steps, and the way from an array to it and back."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from monai.data import MetaTensor, get_track_meta

from .._core.arrays import plain
from .._core.copies import replicate
from .._core.interop import spatial_rank
from ..geometry.maps import identity_map, with_rank
from ..geometry.plan import Note, Plan
from ..volumes.pending import with_pending_applied
from ..volumes.sources import Source, affine_of, default_header, header_of
from ..volumes.volume import Volume
from .actions import (
    DropAxis,
    Effect,
    Move,
    Retype,
    merged,
    source_dtype,
    with_clip_first,
)
from .deferred import deferred_on, is_deferred
from .metadata import Record, Template, TraceId, record_of, template_of
from .views import FusionBarrier, View, plain_view

DEVICES = ("cpu", "cuda")  # for which there are kernels


class Metadata(NamedTuple):
    """What a patch takes from the metadata of its source, and what it adds."""

    header: MetaTensor
    dropped: int = 0  # records at the end of the header's trace
    shared: int = 0  # records at the start of the patch's own that other patches have too
    note: Note = ()
    has_metadata: bool = True
    needs_memory: bool = False  # of its own, even if no step changes a voxel
    is_remade: bool = False  # its source is not the Volume that the stage was given, so no cached index is of it
    device: torch.device | None = None  # on which a whole volume is to be made, if not on that of its source


def _of_the_view(method: Callable[..., None]) -> Any:
    """A property that reads the view's attribute of that name in C. Ops ask for these at every draw."""
    return property(attrgetter(f"view.{method.__name__}"))


class LazyArray(NamedTuple):
    """One key of a sample while folded steps draw: the `view` of its voxels, its `records`, and its metadata.

    `matrix` leads from its voxels to those of the `start`, which has `start_affine`.
    """

    view: View
    matrix: np.ndarray  # from a voxel of the patch to one of `start`
    records: tuple[Record, ...]
    metadata: Metadata
    start: View  # the input of the present group
    start_affine: np.ndarray
    start_records: int = 0

    @_of_the_view
    def channels(self) -> None: ...
    @_of_the_view
    def size(self) -> None: ...
    @_of_the_view
    def dtype(self) -> None: ...

    @property
    def affine(self) -> np.ndarray:
        affine: np.ndarray = self.start_affine @ with_rank(self.matrix, len(self.start_affine) - 1)
        return affine

    @property
    def meta(self) -> Mapping[str, object]:
        meta: Mapping[str, object] = self.metadata.header.meta
        return meta


def why_not_lazy(value: object) -> str | None:
    """Why the kernels cannot read `value`."""
    if not isinstance(value, (np.ndarray, torch.Tensor, Volume)):
        return f"its input is a {type(value).__name__}"
    values = plain(value)
    if values.ndim not in (3, 4) or not values.shape[0]:
        return "the kernels need two or three spatial axes"
    if 0 in values.shape:
        return "its input is empty"
    if isinstance(values, torch.Tensor) and (values.requires_grad or values.is_complex()):
        return "its input is complex or needs gradients"
    if not isinstance(values, np.ndarray) and values.device.type not in DEVICES:
        return f"its input is on {values.device}, and the kernels run only on the CPU and on CUDA"
    if isinstance(values, np.ndarray) and values.dtype.kind not in "biuf":
        return f"its input has the dtype {values.dtype}"
    return None


def lazy_array_of(source: Source, clips_first: bool = False) -> LazyArray:
    """All of `source`, after the steps that were deferred on it."""
    deferred = deferred_on(source := with_pending_applied(source))
    header, view = header_of(source), deferred.with_point_ops()
    trace = header.applied_operations if isinstance(source, Volume) else ()
    markers = next((count for count, record in enumerate(reversed(trace)) if not is_deferred(record)), len(trace))
    metadata, start = Metadata(header, markers, len(deferred.records)), plain_view(source) if markers else view
    view = with_clip_first(view) if clips_first else view
    return LazyArray(view, view.matrix, deferred.records, metadata, start, affine_of(header))


def lazy_array_of_volume(volume: Volume, clips_first: bool) -> LazyArray | None:
    """`lazy_array_of`, or None if the kernels cannot read `volume`. Most of the work is done once for each Volume."""
    if (parts := volume._derived.get("patch")) is None or clips_first:
        patch = None if why_not_lazy(volume) else lazy_array_of(volume, clips_first)
        if patch is not None and not clips_first:
            volume._derived["patch"] = (
                patch.view[1:],
                patch.records,
                patch.metadata,
                patch.start[1:],
                patch.start_affine,
            )
        return patch
    view = View(volume, *parts[0])
    return LazyArray(view, view.matrix, parts[1], parts[2], View(volume, *parts[3]), parts[4])


def restarted(patch: LazyArray, is_barrier: bool = False) -> LazyArray:
    """`patch` as the input of a new group. If it `is_barrier`, no warp of that group sees past its edges."""
    view = patch.view
    if is_barrier and (view.is_moved or view.point_ops or view.dtype is not source_dtype(view)):
        view = view.then(FusionBarrier())
    elif is_barrier:
        view = View(view.source, view.matrix, view.size, view.channels, view.dtype)
    return LazyArray(
        view, identity_map(len(view.size)), patch.records, patch.metadata, view, patch.affine, len(patch.records)
    )


def shared(patch: LazyArray, note: Note = ()) -> LazyArray:
    """`patch` as one of several that go on from here."""
    metadata = patch.metadata._replace(shared=len(patch.records), note=(*patch.metadata.note, *note), needs_memory=True)
    return patch._replace(metadata=metadata)


def cut_each(
    patch: LazyArray, plan: Plan, moves: Sequence[np.ndarray], records: Sequence[Record | None]
) -> list[LazyArray]:
    """A patch for each box of `plan`, none of which is padded. Each has one of the `moves` and of the `records`."""
    view, matrix, earlier, (header, dropped, _, note, has_metadata, _, is_remade, _) = patch[:4]
    patches, of_views = [], moves if view.matrix is identity_map(len(view.size)) else list(map(view.matrix.dot, moves))
    for box, own_note, record, of_view, of_patch in zip(
        plan.boxes, plan.notes, records, of_views, of_views if matrix is view.matrix else map(matrix.dot, moves)
    ):
        metadata = Metadata(header, dropped, len(earlier), note + own_note, has_metadata, True, is_remade)
        trace = earlier if record is None else (*earlier, record)
        patches.append(
            LazyArray(View(view.source, of_view, box.size, *view[3:]), of_patch, trace, metadata, *patch[4:])
        )
    return patches


def remade(patch: LazyArray) -> LazyArray:
    """`patch` after a step for which MONAI makes a new MetaTensor."""
    return patch._replace(metadata=patch.metadata._replace(is_remade=True))


def after(patch: LazyArray, effect: Effect, merging: bool = False) -> LazyArray:
    """`patch` after the `effect` of a step. With `merging`, pads and point ops stay in the pass of the warps."""
    (actions, record, step_matrix), view = effect, patch.view
    for action in actions:
        if type(action) is Move and action.padding is None and view.path is None:  # the commonest by far
            view = View(view.source, view.matrix.dot(action.matrix), action.size, *view[3:])
            continue
        if isinstance(action, (Retype, DropAxis)):
            patch = _with_other_metadata(patch, action)
        view = merged(view, action, merging)
    matrix = patch.matrix
    if step_matrix is not None:  # until a pass or a barrier, the view has the same matrix
        is_shared = matrix is patch.view.matrix and len(actions) == 1 and view.source is patch.view.source
        matrix = (
            view.matrix if is_shared and type(action) is Move and action.matrix is step_matrix else matrix @ step_matrix
        )
    return LazyArray(view, matrix, patch.records if record is None else (*patch.records, record), *patch[3:])


def _with_other_metadata(patch: LazyArray, action: Retype | DropAxis) -> LazyArray:
    metadata, rank = patch.metadata, len(patch.size)
    if isinstance(action, DropAxis):
        affine = patch.affine
        if action.from_affine and len(affine) > action.axis + 1:
            affine = np.delete(np.delete(affine, action.axis, 0), action.axis, 1)
        return patch._replace(matrix=identity_map(rank - 1), start_affine=affine)
    if not action.has_metadata:
        metadata = metadata._replace(header=default_header(rank + 1), dropped=0, shared=0, note=(), has_metadata=False)
        return LazyArray(patch.view, identity_map(rank), (), metadata, patch.view, affine_of(metadata.header))
    if action.keeps_trace:
        return patch._replace(metadata=metadata._replace(has_metadata=True))
    metadata = metadata._replace(has_metadata=True, dropped=len(metadata.header.applied_operations), shared=0)
    return patch._replace(records=(), metadata=metadata, start_records=0)


def untouched_voxels(patch: LazyArray) -> torch.Tensor | None:
    """Without a crop, what no step has changed stays the tensor that it was, as in MONAI."""
    view = patch.view
    if patch.metadata.needs_memory or not isinstance(view.source, torch.Tensor) or view.point_ops or view.is_moved:
        return None
    voxels: torch.Tensor = plain(view.source)[...]
    return voxels if voxels.dtype is view.dtype else None


def finished(patch: LazyArray, voxels: torch.Tensor) -> torch.Tensor:
    """The rendered `voxels` of `patch`, with its metadata."""
    metadata, records = patch.metadata, list(patch.records)
    if not (metadata.has_metadata and get_track_meta()):
        return voxels
    if metadata.shared:
        records[: metadata.shared] = replicate(records[: metadata.shared], 1)[0]
    result = template_of(metadata.header).patch(metadata.header, voxels, patch.affine, metadata.note, records)
    if metadata.dropped:
        end = len(metadata.header.applied_operations)
        del result.applied_operations[end - metadata.dropped : end]
    if getattr(result, "spatial_ndim", 0) > len(patch.size):  # since MONAI 1.6
        result.spatial_ndim = len(patch.size)
    return result


RESAMPLED = TraceId("Resampled", 0)  # no step of the user's chain has that id, and so none takes the record for its own


def with_one_record(patch: LazyArray, keeps_markers: bool) -> LazyArray:
    """`patch` with the records of a group replaced by one.

    The markers of deferred steps tell those, in an inversion, that this record has undone them.
    """
    info = {"matrix": patch.matrix.copy(), "mode": "bilinear" if patch.view.linear else "nearest"}
    metadata = patch.metadata._replace(shared=min(patch.metadata.shared, patch.start_records))
    records = (*patch.records[: patch.start_records], record_of(RESAMPLED, patch.start.size, info))
    return patch._replace(records=records, metadata=metadata._replace(dropped=0) if keeps_markers else metadata)


class BatchMeta(NamedTuple):
    """The metadata of the patches of one key. The `metas` share their values, affines too, with the sources."""

    metas: list[dict[Any, Any]]
    affines: np.ndarray  # those of the patches
    traces: list[list[Record]]
    spatial_ndim: int


def batch_meta(patches: Sequence[LazyArray]) -> BatchMeta:
    """What `finished` would give each of `patches`, at a fraction of the cost. All must have metadata."""
    metas, traces, ranks = [], [], []
    templates: dict[int, Template] = {}
    for patch in patches:
        header, dropped, shared_records, note = patch.metadata[:4]
        if id(header) not in templates:
            templates[id(header)] = template_of(header)
            ranks.append(spatial_rank(header, len(patch.size)))
        trace, records = templates[id(header)].new_trace(), patch.records
        del trace[len(trace) - dropped :]
        trace += (
            [*replicate(list(records[:shared_records]), 1)[0], *records[shared_records:]] if shared_records else records
        )
        traces.append(trace)
        metas.append({**header.meta, **dict(note)})
    starts = np.array(list(map(attrgetter("start_affine"), patches)))
    matrices = with_rank(np.array(list(map(attrgetter("matrix"), patches))), starts.shape[-1] - 1)
    return BatchMeta(metas, starts @ matrices, traces, min(ranks))
