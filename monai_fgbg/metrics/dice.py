"""`DiceMetric`, and its handler `MeanDice`."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any, cast

import monai.handlers
import monai.metrics
import torch
from monai.data import MetaTensor, get_track_meta
from monai.utils import MetricReduction

from .._core.arrays import plain
from .._core.checks import whole_number
from .._core.interop import shape_of
from .._core.warnings import warn_once
from ..rules.rule import Allow, allowing
from ..transforms.options import TakesAllow
from .classes import Classes, are_comparable, require_equally_many
from .headers import checked_headers
from .overlaps import overlaps


class DiceMetric(monai.metrics.DiceMetric, TakesAllow):
    """MONAI's `DiceMetric`. Predictions and labels may each be one-hot, or label maps if `num_classes` is given.

    Args:
        allow: the names of rules that are not to refuse, which then give MONAI's result.

    Example:
        >>> import torch
        >>> prediction, label = torch.tensor([[[0, 1, 2, 2]]]), torch.tensor([[[0, 1, 1, 1]]])
        >>> DiceMetric(include_background=False, num_classes=3)(prediction, label)
        tensor([[0.5000,    nan]])
    """

    def __init__(
        self,
        include_background: bool = True,
        reduction: MetricReduction | str = MetricReduction.MEAN,
        get_not_nans: bool = False,
        ignore_empty: bool = True,
        num_classes: int | None = None,
        return_with_label: bool | list[str] = False,
        per_component: bool = False,
        ignore_index: int | None = None,
        *,
        allow: Allow = None,
    ) -> None:
        count = None if num_classes is None else whole_number(num_classes, "num_classes")
        newer: dict[str, Any] = {"per_component": True} if per_component else {}  # MONAI 1.5 lacks these two
        newer |= {} if ignore_index is None else {"ignore_index": ignore_index}
        super().__init__(include_background, reduction, get_not_nans, ignore_empty, count, return_with_label, **newer)
        self.per_component, self.ignore_index = per_component, ignore_index
        self._allow(allow)

    def __call__(self, y_pred: Any, y: Any = None, **kwargs: Any) -> Any:
        scores = super().__call__(y_pred, y, **kwargs)
        first = [each[0] if isinstance(each, (list, tuple)) else each for each in (y_pred, y)]
        has_meta = get_track_meta() and any(isinstance(each, MetaTensor) for each in first)
        return MetaTensor(scores) if has_meta else scores  # as in MONAI

    def _compute_list(self, y_pred: Any, y: Any = None, **kwargs: Any) -> Any:
        require_equally_many(y_pred, y)
        return super()._compute_list(y_pred, y, **kwargs)

    def _compute_tensor(self, y_pred: torch.Tensor, y: torch.Tensor) -> torch.Tensor:  # type: ignore[override]
        classes, is_soft = self._classes(y_pred, y), False
        with allowing(self._allowed):
            headers = checked_headers(y_pred, y)
            counts, strays = overlaps(y_pred, y, classes)
            for sample, role, values in strays:
                is_map = shape_of((y_pred, y)[role])[1] == 1
                is_soft |= role == 1 and not is_map
                if is_map or not (_are_weights if role else _are_marks)(values):
                    classes.refuse(values, headers[sample][role].name, is_map)
        if self.per_component:
            warn_once(self, "slow", f"{self} runs at MONAI's speed, since it has per_component=True.")
        if is_soft or self.per_component:
            (helper := copy.copy(self.dice_helper)).num_classes = classes.count
            return cast(torch.Tensor, helper(plain(y_pred), plain(y).to(counts.device)))
        is_double = shape_of(y)[1] > 1 and y.dtype is torch.float64
        both, predicted, true = counts.to(torch.float64 if is_double else torch.float32)
        if_empty = torch.nan if self.ignore_empty else (predicted == 0).to(both.dtype)
        return torch.where(true > 0, 2 * both / (true + predicted), if_empty)

    def _classes(self, y_pred: torch.Tensor, y: torch.Tensor) -> Classes:
        if not are_comparable(y_pred, y):
            raise ValueError(
                "y_pred and y must be tensors with the axes (batch, channel, spatial...) that differ only in their "
                f"channels, but have the shapes {tuple(y_pred.shape)} and {None if y is None else tuple(y.shape)}."
            )
        channels = shape_of(y_pred)[1], shape_of(y)[1]
        # MONAI takes one channel for a mask, which is right beside a label of two.
        count = self.num_classes or (1 if channels == (1, 2) else max(channels))
        if any(1 < each < count for each in channels):
            raise ValueError(f"There are {count} classes, but y_pred has {channels[0]} channels and y {channels[1]}.")
        return Classes(count, self.include_background, self.ignore_index)


def _are_weights(values: list[Any]) -> bool:
    """Whether the stray `values` of a label's channels are those of a soft label, with a cubic spline's overshoot."""
    return all(-0.5 < value < 1.5 for value in values)


def _are_marks(values: list[Any]) -> bool:
    """Whether the stray `values` of a prediction's channels are such as 255, which MONAI rightly takes for 1."""
    return len(set(values)) == 1 and values[0] > 1 and float(values[0]).is_integer()


class MeanDice(monai.handlers.MeanDice):
    """MONAI's handler `MeanDice`, with our `DiceMetric`. It needs ignite.

    Args:
        allow: the names of rules that are not to refuse, which then give MONAI's result.

    Example:
        >>> import torch
        >>> handler = MeanDice(include_background=False, num_classes=3, save_details=False)
        >>> handler.update([torch.tensor([[[0, 1, 2, 2]]]), torch.tensor([[[0, 1, 1, 1]]])])
        >>> handler.compute()
        0.5
    """

    def __init__(
        self,
        include_background: bool = True,
        reduction: MetricReduction | str = MetricReduction.MEAN,
        num_classes: int | None = None,
        output_transform: Callable[..., Any] = lambda x: x,
        save_details: bool = True,
        return_with_label: bool | list[str] = False,
        *,
        allow: Allow = None,
    ) -> None:
        super().__init__(include_background, reduction, num_classes, output_transform, save_details, return_with_label)
        self.metric_fn = DiceMetric(
            include_background, reduction, num_classes=num_classes, return_with_label=return_with_label, allow=allow
        )
