"""Which indexer serves a cropper, and making one for a cropper that has none."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

from monai.transforms import MapTransform

from ..transforms.class_crop import RandCropByLabelClassesd
from ..transforms.class_indices import ClassesToIndicesd
from ..transforms.fgbg_indices import FgBgToIndicesd
from ..transforms.indexer import Indexerd
from ..transforms.options import built_from
from ..transforms.region_crop import RandCropByRegionsd
from ..transforms.region_indices import RegionsToIndicesd
from .swapping import is_ours

_POSTFIX = "_accelerated"


def written_keys(step: Any) -> set[str]:
    if not (isinstance(step, Indexerd) and is_ours(step)):
        return set()
    postfixes = [getattr(step, name) for name in ("fg_postfix", "bg_postfix", "indices_postfix") if hasattr(step, name)]
    return {f"{key}{postfix}" for key in step.keys for postfix in postfixes}


def serves(step: Any, cropper: Any) -> bool:
    """Whether `step` makes the indices that `cropper` consumes, and no others."""
    return bool(cropper._consumed_keys()) and written_keys(step) == set(cropper._consumed_keys())


def with_compact_indexer(earlier: Sequence[Any], cropper: Any) -> list[Any]:
    """`earlier`, with the indexer of `cropper` made compact unless a step between them may look at its indices."""
    steps = list(earlier)
    for at in reversed(range(len(steps))):
        step = steps[at]
        if serves(step, cropper):
            if getattr(step.converter, "_compact", True) is False and step.converter.output_shape is None:
                steps[at] = copy.deepcopy(step)
                steps[at].converter._compact = True
            break
        if not isinstance(step, MapTransform) or set(step.keys) & set(cropper._consumed_keys()):
            break
        if not (type(step).__module__.startswith("monai.") or is_ours(step)):
            break
    return steps


def scans_at_each_call(cropper: Any) -> bool:
    return hasattr(cropper, "label_key") and not cropper._consumed_keys()


def add_indexer(cropper: Any) -> Any:
    """An indexer that finds what `cropper` would scan for. The cropper is told the keys of its indices."""
    inner, label = cropper.cropper, cropper.label_key
    options = {"label_channels": inner._rule.channels, "ignore_values": inner._rule.ignored or None}
    options |= {
        **vars(inner),
        "keys": [label],
        "image_key": cropper.image_key,
        "allow_missing_keys": True,
        "compact": True,
    }
    if isinstance(cropper, RandCropByLabelClassesd):
        cropper.indices_key = f"{label}{_POSTFIX}_cls"
        return built_from(ClassesToIndicesd, options, indices_postfix=f"{_POSTFIX}_cls")
    cropper.fg_indices_key, cropper.bg_indices_key = f"{label}{_POSTFIX}_fg", f"{label}{_POSTFIX}_bg"
    kind = RegionsToIndicesd if isinstance(cropper, RandCropByRegionsd) else FgBgToIndicesd
    return built_from(kind, options, fg_postfix=f"{_POSTFIX}_fg", bg_postfix=f"{_POSTFIX}_bg")
