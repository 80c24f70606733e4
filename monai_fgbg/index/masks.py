"""What counts as foreground, and where the image is valid, for one block of a scan on either backend."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from numbers import Real
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from monai.transforms.utils import check_non_lazy_pending_ops
from monai.utils import ensure_tuple

from .._core.checks import whole_number
from .._core.names import describe, file_name
from ..geometry.grid import Grid
from ..volumes.agreement import require_shape
from ..volumes.sources import Source, grid_of, header_of


@dataclass(frozen=True)
class LabelRule:
    """Which voxels of a label count: the `label_channels` and `ignore_values` options."""

    channels: tuple[int, ...] | None = None
    ignored: tuple[float, ...] = ()

    @classmethod
    def from_options(cls, label_channels: Any, ignore_values: Any) -> LabelRule:
        if label_channels is None and ignore_values is None:
            return PLAIN_RULE
        channels = None
        if label_channels is not None:
            channels = tuple(whole_number(channel, "label_channels", 0) for channel in _listed(label_channels))
            if not channels or len(set(channels)) < len(channels):
                raise ValueError(f"label_channels must name one or more distinct channels, got {label_channels!r}.")
        ignored = () if ignore_values is None else _listed(ignore_values)
        if not all(isinstance(value, Real) for value in ignored):
            raise ValueError(f"ignore_values must be numbers, got {ignore_values!r}.")
        return cls(channels, ignored)

    def for_label(self, label: Source) -> LabelRule:
        """This rule, ignoring -1 as well if `label` is one of nnU-Net's, which marks the outside of the body so."""
        if -1 in self.ignored or not (file_name(header_of(label)) or "").lower().endswith(".b2nd"):
            return self
        return replace(self, ignored=(*self.ignored, -1))

    def chosen_channels(self, count: int) -> Sequence[int]:
        if self.channels is not None and max(self.channels) >= count:
            raise ValueError(
                f"label_channels={list(self.channels)}, but the {describe('label')} has {count} channel(s)."
            )
        return self.channels or range(count)

    def foreground_channels(self, count: int) -> Sequence[int]:
        """Unless told otherwise, channel 0 of a one-hot label is its background."""
        return range(1, count) if self.channels is None and count > 1 else self.chosen_channels(count)

    def is_ignored(self, values: Any) -> Any:
        return _any(_equals(values, value) for value in self.ignored)

    def marked(self, values: Any, label: Source) -> Any:
        """Where one channel's `values` are neither zero nor ignored."""
        mask = _nonzero(values)
        if self.ignored:
            mask &= ~self.is_ignored(values)
        # NaN is not zero, so only blocks with foreground can hold one. On a GPU, asking that would be one more wait.
        suspect = is_float(values) and (mask.any() if isinstance(mask, np.ndarray) else mask.numel())
        if suspect and not any(map(math.isnan, self.ignored)):
            peak = values.max()
            if peak != peak:
                raise nan_error(label)
        return mask

    def foreground(self, block: Any, label: Source) -> Any:
        return _any(self.marked(block[channel], label) for channel in self.foreground_channels(len(block)))

    def unknown(self, block: Any) -> Any:
        """Where the label does not say that a voxel is background. Only for a rule with ignored values."""
        return _any(self.is_ignored(block[channel]) for channel in self.chosen_channels(len(block)))


PLAIN_RULE = LabelRule()


def nan_error(label: Source) -> ValueError:
    """The error for a `label` that holds NaN, with the way out."""
    return ValueError(
        f"The {describe('label', label)} holds NaN, which is neither foreground nor background. "
        "Mend the label, or pass ignore_values=[float('nan')]."
    )


def checked_threshold(value: Any) -> Any:
    """`image_threshold` as a plain number. Anything else, NaN too, raises a ValueError."""
    value = value.item() if isinstance(value, torch.Tensor) and value.numel() == 1 else value
    if not isinstance(value, (float, Real)) or value != value:
        raise ValueError(f"image_threshold must be a number, got {value!r}.")
    return value


def threshold_for(image: Source | None, value: Any) -> Any:
    """The threshold in the form in which to compare an image with it.

    Torch compares in the image's precision even with a float64 scalar, and NumPy does so for a Python float.
    """
    value = checked_threshold(value)
    return value if isinstance(image, np.ndarray) else float(value)


def comparable_threshold(dtype: np.dtype, threshold: Any) -> np.generic:
    """A scalar with which a kernel gives the result of `above`; Numba would compare a float32 with it in float64."""
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            return np.result_type(dtype, threshold).type(threshold)
    whole = math.floor(threshold) if math.isfinite(threshold) else threshold
    fits = dtype.kind != "b" and np.iinfo(dtype).min <= whole <= np.iinfo(dtype).max
    return dtype.type(whole) if fits else np.float64(whole)


def above(block: Any, threshold: Any) -> Any:
    """Where any channel of an image block exceeds `threshold`."""
    if isinstance(block, np.ndarray) and block.dtype.kind in "iu" and math.isfinite(threshold):
        threshold = math.floor(threshold)  # the same test, without converting the block to float64
    return block[0] > threshold if len(block) == 1 else _any(channel > threshold for channel in block)


def scan_grid(label: Source, image: Source | None) -> Grid:
    """The grid of `label`, once `image` is known to have its shape."""
    label, image = _as_stored(label), _as_stored(image)
    grid = grid_of(label, "label")
    if image is not None:
        require_shape(image, "image", grid.shape, "label")
    return grid


def _as_stored(data: Any) -> Any:
    """Like MONAI, an indexer warns of pending lazy operations and scans the voxels as they are."""
    if not (isinstance(data, MetaTensor) and data.pending_operations):
        return data
    check_non_lazy_pending_ops(data, name="indexer")
    return MetaTensor(data.as_tensor(), affine=data.affine)


def _listed(values: Any) -> tuple[Any, ...]:
    return tuple(value.item() if hasattr(value, "item") else value for value in ensure_tuple(values))


def _any(masks: Iterable[Any]) -> Any:
    return reduce(operator.ior, masks)


def is_float(values: Any) -> bool:
    """Whether an array or a tensor has a floating-point dtype."""
    return values.dtype.kind == "f" if isinstance(values, np.ndarray) else values.is_floating_point()


def _nonzero(values: Any) -> Any:
    return values.copy("K") if isinstance(values, np.ndarray) and values.dtype.kind == "b" else values != 0


def _equals(values: Any, value: float) -> Any:
    if math.isnan(value):
        return values != values
    if isinstance(values, torch.Tensor) and not values.is_floating_point():
        return values.long() == value  # torch would wrap -1 to 255 for uint8
    return values == value
