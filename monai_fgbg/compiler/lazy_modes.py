"""MONAI's lazy mode ignores the `mode` of a step, and blends a label unless the chain's `overrides` say otherwise."""

from __future__ import annotations

import copy
from collections.abc import Collection, Hashable
from typing import Any

from monai.transforms import Compose

from ..rules.labels import is_nearest, stated_mode
from ..transforms.compose import runs_in_order
from .checks import links_of

NEAREST_KEPT = "it keeps to mode='nearest', which MONAI's lazy mode would ignore"


def with_nearest_kept(chain: Compose, in_place: bool = False) -> tuple[Compose, tuple[str, ...]]:
    """A chain whose `overrides` have nearest neighbor for each key for which all lazy steps ask for that.

    It has the steps of `chain`, and is `chain` itself if there is no such key. The names of those steps come with it.
    """
    lazy = [link for link in links_of(chain, None) if link.overrides is not None]
    asked = [(key, link, mode) for link in lazy for key in link.keys if (mode := stated_mode(link, key)) is not None]
    keys = {key for key, link, _ in asked if "mode" not in _of_key(link.overrides, key)}
    keys -= {key for key, _, mode in asked if not is_nearest(mode)}
    names = tuple(dict.fromkeys(str(link) for key, link, _ in asked if key in keys))
    return _with_overrides(chain, keys, in_place) if keys else chain, names


def _of_key(overrides: Any, key: Hashable) -> Any:
    return (overrides or {}) if key is None else (overrides or {}).get(key, {})


def _with_overrides(chain: Compose, keys: Collection[Hashable], in_place: bool) -> Compose:
    """Any chain inside `chain` may apply what is pending. A copy of one that draws would miss the user's seeds."""
    changed = chain if in_place else copy.copy(chain)
    changed.transforms = tuple(
        _with_overrides(step, keys, in_place)
        if runs_in_order(step) or (in_place and isinstance(step, Compose))
        else step
        for step in chain.transforms
    )
    for key in keys:
        given = {"mode": "nearest", **_of_key(chain.overrides, key)}
        changed.overrides = {**(changed.overrides or {}), **(given if key is None else {key: given})}
    return changed
