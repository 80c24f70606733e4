"""Patches at given boxes."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from functools import partial
from typing import Any

import torch
from monai.config import KeysCollection
from monai.data import MetaTensor
from monai.transforms import MultiSampleTrait

from .._core.names import Naming, describe
from ..geometry.plan import Plan
from ..rules.rule import Allow, allowing
from ..sampling.controls import DEFAULT_DRAW, DrawOptions
from ..sampling.given_boxes import as_corners, corners_by_name, path_parts, plan_given
from ..volumes.sources import Source
from .cropper import Cropper, Cropperd, Planned
from .options import PerKey


class CropByROI(Cropper, MultiSampleTrait):
    """Cut the boxes that you supply, and return a list of patches.

    A box is ``[start_0, start_1, ..., end_0, end_1, ...]`` in voxels, with the ends left out, or a tuple of slices.

    Args:
        rois: one box, a list of boxes, or a mapping from file name to either. A name may be the end of a path.
        per_channel: a patch is a group of equal-sized boxes, one for each channel. An input with one channel is cut at
            each. The affine is that of the first box, and such a patch cannot be inverted.
        pad_mode: lets boxes lie partly outside; see :doc:`controls`, also for `pad_value` and `copy`.

    Example:
        >>> CropByROI([0, 1, 2, 3])(np.eye(8)[None])[0].tolist()
        [[[0.0, 0.0], [1.0, 0.0]]]
    """

    def __init__(
        self,
        rois: Any = None,
        *,
        per_channel: bool = False,
        copy: bool | None = None,
        pad_mode: str | None = None,
        pad_value: float = 0,
        lazy: bool = False,
        allow: Allow = None,
    ) -> None:
        super().__init__(locals())
        self._per_channel = per_channel
        self._corners = None
        self._by_name = None
        if isinstance(rois, Mapping):
            named = rois.items()
            self._by_name = {
                path_parts(name): as_corners(boxes, per_channel, partial(str, name)) for name, boxes in named
            }
        elif rois is not None:
            self._corners = as_corners(rois, per_channel, lambda: "every case")

    def _defers(self, lazy: bool | None) -> bool:
        return not self._per_channel and super()._defers(lazy)

    def _sample(self, rois: Any, *inputs: Source) -> Plan:
        """The boxes are `rois`, or else ours for the first of `inputs` whose file name we know."""
        if rois is not None:
            corners = as_corners(rois, self._per_channel, lambda: f"the {describe('input', inputs[0])}")
        elif self._corners is not None:
            corners = self._corners
        elif self._by_name is not None:
            corners = corners_by_name(self._by_name, inputs)
        else:
            raise ValueError(f"There are no ROIs for the {describe('input', inputs[0])}.")
        return plan_given(corners, inputs[0], self._padding is not None, self._per_channel)

    def __call__(self, img: Source, rois: Any = None, lazy: bool | None = None) -> list[torch.Tensor]:
        with allowing(self._allowed):
            return self._cutter(self._sample(rois, img), lazy)(img, self._padding)

    def inverse(self, data: Any) -> Any:
        if self._per_channel and isinstance(data, MetaTensor):
            raise ValueError("A patch of per-channel ROIs has no single place in its volume, so it cannot be inverted.")
        return super().inverse(data)


class CropByROId(Cropperd, MultiSampleTrait):
    """`CropByROI` for dictionaries. It returns a list of samples.

    Give either `rois`, or `roi_key` to take each sample's boxes from it; that key is left out of the results.

    Example:
        >>> case = {"image": np.ones((1, 8, 8)), "label": np.eye(8)[None]}
        >>> len(CropByROId(["image", "label"], roi_key="boxes")(case | {"boxes": [[0, 0, 4, 4], [2, 2, 8, 8]]}))
        2
    """

    def __init__(
        self,
        keys: KeysCollection,
        rois: Any = None,
        *,
        roi_key: str | None = None,
        per_channel: bool = False,
        copy: bool | None = None,
        pad_mode: PerKey[str] | None = None,
        pad_value: PerKey[float] = 0,
        allow_missing_keys: bool = False,
        lazy: bool = False,
        box_key: str | None = None,
        box_label_keys: KeysCollection | None = None,
        allow: Allow = None,
    ) -> None:
        super().__init__(CropByROI, locals())
        if (rois is None) == (roi_key is None):
            raise ValueError("Give either rois or roi_key.")
        if per_channel and box_key is not None:
            raise ValueError("box_key cannot go with per_channel: such a patch has no single place for the boxes.")
        self.roi_key = roi_key

    def _plan(self, sample: dict[Hashable, Any], order: DrawOptions = DEFAULT_DRAW) -> Planned | None:
        if not (keys := list(self.key_iterator(sample))):
            return None
        with Naming(sample, {"input": keys[0]}):
            if self.roi_key is not None and self.roi_key not in sample:
                raise KeyError(f"The sample with the {describe('input')} has no roi_key {self.roi_key!r}.")
            are_boxes = self._boxes is not None and self._boxes.key == self.roi_key
            rois = sample[self.roi_key] if are_boxes else sample.pop(self.roi_key, None)
            plan = self.cropper._sample(rois, *(sample[key] for key in keys))
        return Planned(plan, "first input", keys[0])


CropByROID = CropByROIDict = CropByROId
