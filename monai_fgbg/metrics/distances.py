"""`HausdorffDistanceMetric`, `SurfaceDistanceMetric` and `SurfaceDiceMetric`."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import monai.metrics
import numpy as np
import torch
from monai.metrics.utils import do_metric_reduction
from monai.utils import MetricReduction, look_up_option

from .._core.arrays import plain
from .._core.checks import whole_number
from .._core.interop import hausdorff_percentile, shape_of
from .._core.threads import map_in_threads
from .._core.warnings import warn, warn_once
from ..kernels.surfaces import NORMS, why_no_surfaces
from ..rules.rule import Allow, allowing
from ..transforms.options import TakesAllow
from .classes import Classes, are_comparable, require_equally_many
from .headers import checked_headers, spacings
from .masks import Masks, masks_by_class, surface_distances

_VOXELS_PER_THREAD = 1 << 17
_MEANS = MetricReduction.MEAN, MetricReduction.MEAN_BATCH, MetricReduction.MEAN_CHANNEL


class _SurfaceMetric(monai.metrics.CumulativeIterationMetric, TakesAllow):
    """What the three share. It comes before MONAI's class among their bases."""

    include_background: bool
    distance_metric: str
    reduction: MetricReduction | str
    get_not_nans: bool

    def __init__(
        self,
        *arguments: Any,
        ignore_index: int | None,
        num_classes: int | None,
        spacing: Any,
        allow: Allow,
        **newer: bool,
    ) -> None:
        given: dict[str, Any] = {name: value for name, value in newer.items() if value}  # MONAI 1.5 lacks these
        super().__init__(*arguments, **given, **({} if ignore_index is None else {"ignore_index": ignore_index}))
        self.num_classes = None if num_classes is None else whole_number(num_classes, "num_classes")
        self.ignore_index, self.spacing = ignore_index, spacing
        self._allow(allow)

    def _compute_list(self, y_pred: Any, y: Any = None, **kwargs: Any) -> Any:
        require_equally_many(y_pred, y)
        return super()._compute_list(y_pred, y, **kwargs)

    def _classes(self, y_pred: torch.Tensor, y: torch.Tensor, count_of_maps: int = 1) -> Classes:
        if not are_comparable(y_pred, y):
            super()._compute_tensor(y_pred, y)  # type: ignore[safe-super]  # MONAI's error says what is wrong
            raise ValueError(f"y_pred and y have the shapes {tuple(y_pred.shape)} and {tuple(y.shape)}.")
        if self.distance_metric not in NORMS:
            raise ValueError(f"distance_metric must be one of {NORMS}, got {self.distance_metric!r}.")
        channels = shape_of(y_pred)[1], shape_of(y)[1]
        count = self.num_classes or (max(channels) if max(channels) > 1 else count_of_maps)
        if any(each not in (1, count) for each in channels):
            raise ValueError(f"There are {count} classes, but y_pred has {channels[0]} channels and y {channels[1]}.")
        return Classes(count, self.include_background, self.ignore_index)

    def _scores(
        self, y_pred: torch.Tensor, y: torch.Tensor, classes: Classes, spacing: Any, score: Callable[[Masks], float]
    ) -> torch.Tensor:
        """The `score` of each sample and class, on the device of `y_pred`."""
        shape, rows = shape_of(y)[2:], []
        if why := why_no_surfaces(len(shape)):
            warn_once(self, "slow", f"{self} runs at MONAI's speed, since {why}.")

        def scored(masks_of: Callable[[int], Masks], number: int) -> tuple[float, tuple[bool, bool]]:
            return score(masks := masks_of(number)), masks.are_present

        with allowing(self._allowed):
            headers, spacing = checked_headers(y_pred, y), self.spacing if spacing is None else spacing
            sizes = spacings(spacing, headers, len(shape), self.distance_metric == "euclidean")
            for pair, pair_headers, size in zip(zip(plain(y_pred), plain(y)), headers, sizes):
                work = partial(scored, masks_by_class(pair, pair_headers, classes, size))
                results = map_in_threads(work, classes.scored, shape.numel() // _VOXELS_PER_THREAD)
                rows.append([value for value, _ in results])
                for number, (_, are_present) in zip(classes.scored, results):
                    for role, is_present in zip(("ground truth", "prediction"), reversed(are_present)):
                        if not is_present and number != classes.ignored:  # in MONAI's words, which users filter
                            warn(f"the {role} of class {number} is all 0, this may result in nan/inf distance.", 5)
        return torch.tensor(rows, dtype=torch.float32, device=y_pred.device).reshape(len(rows), len(classes.scored))

    def _aggregate_distances(self, reduction: MetricReduction | str | None) -> Any:
        """MONAI's `aggregate`, except that the mean of no distance is NaN. MONAI gives 0, a perfect score."""
        if not isinstance(data := self.get_buffer(), torch.Tensor):
            raise ValueError(f"{self} has nothing to aggregate, since it was not called after its last reset.")
        result, not_nans = do_metric_reduction(data, reduction := reduction or self.reduction)
        if look_up_option(reduction, MetricReduction) in _MEANS:
            result = result.where(not_nans > 0, torch.nan)
        return (result, not_nans) if self.get_not_nans else result


class HausdorffDistanceMetric(_SurfaceMetric, monai.metrics.HausdorffDistanceMetric):
    """MONAI's `HausdorffDistanceMetric`. Predictions and labels may each be one-hot or label maps.

    Args:
        num_classes: how many classes two label maps have, with the background.
        spacing: for calls that give none. There as here, ``"affine"`` takes it from the MetaTensors.
        allow: the names of rules that are not to refuse, which then give MONAI's result.

    Example:
        >>> import torch
        >>> prediction, label = torch.tensor([[[[0, 1, 2, 2]]]]), torch.tensor([[[[1, 1, 1, 2]]]])
        >>> HausdorffDistanceMetric(num_classes=3)(prediction, label, spacing=0.5)
        tensor([[0.5000, 0.5000]])
    """

    def __init__(
        self,
        include_background: bool = False,
        distance_metric: str = "euclidean",
        percentile: float | None = None,
        directed: bool = False,
        reduction: MetricReduction | str = MetricReduction.MEAN,
        get_not_nans: bool = False,
        ignore_index: int | None = None,
        *,
        num_classes: int | None = None,
        spacing: Any = None,
        allow: Allow = None,
    ) -> None:
        arguments = include_background, distance_metric, percentile, directed, reduction, get_not_nans
        super().__init__(*arguments, ignore_index=ignore_index, num_classes=num_classes, spacing=spacing, allow=allow)

    def _compute_tensor(self, y_pred: torch.Tensor, y: torch.Tensor, **kwargs: Any) -> torch.Tensor:  # type: ignore[override]
        return self._scores(y_pred, y, self._classes(y_pred, y), kwargs.get("spacing"), self._score)

    def _score(self, masks: Masks) -> float:
        if masks.number == self.ignore_index:
            return math.nan
        ways = surface_distances(masks, self.distance_metric, not self.directed)
        return max(_percentile(distances, self.percentile) for distances in ways)

    def aggregate(self, reduction: MetricReduction | str | None = None) -> Any:
        """Reduce the scores of all calls and ranks, as MONAI does. A mean of scores that are all NaN is NaN."""
        return self._aggregate_distances(reduction)


def _percentile(distances: np.ndarray, percentile: float | None) -> float:
    """With the rounding of ``torch.quantile``, but without its sort and its limit on the length."""
    if not (percentile and 0 < percentile <= 100):
        return float(hausdorff_percentile(torch.from_numpy(distances), percentile))
    rank = np.float32(percentile / 100) * np.float32(len(distances) - 1)
    places = [min(place, len(distances) - 1) for place in (math.floor(rank), math.ceil(rank))]
    low, high = np.partition(distances, places)[places].tolist()
    return float(torch.lerp(*torch.tensor([low, high, rank % 1], dtype=torch.float32))) if low < high else low


class SurfaceDistanceMetric(_SurfaceMetric, monai.metrics.SurfaceDistanceMetric):
    """MONAI's `SurfaceDistanceMetric`, with the further arguments of our `HausdorffDistanceMetric`.

    Example:
        >>> import torch
        >>> prediction, label = torch.tensor([[[[0, 1, 2, 2]]]]), torch.tensor([[[[1, 1, 1, 2]]]])
        >>> SurfaceDistanceMetric(num_classes=3)(prediction, label)
        tensor([[0.0000, 0.5000]])
    """

    def __init__(
        self,
        include_background: bool = False,
        symmetric: bool = False,
        distance_metric: str = "euclidean",
        reduction: MetricReduction | str = MetricReduction.MEAN,
        get_not_nans: bool = False,
        ignore_index: int | None = None,
        per_component: bool = False,
        *,
        num_classes: int | None = None,
        spacing: Any = None,
        allow: Allow = None,
    ) -> None:
        arguments = include_background, symmetric, distance_metric, reduction, get_not_nans
        options: dict[str, Any] = {"num_classes": num_classes, "spacing": spacing, "allow": allow}
        super().__init__(*arguments, ignore_index=ignore_index, per_component=per_component, **options)
        self.per_component = per_component

    def _compute_tensor(self, y_pred: torch.Tensor, y: torch.Tensor, **kwargs: Any) -> torch.Tensor:  # type: ignore[override]
        classes = self._classes(y_pred, y)
        if self.per_component and (classes.count > 2 or y.ndim not in (4, 5)):
            raise ValueError(f"per_component takes two classes in 2D or 3D, but y has the shape {tuple(y.shape)}.")
        return self._scores(y_pred, y, classes, kwargs.get("spacing"), self._score)

    def _score(self, masks: Masks) -> float:
        if self.per_component:
            warn_once(self, "slow", f"{self} runs at MONAI's speed, since it has per_component=True.")
            y_pred, y = (mask[None, None] for mask in masks.tensors())
            options = True, self.symmetric, self.distance_metric, masks.spacing.tolist()
            return float(monai.metrics.compute_average_surface_distance(y_pred, y, *options, per_component=True))
        ways = surface_distances(masks, self.distance_metric, self.symmetric)
        return float(torch.from_numpy(np.concatenate(ways)).mean())

    def aggregate(self, reduction: MetricReduction | str | None = None) -> Any:
        """Reduce the scores of all calls and ranks, as MONAI does. A mean of scores that are all NaN is NaN."""
        return self._aggregate_distances(reduction)


class SurfaceDiceMetric(_SurfaceMetric, monai.metrics.SurfaceDiceMetric):
    """MONAI's `SurfaceDiceMetric`, with the further arguments of our `HausdorffDistanceMetric`.

    Two label maps need no `num_classes`, since each class that is scored has a threshold.

    Example:
        >>> import torch
        >>> prediction, label = torch.tensor([[[[0, 1, 2, 2]]]]), torch.tensor([[[[1, 1, 1, 2]]]])
        >>> SurfaceDiceMetric([0, 1])(prediction, label)
        tensor([[0.5000, 1.0000]])
    """

    def __init__(
        self,
        class_thresholds: list[float],
        include_background: bool = False,
        distance_metric: str = "euclidean",
        reduction: MetricReduction | str = MetricReduction.MEAN,
        get_not_nans: bool = False,
        use_subvoxels: bool = False,
        ignore_index: int | None = None,
        *,
        num_classes: int | None = None,
        spacing: Any = None,
        allow: Allow = None,
    ) -> None:
        arguments = class_thresholds, include_background, distance_metric, reduction, get_not_nans, use_subvoxels
        super().__init__(*arguments, ignore_index=ignore_index, num_classes=num_classes, spacing=spacing, allow=allow)

    def _compute_tensor(self, y_pred: torch.Tensor, y: torch.Tensor, **kwargs: Any) -> torch.Tensor:  # type: ignore[override]
        thresholds = self.class_thresholds
        count_of_maps = 1 if len(thresholds) == 1 else len(thresholds) + (not self.include_background)
        classes = self._classes(y_pred, y, count_of_maps)
        no_samples = torch.empty(0, len(classes.scored), *shape_of(y)[2:])
        monai.metrics.compute_surface_dice(no_samples, no_samples, thresholds, True)  # checks the rank and thresholds
        by_class = dict(zip(classes.scored, map(float, thresholds)))
        return self._scores(y_pred, y, classes, kwargs.get("spacing"), partial(self._score, by_class))

    def _score(self, thresholds: dict[int, float], masks: Masks) -> float:
        threshold = thresholds[masks.number]
        if not all(masks.are_present):
            return 0 if any(masks.are_present) else math.nan
        if self.use_subvoxels:
            warn_once(self, "slow", f"{self} runs at MONAI's speed, since it has use_subvoxels=True.")
            y_pred, y = (mask[None, None] for mask in masks.tensors())
            options = [threshold], True, self.distance_metric, masks.spacing.tolist()
            return float(monai.metrics.compute_surface_dice(y_pred, y, *options, use_subvoxels=True))
        ways = surface_distances(masks, self.distance_metric, True)
        return sum(np.count_nonzero(distances <= np.float32(threshold)) for distances in ways) / sum(map(len, ways))
