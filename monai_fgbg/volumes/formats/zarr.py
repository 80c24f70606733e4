"""Zarr 2 and 3 arrays and OME-Zarr pyramids: in a folder, at a URL, or already open."""

from __future__ import annotations

import importlib
import itertools
import os
import pickle
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np
from packaging.version import Version

from ..._core.limits import parsed_json, require_loadable
from ..._core.optional import import_extra
from ..._core.urls import below, is_url, without_secrets
from ...geometry.plan import Window
from .blosc import blosc1_length
from .ome_zarr import level_of
from .reader import Opened, Reader, Stamp, bare_meta, errors_naming, require_level, require_unchanged, stamp_of

METADATA_FILES = ("zarr.json", ".zarray", ".zgroup")
_BLOSC = ("blosc", "numcodecs.blosc")
# Early writers of OME-Zarr 0.2 did this, and Zarr would read every chunk as missing.
_UNSTATED_FOLDERS = 'its chunks lie in folders, but its .zarray does not say so; add "dimension_separator": "/" there'


def is_zarr(path: str) -> bool:
    """Whether `path` is a URL, or a folder with Zarr's metadata."""
    return is_url(path) or any(os.path.isfile(os.path.join(path, name)) for name in METADATA_FILES)


def _open(path: str) -> Any:
    zarr = import_extra("zarr", "zarr", "Reading Zarr")
    if not is_url(path):
        return zarr.open(path, mode="r")
    if Version(zarr.__version__).major < 3:  # it reads a failed request as an empty chunk
        raise ImportError("Reading Zarr from a URL needs zarr 3, and so Python 3.11.")
    import_extra("fsspec", "remote", "Reading Zarr from a URL")
    try:
        node = zarr.open(importlib.import_module(".remote", __package__).store_at(path), mode="r")
    except FileNotFoundError as error:
        raise ValueError("there is no Zarr metadata there, and only Zarr is read from a URL") from error
    node.store.holds_blosc = hasattr(node, "shape") and _last_codec(node.metadata.to_dict()) in _BLOSC
    return node


@lru_cache(maxsize=256)
def _array(path: str, stamp: Any, process: int) -> Any:
    """The opened array. `stamp` and `process` only key the cache: nothing opened before a fork is reused."""
    return _open(path)


def _metadata_file(path: str) -> str:
    version3 = os.path.join(path, "zarr.json")
    return version3 if os.path.exists(version3) else os.path.join(path, ".zarray")


@dataclass(frozen=True, eq=False)
class ZarrReader(Reader):
    """Reads a Zarr array in a local folder."""

    path: str
    stamp: Stamp
    chunks: tuple[int, ...]
    blosc_names: str | None  # a format string for the chunk files, if each is one Blosc buffer

    kind = "zarr"
    stamped_file = staticmethod(_metadata_file)

    @property
    def grain(self) -> tuple[int, ...]:
        return self.chunks

    def read(self, window: Window) -> np.ndarray:
        with errors_naming(self.path):
            # Zarr reads a missing chunk as the fill value, so a deleted array would come back blank.
            require_unchanged(_metadata_file(self.path), self.stamp)
            if self.blosc_names:
                touched = (range(axis.start // n, -(-axis.stop // n)) for axis, n in zip(window, self.chunks))
                for chunk in itertools.product(*touched):
                    _require_whole_blosc(os.path.join(self.path, self.blosc_names.format(*chunk)))
            return _array(self.path, self.stamp, os.getpid())[window]


@dataclass(frozen=True, eq=False)
class RemoteZarrReader(Reader):
    """Reads a Zarr array at a URL."""

    url: str = field(repr=False)
    chunks: tuple[int, ...]
    description: str  # of the array as it was opened

    kind = "zarr url"

    @property
    def grain(self) -> tuple[int, ...]:
        return self.chunks

    def read(self, window: Window) -> np.ndarray:
        with errors_naming(self.url):
            array = self._unchanged(_array(self.url, self.description, os.getpid()))
            misses = array.store.misses
            values = array[window]
            if array.store.misses != misses:  # empty chunks, unless the whole array is gone
                self._unchanged(_open(self.url))
        return values

    def _unchanged(self, array: Any) -> Any:
        if _description(array) != self.description:
            raise OSError(f"{without_secrets(self.url)} was replaced after it was opened. Open it again.")
        return array


def _description(array: Any) -> str:
    return f"{array.shape} {array.chunks} {array.dtype}"


@dataclass(frozen=True, eq=False)
class OpenZarrReader(Reader):
    """An array in any other store, such as memory or a zip file. It is pickled with that store."""

    array: Any
    copies: dict[int, Any] = field(default_factory=dict)  # by process

    kind = "zarr object"

    @property
    def grain(self) -> tuple[int, ...]:
        return tuple(self.array.chunks)

    def read(self, window: Window) -> np.ndarray:
        with errors_naming(repr(self.array)):
            if (process := os.getpid()) not in self.copies:
                # A forked worker must not share file positions or connections. Reopening a writable zip empties it.
                reopens = self.copies and getattr(self.array, "read_only", False)
                self.copies[process] = pickle.loads(pickle.dumps(self.array)) if reopens else self.array
            return self.copies[process][window]

    def state(self) -> dict[str, Any]:
        return {**super().state(), "copies": {}}


def _require_whole_blosc(path: str) -> None:
    with suppress(FileNotFoundError), open(path, "rb", buffering=0) as file:
        if os.fstat(file.fileno()).st_size < blosc1_length(file.read(16)):
            raise OSError(f"{path} is truncated.")


def _last_codec(metadata: dict[str, Any]) -> str | None:
    if metadata["zarr_format"] == 2:
        return (metadata["compressor"] or {}).get("id")
    return metadata["codecs"][-1]["name"]


def _blosc_names(metadata_file: str) -> str | None:
    with open(metadata_file, "rb") as file:
        metadata = parsed_json(file.read())
    fields = ["{}"] * len(metadata["shape"])
    if metadata["zarr_format"] == 2:
        separator = metadata.get("dimension_separator") or "."
        with os.scandir(os.path.dirname(metadata_file)) as entries:
            if separator == "." and any(
                entry.is_dir() and entry.name.isdecimal() for entry in itertools.islice(entries, 9)
            ):
                raise ValueError(_UNSTATED_FOLDERS)
    else:
        encoding = metadata["chunk_key_encoding"]
        prefixed = encoding["name"] == "default"
        separator = encoding.get("configuration", {}).get("separator", "/" if prefixed else ".")
        fields = ["c"] * prefixed + fields
    return separator.join(fields) if _last_codec(metadata) in _BLOSC else None


def open_zarr(path: str, level: int, dataset: str | int | None) -> Opened:
    """Open a Zarr array, or this `level` of an OME-Zarr group, in a folder or at a URL."""
    path = below(path, "" if dataset is None else dataset)
    return _opened(_open(path), path, level)


def open_zarr_object(node: Any, level: int, dataset: str | int | None) -> tuple[Opened, str | None]:
    """A reader for an open Zarr array or group, and its folder if it has one."""
    node = node if dataset is None else node[str(dataset)]
    is_local = type(node.store).__name__ in ("LocalStore", "DirectoryStore", "NestedDirectoryStore")
    if not is_local:
        return _opened(node, None, level), None
    path = os.path.abspath(os.path.join(getattr(node.store, "root", None) or node.store.path, node.path))
    return _opened(node, path, level), path


def _opened(node: Any, path: str | None, level: int) -> Opened:
    axes = calibration = None
    if hasattr(node, "shape"):
        require_level(level, 1)
    else:
        found = level_of(dict(node.attrs), level)
        path = path and below(path, found.path)
        node = _open(path) if path else node[found.path]
        if not hasattr(node, "shape"):
            raise ValueError(f"its level {level}, at {found.path!r}, is not an array")
        if found.version == 2 and path and is_url(path) and getattr(node.metadata, "dimension_separator", "") == ".":
            raise ValueError(_UNSTATED_FOLDERS)
        axes, calibration = found.axes_of(node.shape), found.calibration
    shape, chunks = tuple(node.shape), tuple(node.chunks)
    require_loadable(chunks, "a chunk")
    reader: Reader
    if path is None:
        reader = OpenZarrReader(shape, node, {os.getpid(): node})
    elif is_url(path):
        reader = RemoteZarrReader(shape, path, chunks, _description(node))
    else:
        metadata = _metadata_file(path)
        reader = ZarrReader(shape, path, stamp_of(os.stat(metadata)), chunks, _blosc_names(metadata))
    return Opened(reader, node.dtype, bare_meta(), axes=axes, calibration=calibration)
