"""Patches placed by a weight map."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch
from monai.config import KeysCollection
from monai.data import MetaTensor, get_track_meta
from monai.utils import ensure_tuple, issequenceiterable

from .._arrays import plain, replicate, with_metadata_of
from .._naming import Naming
from ..centers.draws import draw_weighted
from ..grid import Source, default_header, resolve_size, spatial_shape
from ..volumes.volume import Volume, with_pending_applied
from .cropper import PerKey, Sample
from .random_cropper import Draw, RandomCropper, RandomCropperd


class RandWeightedCrop(RandomCropper):
    """Cut `num_samples` patches whose centers are drawn in proportion to the first channel of a weight map.

    It has the arguments and seeded results of MONAI's transform of this name. The keyword-only options are described
    under :doc:`controls`; beside `uniform`, the map as a whole has the weight 1.

    Patches are **views** of the input unless ``copy=True``.
    """

    _reference_role = "weight map"

    def __init__(
        self,
        spatial_size: Sequence[int] | int,
        num_samples: int = 1,
        weight_map: Source | None = None,
        lazy: bool = False,
        *,
        copy: bool = False,
        pad_mode: str | None = None,
        pad_value: float = 0,
        keep_center: bool = False,
        jitter: float = 0.0,
        exact_ratio: bool = False,
        uniform: float = 0.0,
        on_empty: str = "raise",
    ) -> None:
        controls = (keep_center, jitter, exact_ratio, uniform, on_empty)
        super().__init__(spatial_size, num_samples, lazy, copy, pad_mode, pad_value, *controls)
        if issequenceiterable(spatial_size):
            self.spatial_size = ensure_tuple(spatial_size)
        self.weight_map = weight_map
        self._draw = Draw([])

    def randomize(self, weight_map: Source) -> None:
        weight_map = with_pending_applied(weight_map)
        shape = spatial_shape(weight_map, "weight map")
        size = resolve_size(self.spatial_size, shape, "weight map")
        positions = draw_weighted(self._random(), weight_map, size, shape, self.num_samples, self._controls)
        self._place(positions, size, shape, allow_smaller=True)
        draw = self._latest()
        self._remember(draw._replace(centers=_like_weights(draw.centers, weight_map)))

    def _centers_for_metadata(self, draw: Draw) -> Sequence[Any]:
        return [_own(center) for center in draw.centers]

    def __call__(
        self, img: Source, weight_map: Source | None = None, randomize: bool = True, lazy: bool | None = None
    ) -> list[torch.Tensor]:
        if randomize:
            weight_map = self.weight_map if weight_map is None else weight_map
            if weight_map is None:
                raise ValueError("weight map must be provided for weighted patch sampling.")
            self.randomize(weight_map)
        return self._cut_draw(img, self._padding, lazy)


class RandWeightedCropd(RandomCropperd):
    """`RandWeightedCrop` for dictionaries. It returns a list of samples."""

    def __init__(
        self,
        keys: KeysCollection,
        w_key: str,
        spatial_size: Sequence[int] | int,
        num_samples: int = 1,
        allow_missing_keys: bool = False,
        lazy: bool = False,
        *,
        copy: bool = False,
        pad_mode: PerKey[str] | None = None,
        pad_value: PerKey[float] = 0,
        keep_center: bool = False,
        jitter: float = 0.0,
        exact_ratio: bool = False,
        uniform: float = 0.0,
        on_empty: str = "raise",
    ) -> None:
        super().__init__(keys, allow_missing_keys, lazy, pad_mode, pad_value, keep_center)
        self.w_key = w_key
        self.cropper = RandWeightedCrop(
            spatial_size,
            num_samples,
            lazy=lazy,
            copy=copy,
            pad_mode=self._any_pad_mode,
            keep_center=keep_center,
            jitter=jitter,
            exact_ratio=exact_ratio,
            uniform=uniform,
            on_empty=on_empty,
        )

    def randomize(self, weight_map: Source) -> None:
        self.cropper.randomize(weight_map)

    def __call__(self, data: Sample, lazy: bool | None = None) -> list[dict[Hashable, Any]]:
        if self.w_key not in data:
            raise KeyError(f"w_key={self.w_key!r} of {type(self).__name__} is not among the keys {list(data)}.")
        roles = {"weight map": self.w_key}
        with Naming(data, **roles):
            self.randomize(data[self.w_key])
        return self._split_draw(data, lazy, **roles)


def _like_weights(points: Sequence[Sequence[int]], weight_map: Source) -> list[Any]:
    """Centers in the type that MONAI reports, which follows the map's. They stay on the CPU."""
    if isinstance(weight_map, np.ndarray):
        return list(np.array(points, np.int64 if weight_map.dtype.kind in "bi" else np.float64))
    dtype = plain(weight_map).dtype
    dtype = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else torch.int64
    centers = [torch.tensor(point, dtype=dtype, device="cpu") for point in points]
    tracked = isinstance(weight_map, (MetaTensor, Volume)) and get_track_meta()
    return [with_metadata_of(default_header(1), center) for center in centers] if tracked else centers


def _own(center: Any) -> Any:
    if isinstance(center, MetaTensor):
        return with_metadata_of(center, center.as_tensor().clone())
    return replicate(center, 1)[0]


RandWeightedCropD = RandWeightedCropDict = RandWeightedCropd
