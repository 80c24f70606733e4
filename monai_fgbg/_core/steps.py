"""What any step of a chain says of itself."""

from __future__ import annotations

import copy
from collections.abc import Hashable
from typing import Any

from monai.transforms import MapTransform
from monai.utils import ensure_tuple


def keys_of(step: Any) -> tuple[Hashable, ...]:
    """The keys that `step` says it works on. A user's `MapTransform` may have none, or have them in any form."""
    keys = getattr(step, "keys", None) if isinstance(step, MapTransform) else None
    return tuple(key for key in ensure_tuple(() if keys is None else keys) if isinstance(key, Hashable))


def step_name(step: Any) -> str:
    """The name of a function, or of the class of a transform."""
    return getattr(step, "__name__", type(step).__name__)


def with_missing_keys_allowed(step: Any) -> Any:
    """A shallow copy of the dictionary transform `step`, which can be given only some of its keys."""
    lenient = copy.copy(step)
    lenient.allow_missing_keys = True
    return lenient
