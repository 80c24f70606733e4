"""What the attributes of an HDF5 dataset say of its axes and voxels, as ilastik, Fiji and PlantSeg write them."""

from __future__ import annotations

import json
import re
from typing import Any

import numpy as np

from ..._core.warnings import warn
from .calibration import MICROMETER, Axis, require_sound
from .reader import OTHER_AXIS, Opened


def with_tags(opened: Opened, dataset: Any) -> Opened:
    """`opened`, with the axes and voxel sizes that the attributes of its HDF5 `dataset` state."""
    try:
        opened = _with_axes(opened, dataset)
    except (KeyError, TypeError, ValueError):
        opened = opened._replace(axes="")  # the user must then name them, or channels could be taken for space
    try:
        return _with_sizes(opened, dataset)
    except (KeyError, TypeError, ValueError) as error:
        warn(
            f"The element_size_um of {dataset.name} in {dataset.file.filename} is not used, as it is unclear: {error}. "
            "The file counts as one that states no voxel size."
        )
        return opened


def _with_axes(opened: Opened, dataset: Any) -> Opened:
    if "axistags" not in dataset.attrs:
        labels = [axis.label.upper() for axis in dataset.dims]
        is_named = len(set(labels)) == len(labels) and set(labels) <= set("TCZYX")
        return opened._replace(axes="".join(labels)) if labels and is_named else opened
    tags = json.loads(dataset.attrs["axistags"])["axes"]
    if len(tags) != dataset.ndim:
        raise ValueError(f"it names {len(tags)} axes of {dataset.ndim}")
    axes = "".join(re.sub("^(?![TCZYX]$).*", OTHER_AXIS, str(tag["key"]).upper(), count=1) for tag in tags)
    sizes = tuple(Axis(float(tag.get("resolution") or 1)) for tag in tags)
    require_sound(sizes)
    return opened._replace(axes=axes, calibration=sizes if set(sizes) != {Axis()} else None)


def _with_sizes(opened: Opened, dataset: Any) -> Opened:
    """They are for z, y and x, of which a picture has only the last two."""
    owner = next((own for own in (dataset, dataset.parent) if "element_size_um" in own.attrs), None)
    if owner is None:
        return opened
    sizes = tuple(
        Axis(size, unit=MICROMETER) for size in np.ravel(owner.attrs["element_size_um"]).astype(float).tolist()
    )
    require_sound(sizes)
    if len(sizes) not in (2, 3):
        raise ValueError(f"it has {len(sizes)} numbers")
    if opened.axes:
        by_letter = dict(zip("XYZ", reversed(sizes)))
        return opened._replace(calibration=tuple(by_letter.get(letter, Axis()) for letter in opened.axes))
    return opened._replace(last_sizes=sizes)
