"""The random crop of inputs that are patches themselves, since the steps before it were folded."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, Protocol, cast

import numpy as np
import torch
from monai.utils import ImageMetaKey, MetaKeys

from .._core.arrays import as_tensor_for_reading
from .._core.interop import meta_state, meta_tensor_like
from .._core.limits import require_paddable
from .._core.names import Naming, describe
from .._core.warnings import warn_once
from ..arrays.actions import TO_FLOAT, Effect, Move, Warp, source_dtype
from ..arrays.deferred import deferred_on, has_deferred_steps
from ..arrays.lazy_array import LazyArray, after, cut_each, lazy_array_of, shared
from ..arrays.metadata import Record, record_of
from ..arrays.renderer import device_of, render, values_of
from ..arrays.samples import Data, Sample, materialize
from ..arrays.views import PassOutput, Turn, View, origin_of
from ..geometry.maps import shift_map, turn_of, turned_map, with_rank
from ..geometry.plan import Box, is_inside
from ..index.turned import turned_indices
from ..kernels.job import BORDER, CONSTANT
from ..ops.moves import Crop
from ..patches.records import CropTrace
from ..rules.indices import stale_indices
from ..rules.rule import allowing
from ..rules.voxels import Content
from ..sampling.controls import DrawOptions, MovedGrid
from ..sampling.staleness import knows_its_grid
from ..transforms.cropper import CropPlan, assemble
from ..volumes.agreement import lie_apart, require_aligned
from ..volumes.formats.reader import Reader
from ..volumes.header import no_voxels
from ..volumes.inspection import voxels_of_source
from ..volumes.sources import Source, grid_of
from ..volumes.volume import Volume, volume_from_reader
from .program import Group, Step

LazyArrays = dict[Hashable, LazyArray]


@dataclass(frozen=True, eq=False)
class _NoVoxels(Reader):
    """The reader of a Volume that stands only for a grid."""

    kind = "none"

    @property
    def seekable(self) -> bool:
        return False  # which keeps the checks that read voxels away


class Planner(Protocol):
    """The transform of a folded random crop."""

    @property
    def _allowed(self) -> tuple[str, ...]: ...

    def _plan_patches(self, sample: Sample, options: DrawOptions) -> CropPlan | None: ...


def crop_patches(step: Step, op: Crop, group: Group, sample: Sample, patches: LazyArrays, options: DrawOptions) -> Data:
    """The samples that the crop `step` makes of `sample`, which is used up. It has `patches` at the step's keys."""
    if len(patches) < len(sample):
        materialize([sample], sample.keys() - patches.keys())
    if group.resample_once:
        patches = _on_one_grid(op, patches)
    label_key = op.label_key or op.weights_key
    reference = patches.get(label_key) if group.on_source else None
    seen = sample | dict(zip(patches, map(stand_in, patches.values())))
    cropper, drawn_on = _ready_to_draw(step, op, seen, patches, reference) if op.scanned else (step.transform, seen)
    drawn: CropPlan | None
    if reference is not None and reference.view.is_moved:
        drawn, moves = _carried(step, group, cast(Planner, cropper), drawn_on, reference, options)
        for key in patches:
            with Naming(seen, {"label": label_key, "input": key}), allowing(cast(Planner, cropper)._allowed):
                require_aligned(seen[key], "input", reference.size, seen.get(label_key), "label")
    elif (drawn := cast(Planner, cropper)._plan_patches(drawn_on, options)) is None or not patches:
        rest = {key: sample[key] for key in drawn_on}
        return cast(Data, assemble(cropper, rest, {}, len(drawn.plan.boxes) if drawn else 1))
    else:
        moves = list(map(shift_map, map(attrgetter("start"), drawn.plan.boxes)))

    plan, columns = drawn.plan, {}
    trace = CropTrace(plan, [record_of(own, (), {}) for own in op.trace_ids], step.is_lazy) if op.trace_ids else None
    for key, patch in patches.items():
        if trace is None:
            records: Sequence[Record | None] = [None] * len(moves)
        else:
            records = trace.pending_records(len(plan.shape)) if step.is_lazy else trace.records()
        if drawn.paddings[key] is None and not step.is_lazy and patch.view.path is None:
            columns[key] = cut_each(patch, plan, moves, records)
            continue
        columns[key] = []
        for box, note, matrix, record in zip(plan.boxes, plan.notes, moves, records):
            if padding := None if is_inside(box, plan.shape) else drawn.paddings[key]:
                require_paddable(box.size)
            effect = Effect((Move(matrix, box.size, padding), *[TO_FLOAT] * step.is_lazy), record, matrix)
            columns[key].append(after(shared(patch, note), effect, group.resample_once))
    return cast(Data, assemble(cropper, dict(zip(drawn_on, map(sample.get, drawn_on))), columns, len(plan.boxes)))


def _ready_to_draw(
    step: Step, op: Crop, seen: Sample, patches: LazyArrays, carried: LazyArray | None
) -> tuple[Any, Sample]:
    """A cropper, and a sample with the indices that it needs, or else with the voxels that it scans.

    With a `carried` label, both are those of the group's input.
    """
    sample, has_indices = dict(seen), bool(op.index_keys) and all(map(seen.__contains__, op.index_keys))
    if has_indices and step.indexed is None and carried is None:
        if op.label_key in patches and patches[op.label_key].view.is_moved:
            _refuse_unplaced_indices(step, op, seen)
        return step.transform, sample
    scanned = {key: _at_start(patch) if carried else patch for key, patch in patches.items() if key in op.scanned}
    if carried is not None and op.image_key in scanned:
        scanned[op.image_key] = on_grid_of(scanned[op.image_key], _at_start(carried))
    _warn_of_casts(step, op, scanned)
    if has_indices and step.indexed is None:
        return step.transform, sample | {key: stand_in(patch) for key, patch in scanned.items()}
    indices = [sample.pop(key, None) for key in op.late_index_keys]
    if has_indices and None not in (turns := set(map(_turn_of, scanned.values()))):
        is_moved = any(patch.view.is_moved for patch in scanned.values())
        if not is_moved or (op.turns_indices and len(turns) == 1):
            sample |= {key: stand_in(patch) for key, patch in scanned.items()}
            if is_moved and (turn := turns.pop()):
                grid = grid_of(sample[op.label_key], "label")
                pair = turned_indices(indices if len(indices) == 2 else indices[0], *turn, grid)
                indices = pair if len(indices) == 2 else [pair]
            return step.indexed, sample | dict(zip(op.index_keys, indices))
    return step.transform, sample | {key: voxels_of(patch, key == op.weights_key) for key, patch in scanned.items()}


def _refuse_unplaced_indices(step: Step, op: Crop, seen: Sample) -> None:
    """The indices in `seen` were made before the group moved the label, and may remember no grid that shows it."""
    index = seen[op.index_keys[0]]
    first = index[0] if len(op.index_keys) == 1 and index is not None and len(index) else index
    if first is not None and not knows_its_grid(first):
        with Naming(seen, {"label": op.label_key}), allowing(cast(Planner, step.transform)._allowed):
            stale_indices(seen[op.label_key], lambda: f"it is moved after they were made, and before {step.name}")


def _warn_of_casts(step: Step, op: Crop, scanned: LazyArrays) -> None:
    """The report cannot say this, since only the data shows whether a cast changes anything."""
    for name, key, dtype in op.earlier_casts:
        if key not in scanned or (view := scanned[key].view).dtype is not dtype or isinstance(view.source, PassOutput):
            continue
        if not _has_harmless_dtype(view):
            cost = f"{name} changes the dtype of {key!r}, so {step.name} scans the whole volume again at each fetch."
            warn_once(step, "cast", f"{cost} Move {name} before the first random step, or after the crop.")


def _shows_source_values(view: View) -> bool:
    return not (isinstance(view.source, PassOutput) or view.point_ops or view.path is not None) and _has_harmless_dtype(
        view
    )


def _has_harmless_dtype(view: View) -> bool:
    kept = source_dtype(view)
    return view.dtype is kept or (view.dtype is torch.float32 and kept.itemsize < 4)


def _turn_of(patch: LazyArray) -> Turn | None:
    """How the source was flipped and turned, if that is all that has happened to it."""
    view = patch.view
    if patch.metadata.is_remade or not _shows_source_values(view) or (turn := turn_of(view.matrix)) is None:
        return None
    matrix, size = turned_map(view.source_size, *turn)
    return Turn(*turn) if view.size == size and np.array_equal(view.matrix.round(), matrix) else None


def _at_start(patch: LazyArray) -> LazyArray:
    """The input of the group, with the intensities that were deferred on it."""
    view = patch.start
    if has_deferred_steps(view.source) and (intensity_map := deferred_on(view.source).intensity_map):  # type: ignore[arg-type]
        view = view._replace(point_ops=intensity_map.point_ops(), dtype=torch.float32)
    return patch._replace(view=view, matrix=np.eye(len(view.size) + 1), records=patch.records[: patch.start_records])


def _with_grid_of(patch: LazyArray, voxels: torch.Tensor) -> torch.Tensor:
    header = patch.metadata.header
    names = (ImageMetaKey.FILENAME_OR_OBJ, MetaKeys.ORIGINAL_AFFINE)
    meta = {name: header.meta[name] for name in names if name in header.meta}
    meta[MetaKeys.AFFINE] = torch.from_numpy(patch.affine)
    return meta_tensor_like(meta_state(header), voxels, meta, [*header.applied_operations, *patch.records], [])


def stand_in(patch: LazyArray) -> Source:
    """What a cropper needs to know of `patch`: its grid, and its file for messages."""
    view = patch.view
    if not isinstance(view.source, PassOutput) and not view.is_moved and not view.point_ops:
        return view.source
    header = _with_grid_of(patch, no_voxels(len(view.shape)))
    return volume_from_reader(_NoVoxels(view.shape), view.dtype, torch.device("cpu"), header)


def voxels_of(patch: LazyArray, keeps_dtype: bool) -> Source:
    """The voxels of a patch, for a cropper to scan.

    The type of a weight map decides that of the centers. Anything else may come in a smaller dtype.
    """
    view = patch.view
    if _shows_source_values(view) and not view.is_moved and not (keeps_dtype and patch.records):
        return stand_in(patch)
    return _with_grid_of(patch, render([view])[0] if keeps_dtype else as_tensor_for_reading(values_of(view))[...])


def on_grid_of(patch: LazyArray, reference: LazyArray) -> LazyArray:
    """`patch`, moved to the place of `reference` in the world if its source has another grid."""
    starts = (stand_in(_at_start(each)) for each in (patch, reference))
    if len(patch.size) != len(reference.size) or not lie_apart(*starts):
        return patch
    view = patch.view
    matrix = np.linalg.solve(*(with_rank(each.affine, len(view.size)) for each in (patch, reference)))
    linear = (view.dtype.is_floating_point and not _holds_a_label(origin_of(view))) or bool(view.linear)
    warp = Warp(matrix, reference.size, linear, CONSTANT if view.linear is None else view.padding, merges=True)
    moved = after(patch, Effect((warp,), None, matrix), merging=True)
    kept = {"fill": view.fill, "ops_before_fill": view.ops_before_fill} if moved.view.source is view.source else {}
    return moved._replace(view=moved.view._replace(dtype=torch.float32 if moved.view.linear else view.dtype, **kept))


def _holds_a_label(source: Source) -> bool:
    known = source._derived if isinstance(source, Volume) else {}
    if "is a label" not in known:
        known["is a label"] = voxels_of_source(None, source).content in (Content.MASK, Content.CLASSES)
    return bool(known["is a label"])


def in_voxels_of(image: Source, label: Source) -> Source:
    """`image` on the grid of `label`, if the two lie apart. Their deferred steps are left out."""
    own, reference = (
        patch._replace(view=patch.start, matrix=np.eye(len(patch.size) + 1))
        for patch in map(lazy_array_of, (image, label))
    )
    return voxels_of(on_grid_of(own, reference), keeps_dtype=False)


def _on_one_grid(op: Crop, patches: LazyArrays) -> LazyArrays:
    reference = patches.get(op.label_key or op.weights_key) or next(iter(patches.values()), None)
    if reference is None:
        return patches
    return {key: patch if patch is reference else on_grid_of(patch, reference) for key, patch in patches.items()}


def _carried(
    step: Step, group: Group, cropper: Planner, sample: Sample, reference: LazyArray, options: DrawOptions
) -> tuple[CropPlan, list[np.ndarray]]:
    """A plan whose centers are drawn in the input of `group` and carried up to the crop, and a move for each box."""
    try:
        back = np.linalg.inv(reference.matrix)
    except np.linalg.LinAlgError as error:
        label = describe("label", reference.metadata.header)
        raise ValueError(f"A transform before {step.name} flattens the {label}.") from error
    drawn = cropper._plan_patches(sample, options._replace(moved_by=MovedGrid(back, reference.size)))
    assert drawn is not None and drawn.voxels is not None
    is_fixed = all(earlier.traits.is_fixed for earlier in group.steps[: group.crop_at])
    moves = [shift_map(box.start) for box in drawn.plan.boxes]
    for move, box, voxel, place in zip(
        moves, drawn.plan.boxes, drawn.voxels, drawn.voxels @ back[:-1, :-1].T + back[:-1, -1]
    ):
        if not _shows(reference.view, voxel, point := np.rint(place).astype(np.int64), box, look_around=is_fixed):
            move[:-1, -1] += place - point  # by less than a voxel, so that no thin structure falls between two
    return drawn, moves


def _shows(view: View, voxel: np.ndarray, point: np.ndarray, box: Box, look_around: bool) -> bool:
    """Whether the patch at `box` shows the source's `voxel` at `point`, or its value next to that."""
    if np.array_equal(np.rint(view.matrix[:-1] @ [*point, 1]), voxel):
        return True
    source = view.source
    if not look_around or isinstance(source, PassOutput) or device_of(source).type != "cpu":
        return False
    if isinstance(source, Volume) and not source._reader.seekable:
        return False
    low = np.maximum(point - 1, box.start)
    size = tuple((np.minimum(point + 2, np.add(box.start, box.size)) - low).astype(int).tolist())
    bare = view._replace(linear=None, point_ops=(), padding=BORDER)
    drawn = bare._replace(matrix=shift_map(voxel.tolist()), size=(1,) * len(size))
    around, value = (
        patch.reshape(view.channels, -1) for patch in render([bare.moved(shift_map(low.tolist()), size), drawn])
    )
    return bool((around == value).all(0).any())
