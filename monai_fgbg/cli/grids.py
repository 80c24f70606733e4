"""Whether an image and its label lie on one grid."""

from __future__ import annotations

from typing import Any

import numpy as np
from monai.utils import MetaKeys

from ..geometry.grid import TOLERANCE_IN_VOXELS, displacement
from ..volumes.sources import affine_of, header_of
from ..volumes.volume import Volume


def grid_mismatch(image: Volume, label: Volume) -> str | None:
    """How the grids of `image` and `label` differ, if they do."""
    shape = label.shape[1:]
    if image.shape[1:] != shape:
        return f"the image has shape {image.shape[1:]} but the label {shape}"
    if not (_is_placed(image) and _is_placed(label)):
        return None
    distance = displacement(affine_of(header_of(image)), affine_of(header_of(label)), shape)
    if distance > TOLERANCE_IN_VOXELS:
        return f"the affines of image and label differ by up to {distance:.3g} voxels"
    return None


def placed_alike(volumes: dict[Any, Volume]) -> dict[Any, Volume]:
    """Those of `volumes` whose files state no voxel size get that of another, so that their patches overlay."""
    model = next(filter(_is_placed, volumes.values()), None)
    if model is None:
        return volumes
    return {key: own if _is_placed(own) else own._with_affine(model.affine) for key, own in volumes.items()}


def _is_placed(volume: Volume) -> bool:
    """Many masks are saved with no voxel size, beside an image that has one."""
    header = header_of(volume)
    return MetaKeys.ORIGINAL_AFFINE in header.meta or not np.array_equal(header.affine, np.eye(len(header.affine)))
