"""The size and place of voxels, as microscopy formats state them for each stored axis."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from monai.utils import ImageMetaKey, MetaKeys

UNIT_KEY = "spatial_unit"
ASSUMED_KEY = "assumed_spacing"  # the axes whose size a file has left out, where it has an affine at all
MICROMETER = "micrometer"

_PREFIXES = {"femto": 1e-9, "pico": 1e-6, "nano": 1e-3, "micro": 1.0, "milli": 1e3, "centi": 1e4, "deci": 1e5}
_MICROMETERS = {
    **{f"{prefix}{name}": size for prefix, size in {**_PREFIXES, "": 1e6}.items() for name in ("meter", "metre")},
    **{"pm": 1e-6, "nm": 1e-3, "um": 1.0, "μm": 1.0, "mm": 1e3, "cm": 1e4, "dm": 1e5, "m": 1e6},
    **{"angstrom": 1e-4, "å": 1e-4, "micron": 1.0, "inch": 25400.0, "inche": 25400.0, "in": 25400.0},
}


class Axis(NamedTuple):
    """The center of voxel ``i`` lies at ``i * scale + shift``."""

    scale: float = 1.0
    shift: float = 0.0
    unit: str | None = None

    def in_micrometers(self) -> Axis:
        """Unchanged if the unit is no known length."""
        factor = _MICROMETERS.get((self.unit or "").strip().casefold().removesuffix("s"))
        return self if factor is None else Axis(self.scale * factor, self.shift * factor, MICROMETER)


def require_sound(axes: Sequence[Axis]) -> None:
    """Raise a ValueError if a voxel size of `axes` is zero, or a size or an offset is not finite."""
    if not all(axis.scale and math.isfinite(axis.scale) and math.isfinite(axis.shift) for axis in axes):
        raise ValueError(f"its voxel sizes and offsets, {[axis[:2] for axis in axes]}, are zero or not finite")


def placement(spatial: Sequence[Axis]) -> dict[Any, Any]:
    """The affine and the unit for metadata. World axes have the order of the array's."""
    spatial = spatial[:3]
    if len(units := {axis.unit for axis in spatial if axis.unit}) > 1:
        spatial = [axis.in_micrometers() for axis in spatial]
        if len(units := {axis.unit for axis in spatial if axis.unit}) > 1:
            raise ValueError(f"its spatial axes have the units {sorted(units)}, which cannot be brought to one")
    require_sound(spatial)
    affine = np.eye(4)
    for row, axis in enumerate(spatial):
        affine[row, row], affine[row, 3] = axis.scale, axis.shift
    # Without a size, a level of a pyramid only counts in the voxels of the first.
    assumed = [str(at) for at, axis in enumerate(spatial) if not axis.unit and axis.shift == (axis.scale - 1) / 2]
    noted = {UNIT_KEY: next(iter(units), ""), ASSUMED_KEY: " and ".join(assumed)}
    return {MetaKeys.AFFINE: affine} | {name: text for name, text in noted.items() if text}


def assumed_axes(meta: Mapping[Any, Any]) -> str | None:
    """The spatial axes, in words, for which the file behind `meta` states no voxel size that we read."""
    if ASSUMED_KEY in meta:
        return f"axis {meta[ASSUMED_KEY]}"
    affine = np.asarray(meta.get(MetaKeys.AFFINE, np.eye(4)))
    is_bare = ImageMetaKey.FILENAME_OR_OBJ in meta and not {UNIT_KEY, MetaKeys.ORIGINAL_AFFINE} & meta.keys()
    return "any axis" if is_bare and np.array_equal(affine, np.eye(len(affine))) else None
