"""Opening the files of a case, with errors of one line."""

from __future__ import annotations

import argparse
import gzip
import importlib.util
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from monai.data import PILReader
from monai.transforms import LoadImage
from monai.utils import MetaKeys

from ..geometry.grid import TOLERANCE_IN_VOXELS, displacement
from ..volumes.formats import format_of, is_picture
from ..volumes.formats.gzipped import read_to_the_end
from ..volumes.opening import check_options
from ..volumes.sources import affine_of, header_of
from ..volumes.volume import Volume

Options = dict[str, Any]

_FLAGS: dict[str, tuple[type, str]] = {
    "level": (int, "the level of a pyramid"),
    "time": (int, "the time point"),
    "dataset": (str, "the array in an HDF5 file, or the image in a TIFF of several"),
    "axes": (str, "the stored axes, such as ZYXC, where a file does not name them"),
}
_READERS = {".nrrd": "pynrrd", ".nhdr": "pynrrd", ".dcm": "pydicom", ".mha": "itk", ".mhd": "itk", ".png": "pillow"}
_MODULES = {"pynrrd": "nrrd", "pillow": "PIL"}


def one_line(message: object) -> str:
    return " ".join(str(message).split()) or type(message).__name__


def add_file_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("files", "Each takes one value for image and label, or one for each; - is none.")
    for name, (_, meaning) in _FLAGS.items():
        group.add_argument(f"--{name}", nargs="+", help=meaning)


def file_options(arguments: argparse.Namespace) -> tuple[Options, Options]:
    """The arguments of `Volume` for the image, and for the label."""
    options: tuple[Options, Options] = ({}, {})
    for name, (kind, _) in _FLAGS.items():
        given = getattr(arguments, name) or ["-"]
        if len(given) > 2 or not all(text == "-" or kind is str or text.isdecimal() for text in given):
            raise ValueError(f"--{name} takes one or two {'names' if kind is str else 'whole numbers'}, got {given}.")
        for own, text in zip(options, given * 2):
            own.update({} if text == "-" else {name: kind(text)})
    for own in options:
        check_options(None, None, own.get("axes"), 0, None)
    return options


def checked_size(size: Sequence[int] | None) -> None:
    if size and min(size) < 1:
        raise ValueError(f"--size must be positive, got {size}.")


def open_files(paths: Sequence[Path], options: Options, partners: Sequence[Path]) -> Volume:
    """One file, or several as channels, in the dtype that it is stored in. `partners` are the rest of its case."""
    names = [os.fspath(path) for path in paths]
    if missing := [name for name in names if not os.path.exists(name)]:
        raise FileNotFoundError(f"{missing[0]} does not exist.")
    with nibabel.imageglobals.LoggingOutputSuppressor():
        if all(map(format_of, names)):
            volume = Volume(names, dtype=None, **options)
            return volume if volume._reader.seekable else Volume(volume.load())  # gzip is inflated only once
        if options:
            raise ValueError(
                f"--{next(iter(options))} does not apply to {names[0]}, which one of MONAI's readers reads."
            )
        # MONAI puts the columns of a picture first, which would transpose it against a TIFF.
        kinds = [format_of(os.fspath(partner)) for partner in partners]
        return _read_by_monai(names, rows_first=any(kind and kind.name != "NIfTI" for kind in kinds))


def _read_by_monai(names: list[str], rows_first: bool) -> Volume:
    try:
        for name in names:
            if name.lower().endswith(".gz"):
                _verify_gzip(name)
        reader = PILReader(reverse_indexing=not rows_first) if all(map(is_picture, names)) else None
        return Volume(LoadImage(reader, dtype=None, ensure_channel_first=True)(names))
    except Exception as error:
        raise OSError(f"Cannot read {', '.join(names)}: {_reason(error, names[0])}") from error


def grid_mismatch(image: Volume, label: Volume) -> str | None:
    """How the grids of `image` and `label` differ, if they do."""
    shape = label.shape[1:]
    if image.shape[1:] != shape:
        return f"the image has shape {image.shape[1:]} but the label {shape}"
    if not (_is_placed(image) and _is_placed(label)):
        return None
    distance = displacement(affine_of(header_of(image)), affine_of(header_of(label)), shape)
    if distance > TOLERANCE_IN_VOXELS:
        return f"the affines of image and label differ by up to {distance:.3g} voxels"
    return None


def placed_alike(volumes: dict[Any, Volume]) -> dict[Any, Volume]:
    """Those of `volumes` whose files state no voxel size get that of another, so that their patches overlay."""
    model = next(filter(_is_placed, volumes.values()), None)
    if model is None:
        return volumes
    return {key: own if _is_placed(own) else own._with_affine(model.affine) for key, own in volumes.items()}


def _is_placed(volume: Volume) -> bool:
    """Many masks are saved with no voxel size, beside an image that has one."""
    header = header_of(volume)
    return MetaKeys.ORIGINAL_AFFINE in header.meta or not np.array_equal(header.affine, np.eye(len(header.affine)))


def _verify_gzip(name: str) -> None:
    """nibabel stops at the last voxel, before the checksum that would show damage."""
    with gzip.open(name) as file:
        read_to_the_end(file)


def _reason(error: Exception, name: str) -> str:
    """MONAI's message lists every reader that it tried, with tracebacks; the last line has the cause."""
    package = "pydicom" if os.path.isdir(name) else _READERS.get(Path(name).suffix.lower())
    if package and importlib.util.find_spec(_MODULES.get(package, package)) is None:
        return f"MONAI reads this format with {package}, which is not installed"
    if "cannot find a suitable reader" not in str(error):
        return one_line(error)
    lines = [line for line in str(error).splitlines() if line.strip()]
    return one_line(lines[-1]) if "Traceback" in str(error) else "no installed MONAI reader takes this format"
