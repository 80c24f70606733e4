"""Checks of arguments, with errors that name them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any

from monai.utils import ensure_tuple


def whole_number(value: Any, name: str, minimum: int = 1, limit: float = math.inf) -> int:
    """`value` as an int from `minimum` to `limit`. Anything else raises a ValueError that names the argument `name`."""
    if not (_is_whole(value) and value >= minimum):
        raise ValueError(f"{name} must be a whole number of at least {minimum}, got {value!r}.")
    if value > limit:
        raise ValueError(f"{name}={value} is past the limit of {limit:,}.")
    return int(value)


def number(value: Any, name: str, low: float = 0.0, high: float = math.inf) -> float:
    """`value` as a finite float from `low` to `high`."""
    scalar = _scalar(value)
    if not (isinstance(scalar, Real) and math.isfinite(scalar) and low <= float(scalar) <= high):
        span = f" from {low:g} to {high:g}" if high < math.inf else " and nonnegative" if low == 0 else ""
        raise ValueError(f"{name} must be finite{span}, got {value!r}.")
    return float(scalar)


def weights(values: Any, name: str) -> list[float]:
    """`values` as a list of finite floats that are not negative, or a ValueError that names the argument."""
    # This runs at every draw, so plain numbers take a short cut.
    plain = type(values) is list and {int, float}.issuperset(map(type, values))
    if plain and min(values, default=0) >= 0 and sum(values) < math.inf:
        return list(map(float, values))
    return [number(value, name) for value in ensure_tuple(values)]


def patch_size(value: Any, name: str = "spatial_size") -> None:
    """Raise a ValueError unless `value` is a patch size.

    As in MONAI, None and sizes below 1 stand for the whole axis.
    """
    sizes: Sequence[Any] = ensure_tuple(value)
    if not sizes or not all(size is None or _is_whole(size) for size in sizes):
        raise ValueError(f"{name} must be a whole number or one per spatial axis, got {value!r}.")


def _is_whole(value: Any) -> bool:
    value = _scalar(value)
    return isinstance(value, Real) and math.isfinite(value) and value == math.floor(value)


def _scalar(value: Any) -> Any:
    return value.item() if getattr(value, "ndim", None) == 0 else value


class UnsupportedError(Exception):
    """A step cannot be folded with these arguments or on this input. The message says why, for the report."""


def require(condition: object, reason: str) -> None:
    """Raise an `UnsupportedError` with this `reason` unless `condition` holds."""
    if not condition:
        raise UnsupportedError(reason)
