"""The sources of a virtual HDF5 dataset. HDF5 reads one that it cannot find as the fill value, and says nothing."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

from ...geometry.plan import Window
from .reader import Stamp, stamp_of

MAX_DEPTH = 8  # a virtual dataset may be its own source


class Source(NamedTuple):
    """The `dataset` in the file `name` fills a box from `first` to `last`."""

    name: str
    dataset: str
    first: tuple[int, ...]
    last: tuple[int, ...]


def sources_of(dataset: Any) -> list[Source]:
    """It leaves out those that are named by a pattern, since the dataset ends where they do."""
    sources = []
    for space, name, inner, _ in dataset.virtual_sources() if dataset.is_virtual else ():
        if "%b" not in name + inner:
            bounds = (0,) * dataset.ndim, dataset.shape
            with suppress(RuntimeError, ValueError):  # an unlimited selection has none
                bounds = space.get_select_bounds() or bounds
            sources.append(Source(name.replace("%%", "%"), inner.replace("%%", "%"), *bounds))
    return sources


def missing_sources(
    open_file: Callable[[str], Any], path: str, sources: list[Source], window: Window | None = None, depth: int = 0
) -> Iterator[str]:
    """The names of those `sources` of a dataset in the file `path` that `window` needs, and that are not there."""
    for source in sources:
        if window and any(axis.stop <= a or axis.start > b for axis, a, b in zip(window, source.first, source.last)):
            continue
        found = next(filter(os.path.isfile, _places(source.name, path)), None)
        inner = found and stored_sources(open_file, found, stamp_of(os.stat(found)), source.dataset)
        if found is None or not isinstance(inner, list) or depth > MAX_DEPTH:
            yield f"{source.dataset} in {path if source.name == '.' else source.name}"
        else:
            yield from missing_sources(open_file, found, inner, None, depth + 1)


@lru_cache(maxsize=4096)
def stored_sources(open_file: Callable[[str], Any], path: str, stamp: Stamp, dataset: str) -> list[Source] | None:
    """The sources of a `dataset` in the file at `path`, or None if it cannot be opened."""
    try:
        with open_file(path) as file:
            return sources_of(file[dataset])
    except (AttributeError, KeyError, OSError):
        return None


def _places(name: str, path: str) -> list[str]:
    """Where HDF5 looks for the source `name` of a dataset in the file `path`, in order."""
    if name == ".":
        return [path]
    folder, relative = os.path.dirname(path), os.path.basename(name) if os.path.isabs(name) else name
    prefixes = os.environ.get("HDF5_VDS_PREFIX", "").replace("${ORIGIN}", folder).split(os.pathsep)
    folders = [*filter(None, prefixes), folder, os.getcwd(), os.path.dirname(os.path.realpath(path))]
    return [name] * os.path.isabs(name) + [os.path.join(each, relative) for each in folders]
