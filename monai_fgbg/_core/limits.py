"""The limits of docs/limits.md. They lie far above real use, so that a wrong header or argument fails at once."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from typing import Any

MAX_SAMPLES = MAX_CLASSES = 10**7
MAX_PADDED_VOXELS = 2**32
MAX_LOADED_VOXELS = 2**34
MAX_SCANNED_VOXELS = 2**40
MAX_JSON_DEPTH = 200
MAX_SIGMA = 1_000
MAX_HOLES = MAX_CONTROL_POINTS = 100_000
MAX_DEGREE = 50

TOO_DEEP = f"its JSON is nested past the limit of {MAX_JSON_DEPTH} levels"


def require_paddable(size: Sequence[int]) -> None:
    """Raise a ValueError if a padded patch of `size` would be past the limit."""
    if math.prod(size) > MAX_PADDED_VOXELS:
        raise ValueError(f"A padded patch of size {tuple(size)} is past the limit of {MAX_PADDED_VOXELS:,} voxels.")


def within_patch_limit(size: tuple[int, ...], argument: str) -> tuple[int, ...]:
    """`size`, which a step is about to give its result because of its `argument`."""
    if math.prod(size) > MAX_PADDED_VOXELS:
        raise ValueError(f"{argument} gives the size {size}, which is past the limit of {MAX_PADDED_VOXELS:,} voxels.")
    return size


def require_loadable(shape: Sequence[int], what: Any) -> None:
    """Raise a ValueError if an array of `shape` is too large to be loaded whole. `what` names the data in the error."""
    if math.prod(shape) > MAX_LOADED_VOXELS:
        raise ValueError(
            f"Loading the shape {tuple(shape)} of {what} is past the limit of {MAX_LOADED_VOXELS:,} voxels at once. "
            "Cut patches from it, or take a coarser level."
        )


def require_scannable(shape: Sequence[int], what: Any) -> None:
    """Raise a ValueError if `shape` has too many voxels to scan. `what` names the data in it."""
    if math.prod(shape) > MAX_SCANNED_VOXELS:
        raise ValueError(
            f"Scanning the shape {tuple(shape)} of {what} is past the limit of {MAX_SCANNED_VOXELS:,} voxels. "
            "Use a coarse mask, or a coarser level."
        )


def require_shallow(value: Any, problem: str = TOO_DEEP) -> Any:
    """`value`, a tree of lists and dictionaries, once it is known that recursion can walk it."""
    level = [value]
    for _ in range(MAX_JSON_DEPTH):
        nodes = (node.values() if type(node) is dict else node for node in level if type(node) in (dict, list))
        if not (level := [item for node in nodes for item in node if type(item) in (dict, list)]):
            return value
    raise ValueError(problem)


def parsed_json(text: str | bytes) -> Any:
    """The value of the JSON `text`. One that is nested too deeply raises a ValueError."""
    try:
        return require_shallow(json.loads(text))
    except RecursionError:
        raise ValueError(TOO_DEEP) from None
