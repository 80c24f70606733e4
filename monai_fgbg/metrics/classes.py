"""Which classes are scored, which voxels belong to each, and which values belong to none."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch

from .._core.arrays import to_numpy
from .._core.interop import shape_of
from ..rules.metrics import not_discrete, unscored_classes

_UNANNOTATED = 255  # by convention, as are negative values


class Classes(NamedTuple):
    """`count` includes the background. As in MONAI, a count of 1 stands for a mask, of which class 1 is scored.

    The methods take arrays and tensors alike. A `sample` is channel-first: a map of one channel, or else one-hot.
    """

    count: int  # type: ignore[assignment]
    include_background: bool
    ignored: int | None

    @property
    def scored(self) -> range:
        return range(1, 2) if self.count == 1 else range(0 if self.include_background else 1, self.count)

    def heeded(self, sample: Any) -> Any:
        """The voxels of the label `sample` that ``ignore_index`` leaves to be scored, or None for all."""
        if self.ignored is None:
            return None
        if len(sample) == 1:
            return sample[0] != self.ignored
        return sample[self.ignored] == 0 if 0 <= self.ignored < len(sample) else sample.any(0) != 0

    def is_stray(self, values: Any, is_map: bool) -> Any:
        """Whether each of `values`, from a map or from a channel, is one for the rules to look at."""
        if not is_map:
            return (values != 0) & (values != 1)
        stray = (values > 1) | (values < 0) if self.count == 1 else (values >= self.count) & (values != _UNANNOTATED)
        if self.ignored is not None:
            stray &= values != self.ignored
        if isinstance(values, torch.Tensor):
            return stray | (values.frac() != 0) if values.is_floating_point() else stray
        return stray | (values != np.floor(values)) if values.dtype.kind == "f" else stray

    def strays_in(self, values: Any, is_map: bool) -> list[Any]:
        """A few of the stray `values` that stand for them all: one that is not whole, the highest and the lowest."""
        stray = to_numpy(values[self.is_stray(values, is_map)])
        return [*stray[stray != np.floor(stray)][:1], stray.max(), stray.min()] if len(stray) else []

    def refuse(self, strays: list[Any], name: str, is_map: bool) -> None:
        """Apply the rules to the `strays` of the prediction or label of this `name`."""
        for value in strays:
            not_discrete(name, value, is_map)
        if is_map and strays and all(float(value).is_integer() for value in strays):
            unscored_classes(name, max(strays, key=abs), self.count)


def are_comparable(y_pred: torch.Tensor, y: Any) -> bool:
    """Whether both are batches with channels, which have the same length and the same spatial shape."""
    if not isinstance(y, torch.Tensor):
        return False
    first, second = shape_of(y_pred), shape_of(y)
    return len(first) > 2 and first[2:] == second[2:] and first[0] == second[0]


def require_equally_many(y_pred: Any, y: Any) -> None:
    """Raise a ValueError for lists of different lengths, the longer of which MONAI would cut short."""
    if y is None or len(y_pred) != len(y):
        raise ValueError(f"y_pred has {len(y_pred)} samples, but y has {'none' if y is None else len(y)}.")
