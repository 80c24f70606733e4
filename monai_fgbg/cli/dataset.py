"""The cases of a dataset, and the names of their files."""

from __future__ import annotations

import os
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from .._core.names import composed
from .._core.urls import is_url, without_secrets

_EXTENSION = re.compile(r"(\.(nii|hdr|img))?\.gz$|(\.ome)?\.[^.]+$", re.IGNORECASE)
_SCAN = re.compile(
    r"\.((nii|hdr|img)(\.gz)?|nrrd|nhdr|mh[ad]|dcm|npy|h5|hdf5|tiff?|svs|png|jpe?g|bmp|b2nd|zarr)$", re.I
)
_CHANNEL = re.compile(r"(.+)_(\d{4})")  # nnU-Net's case_0000, case_0001


class CaseFiles(NamedTuple):
    """The image and label files of one case, or the `problem` that keeps them from being paired."""

    images: tuple[Path, ...]
    labels: tuple[Path, ...]
    problem: str | None = None
    name: str = ""
    others: tuple[tuple[str, tuple[Path, ...]], ...] = ()  # each further key of its entry that names scans
    section: str = ""  # of its datalist

    @property
    def title(self) -> str:
        return self.name or short_name((self.images or self.labels)[0])

    def channel_numbers(self) -> set[int]:
        """The numbers in the names of its images, if those are the channels of one case."""
        names, numbers = zip(*map(case_and_channel, self.images)) if self.images else ((), ())
        are_channels = len(self.images) > 1 or any(stem(label) in names for label in self.labels)
        return set(numbers) if are_channels and len(set(names)) == 1 and None not in numbers else set()


class CaseList(NamedTuple):
    """The cases that a command works on. nnU-Net's also state their `channels` and `labels`, by number, and a label
    that is `ignored`. It has SimpleITK read them unless it names another reader.
    """

    cases: Sequence[CaseFiles]
    channels: dict[int, str] | None = None
    labels: dict[int, str] | None = None
    ignored: int | None = None
    is_read_by_itk: bool = False


def is_scan(path: Path) -> bool:
    """Whether the name of `path` ends as those of scans do."""
    return _SCAN.search(path.name) is not None


def stem(path: Path) -> str:
    """The name of `path` without the extensions of its format, such as ``.nii.gz``."""
    is_series = path.is_dir() and path.suffix.lower() != ".zarr"  # DICOM folders have dots in their names
    return composed(path.name if is_series else _EXTENSION.sub("", path.name))


def case_and_channel(path: Path) -> tuple[str, int | None]:
    """The case and the channel in a name of nnU-Net's, such as ``case_0001``. Other names have no channel."""
    found = _CHANNEL.fullmatch(name := stem(path))
    return (found[1], int(found[2])) if found else (name, None)


def name_of(path: Path) -> str:
    """`path` as it was given. A Path drops one of the two slashes of a URL."""
    return re.sub(r"^(\w\w+):[/\\]", r"\1://", os.fspath(path))


def short_name(path: Path) -> str:
    """The last part of `path`, for a title."""
    return Path(without_secrets(name_of(path))).name


def typed_path(name: str, root: Path) -> Path:
    """The path as written, or else as it was meant by someone who typed it, or saved it on Windows or macOS."""
    if is_url(name):
        return Path(name.strip())
    cleaned = name.strip().replace("\\", "/")
    spellings = (name, cleaned, composed(cleaned), unicodedata.normalize("NFD", cleaned))
    paths = [root / os.path.expanduser(text) for text in spellings]
    return next(filter(os.path.exists, paths), paths[1])
