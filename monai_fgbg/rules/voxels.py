"""`Voxels`, through which a rule looks at one key of a case, and what can be found out about their values."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor

from .._core.arrays import Array, slabs_of, to_numpy
from .._core.interop import meta_state, with_meta_state
from .._core.names import file_name
from .._core.threads import map_in_threads
from ..geometry.grid import Shape
from ..geometry.plan import Window

EQUAL_NEIGHBORS = 0.8  # the least share of equal pairs outside the background, in a label
_SAMPLED_VOXELS = 1 << 14
_ENOUGH_PAIRS = 1000  # to tell an image from a sample of it


class Content(Enum):
    """What an array holds, as far as its values show."""

    IMAGE = "an image"
    BLANK = "one value"
    MASK = "a binary mask"
    CLASSES = "a map of classes"


@dataclass(frozen=True, eq=False)
class Voxels:
    """The array at `key` of a case, however it is held. Each fact about it is worked out when it is first asked for.

    `read` gives the stored values of a spatial window of `extent`, channels first. With a `table`, those are codes, and
    each row of the table has their values in one channel. Of a file that is too large to read, `extent` is a part.
    """

    key: Hashable
    header: MetaTensor  # has the metadata, but may have no voxels
    shape: Shape
    dtype: torch.dtype
    read: Callable[[Window], Array]
    extent: Window
    table: np.ndarray | None = None
    has_metadata: bool = True

    def __str__(self) -> str:
        name = "the input" if self.key is None else repr(self.key)
        return f"{name} of {file}" if (file := file_name(self.header)) else name

    @property
    def is_placed(self) -> bool:
        """Whether it is an image with metadata, and so has a place in the world."""
        return len(self.shape) > 2 and 0 not in self.shape and self.has_metadata

    @property
    def stand_in(self) -> MetaTensor:
        """A MetaTensor with this shape and metadata, which takes no memory and must not be changed."""
        return with_meta_state(torch.empty((), device="cpu").expand(self.shape), meta_state(self.header))

    @cached_property
    def _stored(self) -> Array:
        return self.read(self.extent)

    @cached_property
    def _sample(self) -> np.ndarray:
        """A box from the middle."""
        edge = round(_SAMPLED_VOXELS ** (1 / len(self.extent)))
        starts = [max((axis.start + axis.stop - edge) // 2, axis.start) for axis in self.extent]
        window = tuple(slice(start, min(start + edge, axis.stop)) for start, axis in zip(starts, self.extent))
        return self._decoded(to_numpy(self.read(window)))

    def _decoded(self, stored: Any) -> Any:
        if self.table is None:
            return stored
        channels = range(max(len(self.table), len(stored)))
        return np.stack([self.table[at % len(self.table)][stored[at % len(stored)]] for at in channels])

    def _on_slabs(self, work: Callable[[Any], Any]) -> list[Any]:
        return map_in_threads(work, list(slabs_of(self._stored))) if math.prod(self.shape) else []

    def every(self, step: int) -> np.ndarray:
        """The values at every `step`-th place of each spatial axis."""
        return self._decoded(to_numpy(self._stored[(slice(None), *[slice(None, None, step)] * len(self.extent))]))

    @cached_property
    def distinct(self) -> np.ndarray:
        """The values that occur, in order. This is fast for a label, which consists of long runs."""
        if self.table is None:
            return np.unique(np.concatenate(self._on_slabs(_distinct) or [np.empty(0)]))
        codes = np.unique(np.concatenate(self._on_slabs(_distinct)))
        return np.unique(self.table[:, codes])

    @cached_property
    def extremes(self) -> tuple[float, float]:
        """The lowest and the highest value. Both are NaN if any value is."""
        if self.table is not None:
            ends = self.distinct
        else:
            ends = np.array(self._on_slabs(lambda slab: (float(slab.min()), float(slab.max()))) or [0])
        return ends.min().item(), ends.max().item()

    @cached_property
    def is_finite(self) -> bool:
        """Whether no value is NaN or infinite."""
        if not self.dtype.is_floating_point or (self.table is not None and np.isfinite(self.table).all()):
            return True
        return self._sample_is_stored_as_integers or all(map(math.isfinite, self.extremes))

    @property
    def _sample_is_stored_as_integers(self) -> bool:
        return self.table is None and self._sample.dtype.kind != "f"

    @cached_property
    def has_fractions(self) -> bool:
        """Whether any value is not a whole number."""
        if not self.dtype.is_floating_point or self._sample_is_stored_as_integers:
            return False
        if self.table is not None:
            return _has_fractions(self.table) and _has_fractions(self.distinct)
        return _has_fractions(self._sample) or any(self._on_slabs(_has_fractions))

    @cached_property
    def _sample_shows_an_image(self) -> bool:
        sample = self._sample
        return _has_fractions(sample) or (len(np.unique(sample)) > 2 and _is_noisy(sample, _ENOUGH_PAIRS))

    @property
    def may_hold_wide_ids(self) -> bool:
        """False if a glance shows that these are not ids of over 16 bits."""
        return math.prod(self.shape) > 0 and self._sample.itemsize > 2 and not self._sample_shows_an_image

    @cached_property
    def content(self) -> Content:
        """A label holds whole numbers, and most neighbors outside its background are equal. So do drawn images."""
        if not math.prod(self.shape):
            return Content.BLANK
        if self._sample_shows_an_image or _has_fractions(self.distinct):
            return Content.IMAGE
        if len(self.distinct) < 3:
            return Content.MASK if len(self.distinct) == 2 else Content.BLANK
        return Content.IMAGE if _is_noisy(self.every(1), 1) else Content.CLASSES


def _distinct(slab: Array) -> np.ndarray:
    if isinstance(slab, torch.Tensor):
        return to_numpy(slab.unique())
    flat = slab.ravel("K")
    return np.unique(np.append(flat[1:][flat[1:] != flat[:-1]], flat[0]))


def _has_fractions(values: Any) -> bool:
    return bool((values != values.round()).any()) if values.dtype != bool else False


def _is_noisy(values: np.ndarray, least_pairs: int) -> bool:
    """Whether neighbors that are not zero differ too often for a label, along every axis that has `least_pairs`.

    A scan can have large flat areas, such as clipped air. So most of the values must form such areas, not only a few.
    """
    verdicts = []
    for first, second in _neighbors(values):
        counted = (first != 0) & (second != 0)
        first, are_equal = first[counted], (first == second)[counted]
        if len(first) >= least_pairs:
            which = np.unique(first, return_inverse=True)[1]
            by_value = np.bincount(which, are_equal) / np.bincount(which)
            verdicts.append(are_equal.mean() < EQUAL_NEIGHBORS or np.median(by_value) < 0.5)
    return bool(verdicts) and all(verdicts)


def _neighbors(values: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    for axis in range(1, values.ndim):
        lines = np.moveaxis(values, axis, 0)
        yield lines[:-1], lines[1:]
