"""A dataset in an HDF5 file."""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from ..._core.limits import require_loadable
from ..._core.optional import import_extra
from ...geometry.plan import Window
from ...rules.files import missing_source
from .hdf5_chunks import direct_reading
from .hdf5_tags import with_tags
from .hdf5_virtual import Source, missing_sources, sources_of, stored_sources
from .memory import open_array
from .reader import Opened, Reader, Stamp, bare_meta, errors_naming, require_level, require_unchanged, stamp_of

_NAMES_SHOWN = 20


def _h5py() -> Any:
    return import_extra("h5py", "hdf5", "Reading HDF5")


@dataclass(frozen=True, eq=False)
class Hdf5Reader(Reader):
    """Reads one `dataset` of an HDF5 file."""

    path: str
    stamp: Stamp
    dataset: str
    chunks: tuple[int, ...]

    kind = "hdf5"

    @property
    def grain(self) -> tuple[int, ...]:
        return self.chunks

    def read(self, window: Window) -> np.ndarray:
        with errors_naming(self.path):
            require_unchanged(self.path, self.stamp)
            if (read := _direct(self.path, self.stamp, self.dataset)) is not None:
                return np.asarray(read(window))
            sources = stored_sources(_file, self.path, self.stamp, self.dataset) or []
            _require_sources(self.path, self.dataset, sources, window)
            # Each chunk is used once, so a cache of one stays in the processor's.
            with _file(self.path, rdcc_nbytes=8 * math.prod(self.chunks)) as file:
                return file[self.dataset][window]


def _file(path: str, **options: Any) -> Any:
    """None stays open, since it would keep its lock against writers, and share its state with forked workers."""
    try:
        return _h5py().File(path, "r", **options)
    except BlockingIOError:  # another process is writing it
        raise
    except OSError:  # if the user has it open without locking, HDF5 opens it again only in that way
        return _h5py().File(path, "r", locking=False, **options)


def _require_sources(path: str, dataset: str, sources: list[Source], window: Window | None = None) -> None:
    missing_source(f"{dataset} in {path}", list(dict.fromkeys(missing_sources(_file, path, sources, window))))


@lru_cache(maxsize=1024)
def _direct(path: str, stamp: Stamp, dataset: str) -> Callable[[Window], Any] | None:
    with _file(path) as file:
        return direct_reading(file[dataset], path, stamp)


def open_hdf5(path: str, level: int, dataset: str | int | None) -> Opened:
    """Open a `dataset` of the HDF5 file at `path`."""
    with _file(path) as file:
        return open_hdf5_object(file, level, dataset)[0]


def open_hdf5_object(node: Any, level: int, dataset: str | int | None) -> tuple[Opened, str | None]:
    """A reader for an open dataset, group or file of h5py, and its path if it has one."""
    require_level(level, 1)
    node = _dataset_in(node, dataset)
    path = None if node.file.driver in ("core", "fileobj") else os.path.abspath(node.file.filename)
    reader: Reader
    if path is None:  # it cannot be opened again, and h5py's objects cannot be pickled
        require_loadable(node.shape, node.name)
        reader = open_array(node[...]).reader
    else:
        if node.file.mode != "r":
            node.file.flush()
        reader = Hdf5Reader(node.shape, path, stamp_of(os.stat(path)), node.name, node.chunks or (1,) * node.ndim)
    sources = [source for source in sources_of(node) if path or source.name != "."]
    _require_sources(path or node.file.filename, node.name, sources)
    return with_tags(Opened(reader, node.dtype, bare_meta()), node), path


def _dataset_in(node: Any, name: str | int | None) -> Any:
    kind = _h5py().Dataset
    if isinstance(node, kind):
        if name is not None:
            raise ValueError(f"it is a dataset itself, and holds no {name!r}")
        return node
    if name is not None and isinstance(found := node.get(str(name)), kind):
        return found
    names: list[str] = []
    node.visititems(lambda inner, item: names.append(inner) if isinstance(item, kind) else None)
    if name is None and len(names) == 1:
        return node[names[0]]
    problem = "it does not have exactly one dataset" if name is None else f"it has no dataset {name!r}"
    raise ValueError(f"{problem}; set dataset to one of {names[:_NAMES_SHOWN]}")
