"""From what a label cropper is given, a label or its indices, to candidates on a grid."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from monai.data import MetaTensor
from monai.utils import MetaKeys

from .._core.names import describe
from .._core.warnings import warn_once
from ..geometry.grid import Shape
from ..index.blended_labels import warn_if_blended
from ..index.compact import CompactIndex
from ..index.dense import remembered_grid
from ..index.nnunet_labels import warn_of_outside_marks
from ..index.voxel_index import is_coarse
from ..volumes.agreement import require_same_place
from ..volumes.pending import with_pending_applied
from ..volumes.sources import Source, grid_of
from .candidates import Candidates, candidates_of
from .controls import Request
from .index_use import ScanOptions, warn_of_idle_options, warn_of_unused_indices


class Located(NamedTuple):
    """The `indices` of a case, the `candidates` that each gives, and the `request` on their grid."""

    indices: Sequence[Any]
    candidates: list[Candidates]
    request: Request


def locate(
    transform: Any,
    label: Source | None,
    image: Source | None,
    indices: Sequence[Any] | None,
    options: ScanOptions,
    scan: Callable[..., Sequence[Any]],
    request_for: Callable[[Shape], Request],
) -> Located:
    """The candidates of a case: its `indices`, checked against the label, or else those of a `scan`.

    Warnings name `transform`.
    """
    if indices is None:
        if label is None:
            raise ValueError(f"There is no {describe('label')} to scan and there are no indices; give one of them.")
        label, image = with_pending_applied(label, nearest=True), with_pending_applied(image)
    reference = image if label is None else label
    if reference is None:
        raise ValueError("A label or an image is needed to tell the spatial shape that the indices count in.")
    grid = grid_of(reference, "label")
    request = request_for(grid.shape)
    if label is not None:
        warn_if_blended(transform, label, "label")
    if indices is None:
        warn_of_outside_marks(transform, reference, options.rule)
        found = scan(reference, image, threshold=options.threshold, rule=options.rule)
        require_same_place(image, "image", label, "label")
        return Located(found, candidates_of(found, grid, reference, request), request)
    candidates = candidates_of(indices, grid, reference, request)
    warn_of_idle_options(transform, indices, candidates, label, image, options)
    return Located(indices, candidates, request)


def label_and_image(
    label: Any, image: Any, indices: Sequence[Any] | None, cropped: Callable[[], Any]
) -> tuple[Any, Any]:
    """`label` and `image`, unless only the input that is `cropped` can tell the grid of `indices`."""
    if indices is None or not len(indices) or indices[0] is None:
        return label, image
    return (None, cropped()) if (label is None and image is None) or is_coarse(indices[0]) else (label, image)


def has_lost_its_place(label: Any, index: Any) -> bool:
    """Whether `label` has only MONAI's default affine, and had another when `index` was made from it."""
    if not isinstance(label, MetaTensor) or label.applied_operations or MetaKeys.ORIGINAL_AFFINE in label.meta:
        return False
    made_on = index._grid if isinstance(index, CompactIndex) else remembered_grid(index, ())
    return made_on is not None and made_on.affine not in (None, grid_of(label, "label").affine)


def take_indices(
    transform: Any, sample: dict[Hashable, Any], keys: Sequence[Hashable], image_key: Hashable
) -> list[Any] | None:
    """Take the indices at `keys` out of `sample`. None means that the label has to be scanned."""
    indices = [sample.pop(key, None) for key in keys]
    absent = [key for key, index in zip(keys, indices) if index is None]
    if keys and not absent:
        return indices
    problems = [f"The sample has no {absent}, so the label is scanned at every call."] if absent else []
    if image_key is not None and sample.get(image_key) is None:
        problems.append(f"The sample has no {image_key!r}, so image_threshold is not applied.")
    for problem in problems:
        advice = f"The keys beside the {describe('label')} are {list(sample)}; check their spelling."
        warn_once(transform, problem, f"{problem} {advice}")
    if not keys:
        warn_of_unused_indices(transform, sample)
    return None
