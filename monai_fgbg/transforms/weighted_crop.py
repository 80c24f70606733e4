"""Patches placed by a weight map."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from monai.config import KeysCollection
from monai.utils import ensure_tuple, issequenceiterable

from .._core.names import Naming
from ..geometry.plan import Plan
from ..rules.rule import Allow
from ..sampling.controls import DEFAULT_DRAW, DrawOptions
from ..sampling.reach import warn_of_unreachable_weight
from ..sampling.weighted import centers_like, sample_weighted
from ..volumes.pending import with_pending_applied
from ..volumes.sources import Source, spatial_shape
from .center_cropper import CenterCropper, CenterCropperd
from .cropper import Planned
from .options import PerKey


class RandWeightedCrop(CenterCropper):
    """Cut `num_samples` patches whose centers are drawn in proportion to the first channel of a weight map.

    It has the arguments and seeded results of MONAI's transform of this name. The keyword-only options are described
    under :doc:`controls`; beside `uniform`, the map as a whole has the weight 1.

    Patches are copies. With ``copy=False`` they are views of the input, as in MONAI.

    Example:
        >>> weights = np.eye(8)[None]
        >>> RandWeightedCrop(1, keep_center=True)(weights, weights)[0].item()
        1.0
    """

    _role = "weight map"

    def __init__(
        self,
        spatial_size: Sequence[int] | int,
        num_samples: int = 1,
        weight_map: Source | None = None,
        lazy: bool = False,
        *,
        copy: bool | None = None,
        pad_mode: str | None = None,
        pad_value: float = 0,
        keep_center: bool = False,
        jitter: float = 0.0,
        exact_ratio: bool = False,
        uniform: float = 0.0,
        on_empty: str = "raise",
        allow: Allow = None,
    ) -> None:
        super().__init__(locals())
        if issequenceiterable(spatial_size):
            self.spatial_size = ensure_tuple(spatial_size)
        self.weight_map = weight_map
        self.centers = []

    def _sample(self, order: DrawOptions, weight_map: Source) -> Plan:
        weight_map = with_pending_applied(weight_map)
        request = self._request(spatial_shape(weight_map, self._role), order)
        plan = sample_weighted(self._random(order), weight_map, request)
        warn_of_unreachable_weight(self, weight_map, request)
        return plan.noting("crop_center", centers_like(plan.noted("crop_center"), weight_map))

    def randomize(self, weight_map: Source) -> None:
        self._draw(weight_map)

    def __call__(
        self, img: Source, weight_map: Source | None = None, randomize: bool = True, lazy: bool | None = None
    ) -> list[torch.Tensor]:
        weight_map = self.weight_map if weight_map is None else weight_map
        if randomize and weight_map is None:
            raise ValueError("weight map must be provided for weighted patch sampling.")
        return self._crop(img, (weight_map,) if randomize else None, weight_map, lazy)


class RandWeightedCropd(CenterCropperd):
    """`RandWeightedCrop` for dictionaries. It returns a list of samples.

    Example:
        >>> case = {"image": np.ones((1, 8, 8)), "label": np.eye(8)[None]}
        >>> len(RandWeightedCropd(["image", "label"], "label", 4, num_samples=3)(case))
        3
    """

    def __init__(
        self,
        keys: KeysCollection,
        w_key: str,
        spatial_size: Sequence[int] | int,
        num_samples: int = 1,
        allow_missing_keys: bool = False,
        lazy: bool = False,
        *,
        copy: bool | None = None,
        pad_mode: PerKey[str] | None = None,
        pad_value: PerKey[float] = 0,
        keep_center: bool = False,
        jitter: float = 0.0,
        exact_ratio: bool = False,
        uniform: float = 0.0,
        on_empty: str = "raise",
        box_key: str | None = None,
        box_label_keys: KeysCollection | None = None,
        allow: Allow = None,
    ) -> None:
        super().__init__(RandWeightedCrop, locals())
        self.w_key = w_key

    def _plan(self, sample: dict[Hashable, Any], order: DrawOptions = DEFAULT_DRAW) -> Planned:
        if self.w_key not in sample:
            raise KeyError(f"w_key={self.w_key!r} of {type(self).__name__} is not among the keys {list(sample)}.")
        with Naming(sample, {"weight map": self.w_key}):
            return Planned(self._draw(sample, order, sample[self.w_key]), "weight map", self.w_key)

    def randomize(self, weight_map: Source) -> None:
        self.cropper.randomize(weight_map)


RandWeightedCropD = RandWeightedCropDict = RandWeightedCropd
