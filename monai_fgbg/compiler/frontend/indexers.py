"""Which indexer serves a cropper, and making one for a cropper that has none."""

from __future__ import annotations

import copy
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

from monai.transforms import MapTransform

from ..._core.steps import step_name
from ...ops.moves import Crop
from ...runtime.program import Placement, Step, Transform, added_step
from ...transforms.class_crop import RandCropByLabelClassesd
from ...transforms.class_indices import ClassesToIndicesd
from ...transforms.content_indices import PatchContentToIndicesd
from ...transforms.fgbg_indices import FgBgToIndicesd
from ...transforms.indexer import Indexerd
from ...transforms.options import built_from
from ...transforms.region_crop import RandCropByRegionsd
from ...transforms.region_indices import RegionsToIndicesd
from .copies import is_ours

ADDED_POSTFIX = "_accelerated"


def serves(step: Step, crop: Crop) -> bool:
    """Whether `step` makes the indices that `crop` consumes, and no others."""
    indexer = step.transform
    if not (isinstance(indexer, Indexerd) and is_ours(indexer) and crop.index_keys):
        return False
    postfixes = [
        getattr(indexer, name) for name in ("fg_postfix", "bg_postfix", "indices_postfix") if hasattr(indexer, name)
    ]
    return {f"{key}{postfix}" for key in indexer.keys for postfix in postfixes} == set(crop.index_keys)


def indexer_of(earlier: Sequence[Step], crop: Crop) -> tuple[Step | None, frozenset[Hashable]]:
    """The step that serves `crop`, and the keys that it reads; none of those if its indices cannot follow a view."""
    step = next((step for step in reversed(earlier) if serves(step, crop)), None)
    indexer: Any = step and step.transform
    if step is None or isinstance(indexer, PatchContentToIndicesd) or getattr(indexer, "reference_key", None):
        return step, frozenset()
    return step, frozenset({*indexer.keys, indexer.image_key} - {None})


def with_compact_indexer(earlier: Sequence[Step], crop: Crop) -> list[Step]:
    """`earlier`, with the indexer of `crop` made compact unless a step between them may look at its indices."""
    steps = list(earlier)
    for at, step in reversed(list(enumerate(steps))):
        if serves(step, crop):
            indexer: Any = copy.deepcopy(step.transform)
            if getattr(indexer.converter, "_compact", True) is False and indexer.converter.output_shape is None:
                indexer.converter._compact = True
                steps[at] = replace(step, transform=indexer)
            break
        is_known = type(step.transform).__module__.startswith("monai.") or is_ours(step.transform)
        if not (isinstance(step.transform, MapTransform) and is_known) or set(step.keys) & set(crop.index_keys):
            break
    return steps


def indexer_step(indexer: Any, wrapper: Transform) -> Step:
    """The step of the cached front in which `wrapper` runs an `indexer` that the compiler has added."""
    return added_step(step_name(indexer), wrapper, "so that the label is scanned once", Placement.CACHED)


def indexer_for(cropper: Any, number: str = "") -> tuple[Any, Any, tuple[Hashable, ...]]:
    """An indexer that finds what `cropper` would scan for, a copy of that which takes its indices, and their keys."""
    cropper = copy.copy(cropper)
    inner, label, postfix = cropper.cropper, cropper.label_key, ADDED_POSTFIX + number
    options = {"label_channels": inner._rule.channels, "ignore_values": inner._rule.ignored or None}
    options |= {
        **vars(inner),
        "keys": [label],
        "image_key": cropper.image_key,
        "allow_missing_keys": True,
        "compact": True,
        "allow": inner._allowed,
    }
    if isinstance(cropper, RandCropByLabelClassesd):
        cropper.indices_key = f"{label}{postfix}_cls"
        return (
            built_from(ClassesToIndicesd, options, indices_postfix=f"{postfix}_cls"),
            cropper,
            cropper._consumed_keys(),
        )
    cropper.fg_indices_key, cropper.bg_indices_key = f"{label}{postfix}_fg", f"{label}{postfix}_bg"
    kind = RegionsToIndicesd if isinstance(cropper, RandCropByRegionsd) else FgBgToIndicesd
    indexer = built_from(kind, options, fg_postfix=f"{postfix}_fg", bg_postfix=f"{postfix}_bg")
    return indexer, cropper, cropper._consumed_keys()
