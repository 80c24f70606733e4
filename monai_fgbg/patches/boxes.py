"""The detection boxes of a sample, and their labels, for each of its patches."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from monai.data import MetaTensor
from monai.utils import ensure_tuple

from .._core.arrays import plain, to_numpy
from .._core.copies import replicate, with_metadata_of
from .._core.names import file_name
from ..geometry.corners import clipped, mapped
from ..geometry.grid import Shape
from ..geometry.maps import with_rank
from ..volumes.sources import affine_of

LISTED = "box_keys"  # the key under which a sample names its boxes and their labels, so that collation can find them

# The matrix from the voxels of a patch to those that the boxes count in, and the size of that patch.
BoxPlacement = tuple[np.ndarray, Shape]


class BoxKeys(NamedTuple):
    """The boxes at `key` lie on the first of `images` that a sample has."""

    key: Hashable
    labels: tuple[Hashable, ...]
    images: tuple[Hashable, ...]

    @classmethod
    def from_options(cls, box_key: Any, box_label_keys: Any, keys: Sequence[Hashable]) -> BoxKeys | None:
        labels = () if box_label_keys is None else ensure_tuple(box_label_keys)
        if box_key is None:
            if labels:
                raise ValueError("box_label_keys needs box_key.")
            return None
        if isinstance(box_key, (list, tuple)):
            raise ValueError(f"box_key must be one key, got {box_key!r}.")
        if len({box_key, *labels} - set(keys)) <= len(labels):
            raise ValueError(
                f"box_key={box_key!r} and box_label_keys={list(labels)} must differ from each other and from the keys "
                f"{list(keys)}, which are cut as images."
            )
        return cls(box_key, labels, tuple(keys))

    @property
    def names(self) -> tuple[Hashable, ...]:
        return (self.key, *self.labels)

    def note_in(self, sample: dict[Hashable, Any], cropper: Any) -> None:
        """Name these keys in `sample`, for collation. Raise if it lacks one, unless `cropper` allows missing keys."""
        if (missing := [key for key in self.names if key not in sample]) and not cropper.allow_missing_keys:
            raise KeyError(f"The box keys {missing} of {type(cropper).__name__} are not among the keys {list(sample)}.")
        sample[LISTED] = self.names

    def image_in(self, sample: Mapping[Hashable, Any]) -> Hashable | None:
        return next((key for key in self.images if key in sample), None)

    def columns(
        self, sample: Mapping[Hashable, Any], places: Sequence[BoxPlacement], resampled: bool
    ) -> dict[Any, list[Any]]:
        """For each of `names`, its value in each patch. `resampled` boxes are floats even if these were integers."""
        if not places or self.key not in sample:
            return {}
        corners = self._corners(sample, len(places[0][1]))
        columns: dict[Any, list[Any]] = {key: [] for key in self.names if key in sample}
        for matrix, size in places:
            inside, rows = clipped(mapped(corners, np.linalg.inv(matrix)), size)
            for key, column in columns.items():
                value = sample[key]
                column.append(_like(inside, value, resampled) if key == self.key else _rows_of(value, rows))
        return columns

    def moved_back(self, patch: Mapping[Hashable, Any], restored: dict[Hashable, Any]) -> dict[Hashable, Any]:
        """`restored`, which is the inverse of `patch`, with the boxes in the voxels of its image."""
        image = self.image_in(patch)
        if self.key not in patch or not isinstance(patch.get(image), MetaTensor):
            return restored
        rank = patch[image].ndim - 1
        before, after = (with_rank(affine_of(sample[image]), rank) for sample in (patch, restored))
        corners = mapped(self._corners(patch, rank), np.linalg.solve(after, before))
        return {**restored, self.key: _like(corners, patch[self.key], resampled=False)}

    def _corners(self, sample: Mapping[Hashable, Any], rank: int) -> np.ndarray:
        def refusal(problem: str) -> ValueError:
            return ValueError(f"The boxes {self.key!r} of {file_name(*sample.values()) or 'the sample'} {problem}.")

        value = sample[self.key]
        try:
            corners = np.asarray(to_numpy(value) if isinstance(value, torch.Tensor) else value, np.float64)
        except (TypeError, ValueError) as error:
            raise refusal(f"are not an array of numbers: {value!r:.100}") from error
        corners = corners if corners.size else np.empty((0, 2 * rank))
        if rank not in (2, 3) or corners.shape[1:] != (2 * rank,):
            raise refusal(f"have shape {corners.shape}, but must be (N, 4) in 2D or (N, 6) in 3D; the image is {rank}D")
        wrong = ~(np.isfinite(corners).all(axis=1) & (corners[:, rank:] >= corners[:, :rank]).all(axis=1))
        if wrong.any():
            raise refusal(
                f"hold {corners[wrong][0].tolist()}, which is not a low corner and then a high one. Bring them to that "
                "order with ConvertBoxToStandardModed, and to voxels with AffineBoxToImageCoordinated"
            )
        for key in self.labels:
            labels = sample.get(key, corners)
            has_length = isinstance(labels, (list, tuple)) or len(getattr(labels, "shape", ())) > 0
            if not has_length or len(labels) != len(corners):
                raise refusal(f"are {len(corners)}, and {key!r} must have one entry for each, not {labels!r:.100}")
        return corners


def _like(corners: np.ndarray, given: Any, resampled: bool) -> Any:
    """`corners` in the type of the boxes that were `given`; lists become float32 arrays."""
    if isinstance(given, torch.Tensor):
        values = plain(given)
        dtype = torch.float32 if resampled and not values.is_floating_point() else values.dtype
        tensor = torch.from_numpy(corners if dtype.is_floating_point else corners.round()).to(values.device, dtype)
        return with_metadata_of(given, tensor) if isinstance(given, MetaTensor) else tensor
    if isinstance(given, np.ndarray) and given.dtype.kind in "iu" and not resampled:
        return corners.round().astype(given.dtype)
    return corners.astype(given.dtype if isinstance(given, np.ndarray) and given.dtype.kind == "f" else np.float32)


def _rows_of(labels: Any, rows: np.ndarray) -> Any:
    if isinstance(labels, MetaTensor):
        return with_metadata_of(labels, labels.as_tensor()[rows])
    if isinstance(labels, (np.ndarray, torch.Tensor)):
        return labels[rows]
    if all(isinstance(label, (int, float, np.number)) for label in labels):  # as in JSON
        return np.array(labels, None if labels else np.int64)[rows]
    return replicate([labels[row] for row in rows], 1)[0]
