"""One reader per format, and the table that picks one for a file.

Begin at `FORMATS` below, and at `reader`. A *reader* gives windows of one stored array and holds no open file. Its
*stamp* tells whether the file has changed since, and its *grain* is the shape in which reading is cheapest.
"""

from __future__ import annotations

import errno
import os
from collections.abc import Callable
from typing import Any, NamedTuple

from ..._core.urls import is_url
from . import nifti, tiff
from .blosc import open_b2nd
from .hdf5 import open_hdf5, open_hdf5_object
from .mapped import open_npy
from .reader import Opened, errors_naming, require_level, require_numeric
from .zarr import is_zarr, open_zarr, open_zarr_object


class Format(NamedTuple):
    """One row of the table of formats: how to tell a file of it, and how to open one."""

    name: str
    matches: Callable[[str], bool]
    open: Callable[..., Opened]
    has_parts: bool = False  # if so, `open` also takes the level and the dataset


def _ends_with(*suffixes: str) -> Callable[[str], bool]:
    return lambda path: path.lower().endswith(suffixes) and not os.path.isdir(path)


def _begins(matches: Callable[[bytes], bool]) -> Callable[[str], bool]:
    def looks_so(path: str) -> bool:
        if not os.path.isfile(path) or path.lower().endswith(".mnc"):  # that HDF5 has its geometry in its own way
            return False
        with open(path, "rb") as file:
            return matches(file.read(132))

    return looks_so


is_picture = _ends_with(".png", ".jpg", ".jpeg", ".bmp")

FORMATS = (
    Format("Zarr", is_zarr, open_zarr, has_parts=True),
    Format(".npy", _ends_with(".npy"), open_npy),
    Format("NIfTI", _ends_with(*nifti.SUFFIXES), nifti.open_nifti),
    Format("TIFF", _ends_with(*tiff.SUFFIXES), tiff.open_tiff, has_parts=True),
    Format("HDF5", _ends_with(".h5", ".hdf5", ".hdf", ".he5"), open_hdf5, has_parts=True),
    Format(".b2nd", _ends_with(".b2nd"), open_b2nd),
)
_BY_CONTENT = (  # for the suffixes of scanners and microscopes, such as .qptiff
    Format("TIFF", _begins(tiff.begins_as_tiff), tiff.open_tiff, has_parts=True),
    Format("HDF5", _begins(lambda start: start.startswith(b"\x89HDF\r\n")), open_hdf5, has_parts=True),
)
OBJECTS = {"h5py": open_hdf5_object, "zarr": open_zarr_object}  # by the package of what the user has opened


def format_of(path: str) -> Format | None:
    """The format of the file at `path`, by its name or else its first bytes. None if we have no reader for it."""
    return next((each for each in (*FORMATS, *_BY_CONTENT) if each.matches(path)), None)


def open_file(name: str, level: int, dataset: str | int | None) -> Opened:
    """Open the file, folder or URL `name` with the reader of its format."""
    path = name if is_url(name) else os.path.abspath(name)
    if not (is_url(path) or os.path.exists(path)):
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), name)
    with errors_naming(path):
        if (chosen := format_of(path)) is None:
            raise ValueError(_no_format(path))
        if chosen.has_parts:
            return _checked(chosen.open(path, level, dataset))
        require_level(level, 1)
        if dataset is not None:
            raise ValueError(f"it has no dataset {dataset!r}; a {chosen.name} file holds one array")
        return _checked(chosen.open(path))


def is_open_object(source: Any) -> bool:
    """Whether `source` is an open array, group or file of a library whose format we read."""
    return type(source).__module__.partition(".")[0] in OBJECTS


def open_object(source: Any, level: int, dataset: str | int | None) -> tuple[Opened, str | None]:
    """A reader for an open array, group or file, and the path behind it if there is one."""
    with errors_naming(repr(source)):
        opened, path = OBJECTS[type(source).__module__.partition(".")[0]](source, level, dataset)
        return _checked(opened), path


def _checked(opened: Opened) -> Opened:
    require_numeric(opened.dtype)
    return opened


def _no_format(path: str) -> str:
    if os.path.isdir(path):
        return "it is a folder with no Zarr metadata; load a DICOM series with LoadImaged, in a PatchLoader"
    advice = ", with reverse_indexing=False to have rows first as in TIFF" if is_picture(path) else ""
    return f"a Volume reads {', '.join(each.name for each in FORMATS)}; load other formats with LoadImaged{advice}"
