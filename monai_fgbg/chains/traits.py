"""What a single step of a chain does to whole volumes."""

from __future__ import annotations

from typing import Any

import monai.transforms as mt

from ..transforms.cropper import Cropper, Cropperd
from ..transforms.indexer import Indexer, Indexerd
from .fused import Fused
from .swapping import OURS, is_ours, parts

_CROPPERS = Cropper, Cropperd, mt.Crop, mt.Cropd, mt.MultiSampleTrait
# MONAI's indexers have its MultiSampleTrait too.
_INDEXERS = *(kind for kind in OURS if "Indices" in kind.__name__), Indexer, Indexerd


def may_write(step: Any) -> bool:
    """Whether `step` may change its input in place."""
    is_known = isinstance(step, mt.LazyTrait) or type(step).__module__.startswith("monai.")
    return not is_known or isinstance(step, (mt.NormalizeIntensity, mt.NormalizeIntensityd))


def can_fuse(step: Any) -> bool:
    is_our_cropper = isinstance(step, Cropperd) and all(map(is_ours, parts(step)))
    return is_our_cropper and not getattr(step.cropper, "_per_channel", False)


def is_cropper(step: Any) -> bool:
    """Whether the steps after `step` get patches."""
    if isinstance(step, Fused):
        return step.cropper is not None
    return isinstance(step, _CROPPERS) and not isinstance(step, (mt.CropForeground, mt.CropForegroundd, *_INDEXERS))


def reads_whole_volume(cropper: Any) -> bool:
    if isinstance(cropper, Fused):
        cropper = cropper.cropper
    if hasattr(cropper, "w_key") or hasattr(cropper, "weight_map"):
        return True
    names = ("fg_indices_key", "indices_key", "fg_indices", "indices")
    given = [getattr(cropper, name) for name in names if hasattr(cropper, name)]
    return bool(given) and all(each is None for each in given)
