"""From what a label cropper is given, a label or its indices, to candidates on a grid."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from monai.data import MetaTensor
from monai.utils import MetaKeys

from .._core.names import describe
from ..geometry.grid import Shape
from ..index.blended_labels import require_unblended
from ..index.compact import CompactIndex
from ..index.dense import remembered_grid
from ..index.voxel_index import is_coarse
from ..volumes.agreement import require_same_place
from ..volumes.pending import with_pending_applied
from ..volumes.sources import Source, grid_of
from .candidates import Candidates, candidates_of
from .controls import Request
from .index_use import ScanOptions, require_options_heeded
from .staleness import require_fresh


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

    `transform` is the cropper, for which the checks that read voxels are counted.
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
        require_unblended(transform, label, "label")
    if indices is None:
        found = scan(reference, image, threshold=options.threshold, rule=options.rule)
        require_same_place(image, "image", label, "label")
        return Located(found, candidates_of(found, grid, reference, request), request)
    candidates = candidates_of(indices, grid, reference, request)
    if label is not None:
        require_fresh(transform, indices, candidates, label, grid, options)
    require_options_heeded(transform, indices, candidates, label, image, options)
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
