"""Arguments of MONAI's steps that would take minutes or gigabytes. They are refused before the step first runs."""

from __future__ import annotations

import math
from collections.abc import Iterator
from numbers import Real
from typing import Any

import monai.transforms as mt

from ..._core import limits
from ..._core.steps import step_name
from ...runtime.introspection import reachable

_SIGMAS = [f"sigma{order}_{axis}" for order in ("", "1", "2") for axis in "xyz"]
_LIMITS: dict[Any, dict[str, int]] = {
    (mt.GaussianSmooth, mt.GaussianSharpen, mt.RandGaussianSmooth, mt.RandGaussianSharpen, mt.Rand3DElastic): (
        dict.fromkeys(["sigma", "sigma1", "sigma2", "sigma_range", *_SIGMAS], limits.MAX_SIGMA)
    ),
    mt.RandCoarseTransform: dict.fromkeys(["holes", "max_holes"], limits.MAX_HOLES),
    mt.RandBiasField: {"degree": limits.MAX_DEGREE},
    mt.RandHistogramShift: {"num_control_points": limits.MAX_CONTROL_POINTS},
    mt.AsDiscreted: {"to_onehot": limits.MAX_CLASSES},
}
_WITH_RESULT_SIZE = mt.SpatialPad, mt.Resize, mt.Affine, mt.RandAffine, mt.Rand2DElastic, mt.Rand3DElastic


def require_within_limits(transform: Any) -> None:
    """Raise a ValueError that names the argument. A size that depends on the input is checked when it is drawn."""
    name = step_name(transform)
    for part in reachable(transform):
        for own in (own for kinds, own in _LIMITS.items() if isinstance(part, kinds)):
            for argument, limit in own.items():
                value = getattr(part, argument, None)
                if any(abs(number) > limit for number in _numbers_in(value)):
                    raise ValueError(f"{argument}={value} of {name} is past the limit of {limit:,}.")
        if isinstance(part, _WITH_RESULT_SIZE):
            size = tuple(int(length) for length in _numbers_in(part.spatial_size) if 0 < length < math.inf)
            limits.within_patch_limit(size, f"The spatial_size of {name}")


def _numbers_in(value: Any) -> Iterator[Any]:
    value = value.tolist() if hasattr(value, "tolist") else value
    return (each for each in (value if isinstance(value, (list, tuple)) else [value]) if isinstance(each, Real))
