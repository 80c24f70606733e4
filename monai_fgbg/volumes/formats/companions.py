"""The further files that a reader opens when it is given one name."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator

_COMPANIONS = {".hdr": (".img",), ".img": (".hdr",), ".mhd": (".raw", ".zraw"), ".nhdr": (".raw", ".raw.gz")}


def with_companions(path: str) -> Iterator[str]:
    """`path`, and the names that the other half of a pair of header and voxels may have. They need not exist."""
    yield path
    unpacked, packed = (path[:-3], path[-3:]) if path.lower().endswith(".gz") else (path, "")
    stem, suffix = os.path.splitext(unpacked)
    for companion in _COMPANIONS.get(suffix.lower(), ()):
        yield from dict.fromkeys(stem + spelled + packed for spelled in (companion, companion.upper()))


def files_in(folder: str) -> list[tuple[str, str]]:
    """The relative name and the path of each file below `folder`, in order."""
    files = (os.path.join(parent, name) for parent, _, names in os.walk(folder) for name in names)
    return sorted((os.path.relpath(file, folder), file) for file in files if os.path.isfile(file))


def files_behind(names: Iterable[str]) -> Iterator[str]:
    """Each of `names`, with its companions or the files in it."""
    for name in names:
        yield from with_companions(name)
        yield from (file for _, file in files_in(name))
