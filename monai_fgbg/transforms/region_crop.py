"""Patches on objects, however small."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from monai.config import KeysCollection

from ..geometry.plan import Plan
from ..index.components import check_connectivity
from ..index.regions import region_indices
from ..rules.rule import Allow
from ..sampling.controls import DrawOptions
from ..sampling.index_use import ScanOptions
from ..sampling.label_source import locate
from ..sampling.regions import RegionChoice, sample_regions
from ..volumes.sources import Source
from .options import PerKey, built_from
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

    Example:
        >>> label = np.eye(8)[None]
        >>> RandCropByRegions(4, neg=0)(label, label)[0].meta["region"]
        1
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
        copy: bool | None = None,
        pad_mode: str | None = None,
        pad_value: float = 0,
        keep_center: bool = False,
        jitter: float = 0.0,
        exact_ratio: bool = False,
        uniform: float = 0.0,
        on_empty: str = "raise",
        ignore_values: Sequence[float] | None = None,
        label_channels: Sequence[int] | None = None,
        allow: Allow = None,
    ) -> None:
        built_from(super().__init__, locals())
        check_connectivity(connected, connectivity)
        self.connected = connected
        self.connectivity = connectivity
        self._choice = RegionChoice.from_options(size_power, min_size, k_largest, class_weights)

    def _sample(self, order: DrawOptions, label: Any, fg_indices: Any, bg_indices: Any, image: Any) -> Plan:
        options = ScanOptions(self.image_threshold, self._rule, instances=not self.connected)
        scan = partial(region_indices, connected=self.connected, connectivity=self.connectivity)
        indices, candidates, request = locate(
            self, label, image, self._pair(fg_indices, bg_indices), options, scan, partial(self._request, order=order)
        )
        shares = self._shares(order)
        return sample_regions(self._random(order), indices[0], candidates[1], request, *shares, self._choice)


class RandCropByRegionsd(PosNegCropperd):
    """`RandCropByRegions` for dictionaries. The index keys are those that `RegionsToIndicesd` writes.

    Example:
        >>> case = {"image": np.ones((1, 8, 8)), "label": np.eye(8)[None]}
        >>> RandCropByRegionsd(["image", "label"], "label", 4, neg=0)(case)[0]["image"].meta["region_class"]
        1
    """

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
        copy: bool | None = None,
        pad_mode: PerKey[str] | None = None,
        pad_value: PerKey[float] = 0,
        keep_center: bool = False,
        jitter: float = 0.0,
        exact_ratio: bool = False,
        uniform: float = 0.0,
        on_empty: str = "raise",
        ignore_values: Sequence[float] | None = None,
        label_channels: Sequence[int] | None = None,
        box_key: str | None = None,
        box_label_keys: KeysCollection | None = None,
        allow: Allow = None,
    ) -> None:
        super().__init__(RandCropByRegions, locals())


RandCropByRegionsD = RandCropByRegionsDict = RandCropByRegionsd
