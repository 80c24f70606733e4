"""Patches on objects, however small."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from monai.config import KeysCollection

from .._naming import describe
from ..centers.candidates import Candidates
from ..centers.regions import RegionChoice, draw_regions
from ..grid import Shape, Source
from ..index.components import check_connectivity
from ..index.region_index import RegionIndex
from ..index.regions import region_indices
from .cropper import PerKey
from .pos_neg_crop import PosNegCropperd, RandCropByPosNegLabel


class RandCropByRegions(RandCropByPosNegLabel):
    """Like `RandCropByPosNegLabel`, but a positive picks a region first and then a voxel inside it.

    The metadata of a patch has the id of its ``region`` and its ``region_class``; both are 0 unless it is a positive.
    Indices, if given, come from `RegionsToIndices`, whose options then decide what a region is.

    Args:
        connected: regions are the connected components of each label value; with False, the values are instance ids.
        connectivity: on how many axes two neighbors may differ; by default on all.
        size_power: a region weighs ``size ** size_power``: 0 treats all alike, 1 is per voxel.
        min_size: leave out regions of fewer voxels.
        k_largest: keep only so many of the largest regions; of each class, if `class_weights` is given.
        class_weights: the share of positives that each label value gets, as a mapping or a list by value.
            Values that are left out get none.
    """

    def __init__(
        self,
        spatial_size: Sequence[int] | int,
        label: Source | None = None,
        pos: float = 1.0,
        neg: float = 1.0,
        num_samples: int = 1,
        image: Source | None = None,
        image_threshold: float = 0.0,
        fg_indices: Any = None,
        bg_indices: Any = None,
        allow_smaller: bool = False,
        lazy: bool = False,
        *,
        connected: bool = True,
        connectivity: int | None = None,
        size_power: float = 0.0,
        min_size: int = 1,
        k_largest: int | None = None,
        class_weights: Mapping[int, float] | Sequence[float] | None = None,
        copy: bool = False,
        pad_mode: str | None = None,
        pad_value: float = 0,
        keep_center: bool = False,
        jitter: float = 0.0,
        exact_ratio: bool = False,
        uniform: float = 0.0,
        on_empty: str = "raise",
        ignore_values: Sequence[float] | None = None,
        label_channels: Sequence[int] | None = None,
    ) -> None:
        super().__init__(
            *(spatial_size, label, pos, neg, num_samples, image, image_threshold),
            *(fg_indices, bg_indices, allow_smaller, lazy),
            copy=copy,
            pad_mode=pad_mode,
            pad_value=pad_value,
            keep_center=keep_center,
            jitter=jitter,
            exact_ratio=exact_ratio,
            uniform=uniform,
            on_empty=on_empty,
            ignore_values=ignore_values,
            label_channels=label_channels,
        )
        check_connectivity(connected, connectivity)
        self.connected = connected
        self.connectivity = connectivity
        self._choice = RegionChoice.from_options(size_power, min_size, k_largest, class_weights)

    def _scan(self, label: Source, image: Source | None) -> Sequence[Any]:
        return region_indices(label, image, self.image_threshold, self._rule, self.connected, self.connectivity)

    def _draw_from(self, indices: Sequence[Any], candidates: list[Candidates], size: Shape, shape: Shape) -> None:
        if not isinstance(indices[0], RegionIndex):
            raise ValueError(
                f"The foreground index of the {describe('label')} is a {type(indices[0]).__name__}, which knows no "
                "regions. Make it with RegionsToIndicesd."
            )
        shares = (self.pos_ratio, self._uniform_share)
        positions, notes = draw_regions(
            self._random(), indices[0], candidates[1], self._choice, *shares, self.num_samples, self._controls
        )
        self._place(positions, size, shape, self.allow_smaller, notes)


class RandCropByRegionsd(PosNegCropperd):
    """`RandCropByRegions` for dictionaries. The index keys are those that `RegionsToIndicesd` writes."""

    def __init__(
        self,
        keys: KeysCollection,
        label_key: str,
        spatial_size: Sequence[int] | int,
        pos: float = 1.0,
        neg: float = 1.0,
        num_samples: int = 1,
        image_key: str | None = None,
        image_threshold: float = 0.0,
        fg_indices_key: str | None = None,
        bg_indices_key: str | None = None,
        allow_smaller: bool = False,
        allow_missing_keys: bool = False,
        lazy: bool = False,
        *,
        connected: bool = True,
        connectivity: int | None = None,
        size_power: float = 0.0,
        min_size: int = 1,
        k_largest: int | None = None,
        class_weights: Mapping[int, float] | Sequence[float] | None = None,
        copy: bool = False,
        pad_mode: PerKey[str] | None = None,
        pad_value: PerKey[float] = 0,
        keep_center: bool = False,
        jitter: float = 0.0,
        exact_ratio: bool = False,
        uniform: float = 0.0,
        on_empty: str = "raise",
        ignore_values: Sequence[float] | None = None,
        label_channels: Sequence[int] | None = None,
    ) -> None:
        super().__init__(keys, allow_missing_keys, lazy, pad_mode, pad_value, keep_center)
        self._set_keys(label_key, image_key, fg_indices_key, bg_indices_key)
        self.cropper = RandCropByRegions(
            spatial_size,
            pos=pos,
            neg=neg,
            num_samples=num_samples,
            image_threshold=image_threshold,
            allow_smaller=allow_smaller,
            lazy=lazy,
            connected=connected,
            connectivity=connectivity,
            size_power=size_power,
            min_size=min_size,
            k_largest=k_largest,
            class_weights=class_weights,
            copy=copy,
            pad_mode=self._any_pad_mode,
            keep_center=keep_center,
            jitter=jitter,
            exact_ratio=exact_ratio,
            uniform=uniform,
            on_empty=on_empty,
            ignore_values=ignore_values,
            label_channels=label_channels,
        )


RandCropByRegionsD = RandCropByRegionsDict = RandCropByRegionsd
