"""What the metadata of a batch says of each sample: its file, its place, and the size of its voxels."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch
from monai.data import MetaTensor
from monai.metrics.utils import prepare_spacing
from monai.utils import ImageMetaKey, MetaKeys

from .._core.interop import shape_of
from ..geometry.grid import Grid
from ..rules.metrics import misaligned_prediction, unit_of_distance
from ..volumes.sources import affine_of

_MOST_SHEAR = 0.02  # a cosine; it changes a distance by up to 1%


class Header(NamedTuple):
    """Of one prediction or label. `name` is for messages, and `affine` is None where it is unknown."""

    name: str
    affine: np.ndarray | None = None
    is_from_file: bool = False


def checked_headers(y_pred: torch.Tensor, y: torch.Tensor) -> list[tuple[Header, Header]]:
    """The headers of each prediction and its label. If files have placed them on different grids, they are refused."""
    pairs = list(zip(_headers(y_pred, "prediction"), _headers(y, "label")))
    for pair in pairs:
        affines = [header.affine for header in pair if header.is_from_file and header.affine is not None]
        if len(affines) == 2 and not np.array_equal(affines[0], affines[1]):
            first, second = (Grid(tuple(shape_of(y)[2:]), tuple(affine.ravel().tolist())) for affine in affines)
            misaligned_prediction(first, second, [header.name for header in pair])
    return pairs


def _headers(batch: torch.Tensor, role: str) -> list[Header]:
    count = shape_of(batch)[0]
    if not isinstance(batch, MetaTensor):
        return [Header(role)] * count
    affines, files = affine_of(batch), batch.meta.get(ImageMetaKey.FILENAME_OR_OBJ)
    affines = affines.reshape(-1, *affines.shape[-2:])
    if len(affines) not in (1, count):  # the metadata is that of another batch
        return [Header(role)] * count
    files = files if isinstance(files, (list, tuple)) and len(files) == count else [files] * count
    is_from_file, identity = MetaKeys.ORIGINAL_AFFINE in batch.meta, np.eye(affines.shape[-1])
    return [
        Header(
            role if file is None else f"{role} of {file}",
            affine if is_from_file or not np.array_equal(affine, identity) else None,  # which is MONAI's default
            is_from_file,
        )
        for file, affine in zip(files, affines if len(affines) == count else [affines[0]] * count)
    ]


def spacings(spacing: Any, pairs: list[tuple[Header, Header]], rank: int, is_euclidean: bool) -> list[np.ndarray]:
    """The voxel size along each of `rank` axes for each sample, as the argument `spacing` gives it."""
    if isinstance(spacing, str):
        if spacing != "affine":
            raise ValueError(f'spacing takes numbers or "affine", got {spacing!r}.')
        if not is_euclidean:
            raise ValueError('spacing="affine" needs distance_metric="euclidean", since the others count voxels.')
        return [_spacing_from_affine(pair, rank) for pair in pairs]
    if spacing is None:
        for header in (header for pair in pairs if is_euclidean for header in reversed(pair)):
            if header.affine is not None:
                unit_of_distance(header.name, np.linalg.norm(_axes(header.affine, rank), axis=0))
        return [np.ones(rank)] * len(pairs)
    numbers = spacing.tolist() if isinstance(spacing, (torch.Tensor, np.ndarray, np.generic)) else spacing
    sizes = [np.broadcast_to(np.asarray(each, float), rank) for each in prepare_spacing(numbers, len(pairs), rank)]
    if not all(np.isfinite(each).all() and each.min() > 0 for each in sizes):
        raise ValueError(f"spacing must be finite and positive, got {spacing!r}.")
    return sizes


def _spacing_from_affine(pair: tuple[Header, Header], rank: int) -> np.ndarray:
    prediction, label = pair
    header = prediction if label.affine is None or prediction.is_from_file > label.is_from_file else label
    if header.affine is None:
        raise ValueError(
            'spacing="affine" needs a MetaTensor with the affine of its file, but neither the prediction nor the label '
            "has one. Keep their metadata, or pass numbers as spacing."
        )
    sizes = np.linalg.norm(axes := _axes(header.affine, rank), axis=0)
    if not (sizes.min() > 0 and np.abs((axes / sizes).T @ (axes / sizes) - np.eye(rank)).max() < _MOST_SHEAR):
        raise ValueError(
            f"The affine of the {header.name} is sheared or singular, so a size for each axis does not give its "
            "distances. Resample it with Spacing(diagonal=True), or pass numbers as spacing."
        )
    return sizes


def _axes(affine: np.ndarray, rank: int) -> np.ndarray:
    """The step in the world for each of `rank` spatial axes, as columns."""
    axes = np.eye(max(len(affine) - 1, rank))
    axes[: len(affine) - 1, : len(affine) - 1] = affine[:-1, :-1]
    return axes[:, :rank]
