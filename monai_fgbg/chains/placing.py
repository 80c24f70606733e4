"""The plan of a crop whose inputs are views, since the steps before it were folded."""

from __future__ import annotations

import copy
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from monai.utils import ImageMetaKey, MetaKeys

from .._core.interop import meta_state, meta_tensor_like
from .._core.naming import describe
from ..geometry.maps import identity_map, shift_map, with_rank
from ..geometry.plan import Box, Plan, translations
from ..index.blending import is_named_like_a_label
from ..patches.kernels.job import BORDER, CONSTANT
from ..patches.rendering import device_of, render
from ..patches.views import View
from ..sampling.placement import center_bounds, jitter_offsets
from ..transforms.center_cropper import CenterCropperd
from ..transforms.cropper import Planned
from ..volumes.agreement import lie_apart
from ..volumes.formats.reader import Reader
from ..volumes.header import no_voxels
from ..volumes.sources import header_of, spatial_shape
from ..volumes.volume import Volume, volume_from_reader
from .rules.rule import Views
from .splitting import step_name


class Placed(NamedTuple):
    """A plan, and for each of its patches the matrix from its voxels to those of the views."""

    plan: Plan
    moves: np.ndarray


@dataclass(frozen=True, eq=False)
class _NoVoxels(Reader):
    kind = "none"

    @property
    def seekable(self) -> bool:
        return False  # which keeps the checks that read voxels away


def is_moved(view: View) -> bool:
    identity = identity_map(len(view.size))
    same = view.matrix is identity or np.array_equal(view.matrix, identity)
    return not same or view.size != spatial_shape(view.source, "input")


def _stand_in(view: View) -> Any:
    """What a cropper needs to know of `view`: its grid, and its file for messages."""
    if not is_moved(view):
        return view.source
    source = header_of(view.source)
    names = (ImageMetaKey.FILENAME_OR_OBJ, MetaKeys.ORIGINAL_AFFINE)
    meta = {name: source.meta[name] for name in names if name in source.meta}
    header = meta_tensor_like(
        meta_state(source), no_voxels(view.ndim), meta | {MetaKeys.AFFINE: torch.from_numpy(view.affine)}, [], []
    )
    return volume_from_reader(_NoVoxels(view.shape), view.dtype, torch.device("cpu"), header)


def reference_key(cropper: Any, views: Views) -> Hashable:
    named = getattr(cropper, "label_key", None) or getattr(cropper, "w_key", None)
    return named if named in views else next(iter(views), None)


def on_one_grid(cropper: Any, views: Views) -> Views:
    """`views`, with those whose source has another grid moved to the place of the reference in the world."""
    key = reference_key(cropper, views)
    if key is None:
        return views
    reference, aligned = views[key], dict(views)
    for name, view in views.items():
        if name != key and len(view.size) == len(reference.size) and lie_apart(view.source, reference.source):
            rank = len(view.size)
            matrix = np.linalg.solve(*(with_rank(each.affine, rank) for each in (view, reference)))
            is_image = view.dtype.is_floating_point and not is_named_like_a_label(name)
            padding = CONSTANT if view.linear is None else view.padding
            warped = view.warped(matrix, reference.size, is_image or bool(view.linear), padding)
            aligned[name] = warped._replace(fill=view.fill, dtype=torch.float32 if warped.linear else view.dtype)
    return aligned


def place(cropper: Any, sample: dict[Hashable, Any], views: Views, on_source: bool, is_fixed: bool) -> Placed | None:
    """Draw as `cropper` does, and take its indices out of `sample`.

    With `on_source`, centers are drawn in the source and carried through its view, which may be the same at each fetch.
    """
    seen = {**sample, **{key: _stand_in(view) for key, view in views.items()}}
    reference = views.get(reference_key(cropper, views))
    moved, moves = reference is not None and is_moved(reference), None
    if on_source and reference is not None and moved and isinstance(cropper, CenterCropperd):
        planned, moves = _carried(cropper, sample, reference, is_fixed)
    else:
        scanned = [getattr(cropper, name, None) for name in ("label_key", "image_key", "w_key")]
        drawn_on = seen | {key: sample[key] for key in scanned if key in sample and (on_source or not moved)}
        planned = cropper._plan(drawn_on)
        for key in set(sample) - set(drawn_on):
            del sample[key]
    if planned is None or not views:
        return planned and Placed(planned.plan, np.empty(0))
    cropper._for_each_key(seen, planned, lambda _: None)
    plan = planned.plan
    return Placed(plan, translations([box.start for box in plan.boxes], len(plan.shape)) if moves is None else moves)


def _carried(cropper: Any, sample: dict[Hashable, Any], view: View, is_fixed: bool) -> tuple[Planned, np.ndarray]:
    inner = cropper.cropper
    random, request = inner._random(), inner._request(view.size)
    planned = _of_single_voxels(cropper)._plan(sample)
    voxels = np.array([box.start for box in planned.plan.boxes])
    try:
        back = np.linalg.inv(view.matrix)
    except np.linalg.LinAlgError as error:
        raise ValueError(
            f"A transform before {step_name(cropper)} flattens the {describe('label', view.source)}."
        ) from error
    exact = voxels @ back[:-1, :-1].T + back[:-1, -1]
    points = np.rint(exact).astype(np.int64)

    # A warp can move a voxel out of its grid. The patch then follows it, and shows what the source has there.
    lows, highs = center_bounds(request.size, view.size, request.allow_smaller, request.controls)
    size = request.size if request.controls.padded else tuple(map(min, request.size, view.size))
    halves = np.array(size) // 2
    centers = np.clip(points + jitter_offsets(random, request, len(points)), lows, highs)
    starts = np.clip(centers - halves, points - size + 1, points)
    moves = translations(starts.tolist(), len(size))
    for move, voxel, point, place in zip(moves, voxels, points, exact):
        if not _shows(view, voxel, point, Box(tuple(move[:-1, -1]), size), look_around=is_fixed):
            move[:-1, -1] += place - point  # by less than a voxel, so that no thin structure falls between two
    plan = planned.plan._replace(shape=view.size, boxes=tuple(Box(tuple(start), size) for start in starts.tolist()))
    return planned._replace(plan=plan.noting("crop_center", map(tuple, (starts + halves).tolist()))), moves


_single_voxel_croppers: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


def _of_single_voxels(cropper: Any) -> Any:
    """`cropper` with patches of one voxel. It is the same object each time, so that it gives each warning once."""
    if cropper not in _single_voxel_croppers:
        _single_voxel_croppers[cropper] = copy.copy(cropper)
        _single_voxel_croppers[cropper].cropper = copy.copy(cropper.cropper)
    single = _single_voxel_croppers[cropper]
    controls = replace(cropper.cropper._controls, padded=True, keep_center=True, jitter=0.0)
    vars(single.cropper).update(vars(cropper.cropper), spatial_size=1, _controls=controls)
    return single


def _shows(view: View, voxel: np.ndarray, point: np.ndarray, box: Box, look_around: bool) -> bool:
    """Whether the patch at `box` shows the source's `voxel` at `point`, or its value next to that."""
    if np.array_equal(np.rint(view.matrix[:-1] @ [*point, 1]), voxel):
        return True
    source = view.source
    is_cheap_to_read = device_of(source).type == "cpu" and (not isinstance(source, Volume) or source._reader.seekable)
    if not (look_around and is_cheap_to_read):
        return False
    low = np.maximum(point - 1, box.start)
    size = tuple((np.minimum(point + 2, np.add(box.start, box.size)) - low).astype(int).tolist())
    bare = view._replace(linear=None, tone=None, padding=BORDER)
    drawn = bare._replace(matrix=shift_map(voxel.tolist()), size=(1,) * len(size))
    around, value = (
        patch.reshape(view.channels, -1) for patch in render([bare.moved(shift_map(low.tolist()), size, None), drawn])
    )
    return bool((around == value).all(0).any())
