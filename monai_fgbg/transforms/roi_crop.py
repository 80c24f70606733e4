"""Patches at given boxes."""

from __future__ import annotations

import os
from collections.abc import Hashable, Mapping
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from monai.config import KeysCollection
from monai.data import MetaTensor

from .._naming import Naming, describe, file_name
from ..grid import Source, require_shape, spatial_shape
from ..patches.boxes import as_corners, boxes_in
from ..patches.voxels import Padding, cut_voxels
from ..volumes.volume import with_pending_applied
from .cropper import Cropper, Cropperd, PerKey, Sample

_CHANNEL_BOXES = "channel_rois"


class CropByROI(Cropper):
    """Cut the boxes that you supply, and return a list of patches.

    A box is ``[start_0, start_1, ..., end_0, end_1, ...]`` in voxels, with the ends left out, or a tuple of slices.

    Args:
        rois: one box, a list of boxes, or a mapping from file name to either. A name may be the end of a path.
        per_channel: a patch is a group of equal-sized boxes, one for each channel. An input with one channel is cut at
            each. The affine is that of the first box, and such a patch cannot be inverted.
        pad_mode: lets boxes lie partly outside; see :doc:`controls`, also for `pad_value` and `copy`.
    """

    def __init__(
        self,
        rois: Any = None,
        *,
        per_channel: bool = False,
        copy: bool = False,
        pad_mode: str | None = None,
        pad_value: float = 0,
        lazy: bool = False,
    ) -> None:
        super().__init__(lazy, copy, pad_mode, pad_value)
        self._per_channel = per_channel
        self._corners = None
        self._by_name = None
        if isinstance(rois, Mapping):
            self._by_name = {_parts(name): as_corners(boxes, per_channel, str(name)) for name, boxes in rois.items()}
        elif rois is not None:
            self._corners = as_corners(rois, per_channel, "every case")

    def _defers(self, lazy: bool | None) -> bool:
        return not self._per_channel and super()._defers(lazy)

    def _corners_for(self, rois: Any, *named: Any) -> np.ndarray:
        """The boxes of a case: `rois`, or else ours for the first of `named` whose file name we know."""
        if rois is None and self._corners is not None:
            return self._corners
        whose = f"the {describe('input', named[0])}"
        if rois is not None:
            return as_corners(rois, self._per_channel, whose)
        if self._by_name is None:
            raise ValueError(f"There are no ROIs for {whose}.")
        names = [name for name in map(file_name, named) if name is not None]
        if not names:
            raise ValueError(f"ROIs are given by file name, but {whose} has none in its metadata. Use roi_key.")
        for name in names:
            parts = _parts(os.path.abspath(name))
            for candidate in (_parts(name), *(parts[first:] for first in range(len(parts)))):
                if candidate in self._by_name:
                    return self._by_name[candidate]
        raise ValueError(f"The mapping of ROIs has no entry for {names[0]}, nor for an end of that path.")

    def _cut_corners(
        self, data: Source, corners: np.ndarray, padding: Padding | None, lazy: bool | None
    ) -> list[torch.Tensor]:
        shape = spatial_shape(data, "input")
        boxes = boxes_in(corners.reshape(-1, corners.shape[-1]), shape, padding is not None, data)
        if not self._per_channel:
            return self._cut(data, shape, boxes, [{}] * len(boxes), padding, lazy)
        channels, group = data.shape[0], corners.shape[1]
        if channels not in (1, group):
            raise ValueError(f"The {describe('input', data)} has {channels} channels, but a patch has {group} ROIs.")
        data = with_pending_applied(data)
        cuts = [
            voxels[number % group % channels]
            for number, voxels in enumerate(cut_voxels(data, shape, boxes, padding, copy=False))
        ]
        stacked = [torch.stack(cuts[first : first + group]) for first in range(0, len(cuts), group)]
        notes = [{_CHANNEL_BOXES: own.copy()} for own in corners]
        return self._annotate(stacked, data, shape, boxes[::group], notes, deferred=False)

    def __call__(self, img: Source, rois: Any = None, lazy: bool | None = None) -> list[torch.Tensor]:
        return self._cut_corners(img, self._corners_for(rois, img), self._padding, lazy)

    def inverse(self, data: Any) -> Any:
        if self._per_channel and isinstance(data, MetaTensor):
            raise ValueError("A patch of per-channel ROIs has no single place in its volume, so it cannot be inverted.")
        return super().inverse(data)


class CropByROId(Cropperd):
    """`CropByROI` for dictionaries. It returns a list of samples.

    Give either `rois`, or `roi_key` to take each sample's boxes from it; that key is left out of the results.
    """

    def __init__(
        self,
        keys: KeysCollection,
        rois: Any = None,
        *,
        roi_key: str | None = None,
        per_channel: bool = False,
        copy: bool = False,
        pad_mode: PerKey[str] | None = None,
        pad_value: PerKey[float] = 0,
        allow_missing_keys: bool = False,
        lazy: bool = False,
    ) -> None:
        super().__init__(keys, allow_missing_keys, lazy, pad_mode, pad_value)
        if (rois is None) == (roi_key is None):
            raise ValueError("Give either rois or roi_key.")
        self.roi_key = roi_key
        self.cropper = CropByROI(rois, per_channel=per_channel, copy=copy, pad_mode=self._any_pad_mode, lazy=lazy)

    @property
    def requires_current_data(self) -> bool:
        return self.cropper.requires_current_data

    def __call__(self, data: Sample, lazy: bool | None = None) -> list[dict[Hashable, Any]]:
        sample = dict(data)
        keys = list(self.key_iterator(sample))
        if not keys:
            return [sample]
        with Naming(sample, input=keys[0]):
            if self.roi_key is not None and self.roi_key not in sample:
                raise KeyError(f"The sample with the {describe('input')} has no roi_key {self.roi_key!r}.")
            corners = self.cropper._corners_for(sample.pop(self.roi_key, None), *(sample[key] for key in keys))
            shape = spatial_shape(sample[keys[0]], "input")

        def cut(value: Source, padding: Padding | None) -> list[torch.Tensor]:
            require_shape(value, "input", shape, "first input")
            return self.cropper._cut_corners(value, corners, padding, self.lazy if lazy is None else lazy)

        return self._split(sample, len(corners), cut, **{"first input": keys[0]})


def _parts(name: Any) -> tuple[str, ...]:
    return PurePath(name).parts


CropByROID = CropByROIDict = CropByROId
