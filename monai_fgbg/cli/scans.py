"""Opening the files of a case, with errors of one line."""

from __future__ import annotations

import importlib.util
import os
import re
from collections.abc import Sequence
from pathlib import Path

import nibabel
from monai.data import PILReader
from monai.transforms import LoadImage

from .._core.urls import is_url, without_secrets
from ..rules.rule import RefusedError
from ..transforms.checked_loading import checked
from ..volumes.formats import format_of, is_picture
from ..volumes.volume import Volume
from .dataset import name_of
from .flags import Options

_READERS = {".nrrd": "pynrrd", ".nhdr": "pynrrd", ".dcm": "pydicom", ".mha": "itk", ".mhd": "itk", ".png": "pillow"}
_MODULES = {"pynrrd": "nrrd", "pillow": "PIL"}


ONE_LINE_ERRORS = ImportError, MemoryError, OSError, ValueError  # a command reports these without a traceback


def one_line(message: object) -> str:
    """The text of an error or a warning on a single line, with the flag for the argument `allow`."""
    text = " ".join(without_secrets(message).split())
    return re.sub(r'pass allow="([\w-]+)"', r"add --allow \1", text) or type(message).__name__


def open_files(paths: Sequence[Path], options: Options, partners: Sequence[Path]) -> Volume:
    """One file, or several as channels, in the dtype that it is stored in. `partners` are the rest of its case."""
    names = list(map(name_of, paths))
    if missing := [name for name in names if not (is_url(name) or os.path.exists(name))]:
        raise FileNotFoundError(f"{missing[0]} does not exist.")
    with nibabel.imageglobals.LoggingOutputSuppressor():
        if all(map(format_of, names)):
            volume = Volume(names, dtype=None, **options)
            return volume if volume._reader.seekable else Volume(volume.load())  # gzip is inflated only once
        if options:
            raise ValueError(
                f"--{next(iter(options))} does not apply to {names[0]}, which one of MONAI's readers reads."
            )
        return _read_by_monai(names, is_read_rows_first(paths, partners))


def is_read_rows_first(paths: Sequence[Path], partners: Sequence[Path]) -> bool:
    """Whether `paths` are pictures which MONAI, by putting their columns first, would transpose against `partners`."""
    kinds = [format_of(name_of(partner)) for partner in partners]
    return all(is_picture(name_of(path)) for path in paths) and any(kind and kind.name != "NIfTI" for kind in kinds)


def _read_by_monai(names: list[str], rows_first: bool) -> Volume:
    try:
        reader = PILReader(reverse_indexing=not rows_first) if all(map(is_picture, names)) else None
        return Volume(checked(LoadImage(reader, dtype=None, ensure_channel_first=True))(names))
    except RefusedError:
        raise
    except Exception as error:
        raise OSError(f"Cannot read {', '.join(names)}: {_reason(error, names[0])}") from error


def _reason(error: Exception, name: str) -> str:
    """MONAI's message lists every reader that it tried, with tracebacks; the last line has the cause."""
    package = "pydicom" if os.path.isdir(name) else _READERS.get(Path(name).suffix.lower())
    if package and importlib.util.find_spec(_MODULES.get(package, package)) is None:
        return f"MONAI reads this format with {package}, which is not installed"
    if "cannot find a suitable reader" not in str(error):
        return one_line(error)
    lines = [line for line in str(error).splitlines() if line.strip()]
    return one_line(lines[-1]) if "Traceback" in str(error) else "no installed MONAI reader takes this format"
