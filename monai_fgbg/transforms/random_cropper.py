"""What the random croppers share: the controls, the random state and the latest draw."""

from __future__ import annotations

import operator
import os
import threading
import warnings
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from monai.config import KeysCollection
from monai.transforms import Randomizable

from .._checks import patch_size, whole_number
from .._naming import describe
from ..centers.controls import Controls
from ..centers.functional import as_tuples
from ..centers.placement import place
from ..grid import Shape, Source, require_shape, resolve_size, spatial_shape
from ..patches.voxels import Box, Padding
from .cropper import Cropper, Cropperd, Sample
from .workers import worker_random_state

Self = TypeVar("Self", bound=Randomizable)


class Draw(NamedTuple):
    """`centers` as users see them, their boxes, and the shape that both count in."""

    centers: Any
    boxes: Sequence[Box] = ()
    shape: Shape | None = None
    notes: Sequence[Mapping[str, Any]] | None = None


class RandomCropper(Randomizable, Cropper):
    """The base of the random array croppers. A call shares nothing with one on another thread but `R`."""

    _reference_role = "label"
    _draw = Draw(None)
    _seeded_in: int | None = None

    def __init__(
        self,
        spatial_size: Sequence[int] | int,
        num_samples: int,
        lazy: bool,
        copy: bool,
        pad_mode: str | None,
        pad_value: float,
        keep_center: bool,
        jitter: float,
        exact_ratio: bool,
        uniform: float,
        on_empty: str,
    ) -> None:
        pad_mode = pad_mode_for(pad_mode, keep_center)
        Cropper.__init__(self, lazy, copy, pad_mode, pad_value)
        patch_size(spatial_size)
        self.spatial_size = spatial_size
        self.num_samples = whole_number(num_samples, "num_samples")
        self._controls = Controls(pad_mode is not None, keep_center, jitter, exact_ratio, uniform, on_empty)
        self._thread = threading.local()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_thread"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _thread=threading.local())

    @property
    def centers(self) -> Any:
        """The centers of the latest draw; of this thread's, if it has made one."""
        return self._latest().centers

    @centers.setter
    def centers(self, centers: Any) -> None:
        self._remember(Draw(centers))

    def set_random_state(self: Self, seed: int | None = None, state: np.random.RandomState | None = None) -> Self:
        Randomizable.set_random_state(self, seed, state)
        self._seeded_in = os.getpid()  # type: ignore[attr-defined]
        return self

    def _random(self) -> np.random.RandomState:
        """`R`, renewed in a worker that inherited it: torch's loader would have every worker repeat one stream."""
        if self._seeded_in != os.getpid() and (state := worker_random_state()) is not None:
            self.set_random_state(state=state)
        return self.R

    def _remember(self, draw: Draw) -> None:
        self._draw = self._thread.draw = draw

    def _latest(self) -> Draw:
        return getattr(self._thread, "draw", self._draw)

    def _place(
        self,
        positions: np.ndarray,
        size: Shape,
        shape: Shape,
        allow_smaller: bool,
        notes: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        """Make patches around the voxels at `positions` the latest draw."""
        centers = as_tuples(place(self.R, positions, size, shape, allow_smaller, self._controls))
        boxes = self._boxes(centers, size, shape, fit=all(map(operator.le, size, shape)))
        self._remember(Draw(centers, boxes, shape, notes))

    def _cut_draw(self, data: Source, padding: Padding | None, lazy: bool | None) -> list[torch.Tensor]:
        """The patches of the latest draw."""
        draw = self._latest()
        if draw.centers is None or not len(draw.centers):
            return []
        shape = spatial_shape(data, "input")
        if draw.shape is not None and shape != draw.shape:
            require_shape(data, "input", draw.shape, self._reference_role)
        boxes = draw.boxes
        if not boxes:
            points = [self._checked(center, shape) for center in draw.centers]
            boxes = self._boxes(points, resolve_size(self.spatial_size, shape), shape, fit=False)
        notes = [{"crop_center": center} for center in self._centers_for_metadata(draw)]
        if draw.notes:
            notes = [{**note, **more} for note, more in zip(notes, draw.notes)]
        return self._cut(data, shape, boxes, notes, padding, lazy)

    def _boxes(self, centers: Sequence[Sequence[int]], size: Shape, shape: Shape, fit: bool) -> list[Box]:
        """The patches at `centers`; unless padded or known to `fit`, cut down to `shape`."""
        halves = [patch // 2 for patch in size]
        boxes = [Box(list(map(operator.sub, center, halves)), size) for center in centers]
        return boxes if fit or self._padding else [_clipped(box.start, size, shape) for box in boxes]

    def _centers_for_metadata(self, draw: Draw) -> Sequence[Any]:
        return draw.centers

    @staticmethod
    def _checked(center: Any, shape: Shape) -> list[int]:
        """A center that the user assigned."""
        point = [int(at) for at in center]
        if len(point) != len(shape) or not all(0 <= at < length for at, length in zip(point, shape)):
            raise ValueError(f"The center {tuple(point)} lies outside the spatial shape {shape}.")
        return point


class RandomCropperd(Randomizable, Cropperd):
    """The base of the random dictionary croppers."""

    _warned: frozenset[str] = frozenset()

    def __init__(
        self,
        keys: KeysCollection,
        allow_missing_keys: bool,
        lazy: bool,
        pad_mode: Any,
        pad_value: Any,
        keep_center: bool,
    ) -> None:
        Cropperd.__init__(self, keys, allow_missing_keys, lazy, pad_mode_for(pad_mode, keep_center), pad_value)

    def set_random_state(self: Self, seed: int | None = None, state: np.random.RandomState | None = None) -> Self:
        Randomizable.set_random_state(self, seed, state)
        self.cropper.set_random_state(seed, state)  # type: ignore[attr-defined]
        return self

    def _pop_indices(self, sample: dict[Hashable, Any]) -> list[Any] | None:
        """Take our indices out of `sample`; None if the label has to be scanned."""
        keys = self._consumed_keys()
        indices = [sample.pop(key, None) for key in keys]
        absent = [key for key, index in zip(keys, indices) if index is None]
        if absent:
            self._warn_once(f"The sample has no {absent}, so the label is scanned at every call.", sample)
        return indices if keys and not absent else None

    def _warn_once(self, problem: str, sample: Sample) -> None:
        if problem not in self._warned:
            self._warned |= {problem}
            warnings.warn(
                f"{problem} The keys beside the {describe('label')} are {list(sample)}; check their spelling.",
                stacklevel=4,
            )

    def _split_draw(self, sample: Sample, lazy: bool | None, **roles: Hashable) -> list[dict[Hashable, Any]]:
        lazy = self.lazy if lazy is None else lazy
        count = len(self.cropper.centers)
        return self._split(sample, count, lambda data, padding: self.cropper._cut_draw(data, padding, lazy), **roles)


def pad_mode_for(pad_mode: Any, keep_center: bool) -> Any:
    """`keep_center` needs padding, and gets zeros unless told otherwise."""
    return "constant" if keep_center and pad_mode is None else pad_mode


def _clipped(start: Sequence[int], size: Shape, shape: Shape) -> Box:
    start = [max(at, 0) for at in start]
    return Box(start, [min(patch, length - at) for at, patch, length in zip(start, size, shape)])
