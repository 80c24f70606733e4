"""One reader per format, and the table that picks one for a file."""

from __future__ import annotations

import errno
import os
from collections.abc import Callable
from typing import NamedTuple

from . import blosc as _blosc  # noqa: F401  (registers the reader of compressed cache entries)
from .mapped import open_npy
from .nifti import SUFFIXES, open_nifti
from .reader import Opened, errors_naming
from .zarr import open_zarr


class Format(NamedTuple):
    name: str
    matches: Callable[[str], bool]
    open: Callable[..., Opened]
    has_levels: bool = False


def _ends_with(*suffixes: str) -> Callable[[str], bool]:
    return lambda path: path.lower().endswith(suffixes)


FORMATS = (
    Format("Zarr", os.path.isdir, open_zarr, has_levels=True),
    Format(".npy", _ends_with(".npy"), open_npy),
    Format("NIfTI", _ends_with(*SUFFIXES), open_nifti),
)


def open_file(name: str, level: int) -> Opened:
    path = os.path.abspath(name)
    if not os.path.exists(path):
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), name)
    with errors_naming(path):
        chosen = next((each for each in FORMATS if each.matches(path)), None)
        if chosen is None:
            known = ", ".join(each.name for each in FORMATS)
            raise ValueError(f"a Volume reads {known}; for other formats use LoadImaged in a PatchCacheDataset")
        if level and not chosen.has_levels:
            raise ValueError(f"it has no level {level}; {chosen.name} has no levels")
        return chosen.open(path, level) if chosen.has_levels else chosen.open(path)
