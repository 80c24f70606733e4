"""How errors and pictures name a case."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence

from .._core.names import file_name


def described(cases: Sequence[object], positions: Sequence[int]) -> str:
    """The `positions`, each with the files of its case."""
    return " or ".join(f"{at} ({', '.join(_files(cases[at])) or 'in memory':.300})" for at in dict.fromkeys(positions))


def title(cases: Sequence[object], position: int) -> str:
    """A few words that fit above a patch."""
    return " ".join([f"case {position}", *map(os.path.basename, _files(cases[position])[:1])])


def _files(case: object) -> list[str]:
    values = list(case.values()) if isinstance(case, Mapping) else [case]
    flat = [item for value in values for item in (value if isinstance(value, list) else [value])]
    return [str(item) for item in flat if isinstance(item, (str, os.PathLike))] or [*filter(None, [file_name(*flat)])]
