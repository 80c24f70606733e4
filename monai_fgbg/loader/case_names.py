"""How errors and pictures name a case."""

from __future__ import annotations

import os
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from .._core.arrays import Array
from .._core.names import file_name
from ..geometry.grid import Grid
from ..volumes.sources import grid_of
from ..volumes.volume import Volume


class Origin(NamedTuple):
    """The first item of a patch's history: a `title` that fits above it, and the `grid` of its prepared case."""

    title: str
    grid: Grid | None


def described(cases: Sequence[object], positions: Sequence[int]) -> str:
    """The `positions`, each with the files of its case."""
    return " or ".join(f"{at} ({', '.join(_files(cases[at])) or 'in memory':.300})" for at in dict.fromkeys(positions))


def origin_of_patches(cases: Sequence[object], position: int, prepared: Mapping[Hashable, Any]) -> Origin:
    """What a picture needs of the case at `position`, of which the front has made the sample `prepared`."""
    arrays = (value for value in prepared.values() if isinstance(value, (Array, Volume)) and value.ndim in (3, 4))
    title = " ".join([f"case {position}", *map(os.path.basename, _files(cases[position])[:1])])
    return Origin(title, next((grid_of(array, "image") for array in arrays), None))


def _files(case: object) -> list[str]:
    values = list(case.values()) if isinstance(case, Mapping) else [case]
    flat = [item for value in values for item in (value if isinstance(value, list) else [value])]
    return [str(item) for item in flat if isinstance(item, (str, os.PathLike))] or [*filter(None, [file_name(*flat)])]
