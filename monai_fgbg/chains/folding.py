"""Which steps around a crop can be folded into it."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Hashable, Sequence
from typing import Any, NamedTuple

import monai.transforms as mt
import numpy as np

from ..patches.views import view_of
from ..transforms.center_cropper import CenterCropperd
from ..transforms.content_indices import PatchContentToIndicesd
from ..transforms.to_volume import ToVolumed
from .box_paths import BoxPaths
from .indexing import serves
from .rules import RULES, fold, kind_of
from .rules.rule import PAD, TONE, WARP
from .splitting import is_cacheable


class Policy(NamedTuple):
    """`obstacle` is what keeps every step of the chain from being folded, if anything does."""

    resample_once: bool
    obstacle: str | None
    boxes: BoxPaths

    def why_not(self, step: Any) -> str | None:
        """Why `step` cannot be folded anywhere, with the way out if there is one."""
        if (kind := kind_of(step)) is None:
            bases = [known.__name__ for known in RULES if isinstance(step, known)]
            return f"it is a subclass of {bases[0]}, which may do anything" if bases else "no rule folds it"
        if kind == WARP and not self.resample_once:
            return "folding it changes its values, so pass resample_once=True to allow that"
        return self.obstacle or self.boxes.obstacles.get(id(step)) or RULES[type(step)].obstacle(step)

    def run_after(self, steps: Sequence[Any], keys: Collection[Hashable] | None) -> list[Any]:
        """The first of `steps` that fold into a copy of `keys`. A pad would show the voxels around a patch."""

        def folds(step: Any) -> bool:
            return not self.why_not(step) and kind_of(step) != PAD and (keys is None or set(step.keys) <= set(keys))

        return list(itertools.takewhile(folds, steps))

    def run_before(self, earlier: Sequence[Any], cropper: Any, in_front: bool) -> list[Any]:
        """The last of the `earlier` steps that the crop takes over: those that fold, and the cropper's indexer."""
        cached = len(list(itertools.takewhile(is_cacheable, earlier))) if in_front else 0
        indexer = next((step for step in reversed(earlier) if serves(step, cropper)), None)
        if cropper._consumed_keys() and (
            indexer is None or isinstance(indexer, PatchContentToIndicesd) or getattr(indexer, "reference_key", None)
        ):
            return []
        scanned = {
            getattr(owner, name, None) for owner in (cropper, indexer) for name in ("label_key", "w_key", "image_key")
        }
        scanned = (scanned | set(getattr(indexer, "keys", ()))) - {None}
        if not scanned <= set(cropper.keys):
            return []
        start = len(earlier)
        while start and (
            earlier[start - 1] is indexer or self._folds_before(earlier[start - 1], cropper, scanned, start <= cached)
        ):
            start -= 1
        run = list(earlier[start:])
        if indexer is not None and (indexer not in run or any(map(is_cacheable, run[run.index(indexer) + 1 :]))):
            return []
        if self.resample_once:
            # Fixed steps on arrays stay cached. Only a pad at the very end is worth leaving to the crop.
            while start < cached and _are_arrays(earlier[:start]) and not _only_pads(earlier[start:cached], indexer):
                start += 1
            return list(earlier[start:])
        # The exact fold of a pad needs indices of the padded grid, which only the cached front can make.
        is_indexed_in_front = hasattr(cropper, "label_key") and cached == len(earlier)
        can_index = is_indexed_in_front or not isinstance(cropper, CenterCropperd)
        is_one_pad = sum(step is not indexer for step in run) == 1
        return run if can_index and is_one_pad and cropper.cropper._padding is None else []

    def _folds_before(self, step: Any, cropper: Any, scanned: set[Any], cached: bool) -> bool:
        if self.why_not(step) or not set(step.keys) <= set(cropper.keys):
            return False
        if kind_of(step) == TONE and scanned & set(step.keys):
            # The index must see what it would have seen: a fixed threshold can be carried back through a rising window.
            only_image = not {getattr(cropper, "label_key", None), getattr(cropper, "w_key", None)} & set(step.keys)
            return self.resample_once and cached and only_image and hasattr(cropper, "label_key") and _is_rising(step)
        return self.resample_once or kind_of(step) == PAD


def _are_arrays(earlier: Sequence[Any]) -> bool:
    """Whether the steps so far are known to give arrays. Cases can also come as Volumes."""
    loaders = [step for step in earlier if isinstance(step, (mt.LoadImaged, ToVolumed))]
    return bool(loaders) and isinstance(loaders[-1], mt.LoadImaged)


def _only_pads(steps: Sequence[Any], indexer: Any) -> bool:
    return all(step is indexer or kind_of(step) == PAD for step in steps)


def _is_rising(step: Any) -> bool:
    views = fold(step, dict.fromkeys(step.keys, view_of(np.zeros((1, 1, 1), np.float32))))
    return all(view.tone is not None and view.tone.scale[0] > 0 for view in views.values())
