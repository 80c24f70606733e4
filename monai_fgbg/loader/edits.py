"""Noticing that a user has changed a step between two passes, as in a schedule for its `prob`."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from numbers import Number

import numpy as np
from monai.transforms import Compose, Transform

from ..chains.generators import reachable
from ..chains.splitting import is_cacheable, leaves

_LONGEST = 64


def settings_of(chain: object) -> list[object]:
    """What the steps after the cached front are set to. It is cheap, and equal for as long as nobody edits them."""
    steps = [leaf for step in (chain if isinstance(chain, Sequence) else [chain]) for leaf in leaves(step)]
    rest = list(itertools.dropwhile(is_cacheable, steps))
    parts = [part for part in reachable(rest) if isinstance(part, (Transform, Compose))]
    own = [[(name, _plainly(value)) for name, value in vars(part).items() if name != "_tracing"] for part in parts]
    return [[id(step) for step in steps], own]


def _plainly(value: object) -> object:
    if isinstance(value, (np.ndarray, np.generic)) and value.size <= _LONGEST:
        return value.tobytes()
    if isinstance(value, (list, tuple)) and len(value) <= _LONGEST:
        return list(map(_plainly, value))
    if isinstance(value, (Number, str)):
        return value
    return None if isinstance(value, np.random.RandomState) else id(value)
