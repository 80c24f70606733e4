"""Reading the files of a case, with errors of one line."""

from __future__ import annotations

import gzip
import os
from collections.abc import Sequence
from pathlib import Path

import nibabel
from monai.data import MetaTensor
from monai.transforms import LoadImage

from ..geometry.grid import TOLERANCE_IN_VOXELS, displacement
from ..volumes.formats.nifti import SUFFIXES
from ..volumes.sources import affine_of


def one_line(message: object) -> str:
    return " ".join(str(message).split()) or type(message).__name__


def load(paths: Sequence[Path]) -> MetaTensor:
    """One file, or several as channels: channel-first, in the dtype that it is stored in."""
    for path in paths:
        if not path.exists():
            raise FileNotFoundError(f"{path} does not exist.")
    names = [os.fspath(path) for path in paths]
    nifti = all(name.lower().endswith(SUFFIXES) for name in names)
    try:
        for name in names:
            if name.lower().endswith(".gz"):
                _verify_gzip(name)
        with nibabel.imageglobals.LoggingOutputSuppressor():
            reader = "NibabelReader" if nifti else "PILReader" if names[0].lower().endswith((".tif", ".tiff")) else None
            return LoadImage(reader, dtype=None, ensure_channel_first=True)(names)
    except Exception as error:
        raise OSError(f"Cannot read {', '.join(names)}: {_reason(error)}") from error


def grid_mismatch(image: MetaTensor, label: MetaTensor) -> str | None:
    """How the grids of `image` and `label` differ, if they do."""
    shape = tuple(label.shape[1:])
    if tuple(image.shape[1:]) != shape:
        return f"the image has shape {tuple(image.shape[1:])} but the label {shape}"
    distance = displacement(affine_of(image), affine_of(label), shape)
    if distance > TOLERANCE_IN_VOXELS:
        return f"the affines of image and label differ by up to {distance:.3g} voxels"
    return None


def _verify_gzip(name: str) -> None:
    """nibabel stops at the last voxel, before the checksum that would show damage."""
    with gzip.open(name) as file:
        while file.read(1 << 22):
            pass


def _reason(error: Exception) -> str:
    """MONAI's message lists every reader that it tried, with tracebacks; the last line has the cause."""
    lines = [line for line in str(error).splitlines() if line.strip()]
    if "cannot find a suitable reader" not in str(error):
        return one_line(error)
    return one_line(lines[-1]) if "Traceback" in str(error) else "no installed MONAI reader takes this format"
