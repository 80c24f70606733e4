"""Reading a patch cache entry."""

from __future__ import annotations

import os
from collections.abc import Collection, Hashable
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from .._core.arrays import torch_dtype
from .._core.codec import Decoder, named_dtype
from .._core.sample_object import from_state
from ..index.dense import GRID_ATTRIBUTE, MappedIndices
from ..index.region_index import RegionIndex
from ..index.voxel_index import VoxelIndex
from ..volumes.formats.blosc import BloscReader
from ..volumes.formats.mapped import MAX_OPEN_FILES, MappedReader, mapped_file
from ..volumes.formats.reader import Reader, Stamp, stamp_of
from ..volumes.volume import Volume, no_voxels, volume_from_reader
from .entry_format import DamagedEntryError, read_header

_INDEX_TYPES: dict[str, Any] = {"VoxelIndex": VoxelIndex, "RegionIndex": RegionIndex}


def open_entry(path: str) -> Entry:
    stamp = stamp_of(os.stat(path))
    if not stamp[0]:
        raise DamagedEntryError(f"{path} is empty.")
    return _opened(path, stamp)


@lru_cache(maxsize=MAX_OPEN_FILES)
def _opened(path: str, stamp: Stamp) -> Entry:
    return Entry(path, stamp)


class Entry(Decoder):
    """One stored sample. Values that a cropper consumes are handed over in place; all others are loaded."""

    def __init__(self, path: str, stamp: Stamp) -> None:
        self._path, self._stamp = path, stamp
        header = read_header(path, mapped_file(path, stamp))
        self.sources = header["sources"]
        self._tree = header["sample"]
        self._in_place: dict[Hashable, Any] = {}

    def sample(self, cropped: Collection[Hashable], consumed: Collection[Hashable], keep_volumes: bool) -> Any:
        """The sample, with Volumes at the `cropped` keys (None for a bare array) and mapped `consumed` indices.

        What was a Volume when it was stored stays one if `keep_volumes`.
        """

        def value(key: Hashable, node: Any) -> Any:
            tag = node[0] if isinstance(node, list) else None
            is_array = tag in ("tensor", "ndarray") and "offset" in node[1] and len(node[1]["shape"]) > 1
            if (is_array and key in cropped) or (tag == "volume" and keep_volumes):
                make = self._volume
            elif key in consumed:
                make = self._indices
            else:
                return self.decode(node)
            if (key, make.__name__) not in self._in_place:
                self._in_place[key, make.__name__] = make(node)
            return self._in_place[key, make.__name__]

        if not (isinstance(self._tree, list) and self._tree[0] == "dict"):
            return value(None, self._tree)
        items = ((self.decode(key), node) for key, node in self._tree[1:])
        return {key: value(key, node) for key, node in items}

    def decode(self, node: Any) -> Any:
        match node:
            case ["volume", _]:
                return self._volume(node).load()
            case ["index", name, state]:
                return self._index(name, super().decode(state))
            case ["dense_index", tensor, grid]:
                indices = super().decode(tensor)
                setattr(indices, GRID_ATTRIBUTE, super().decode(grid))
                return indices
        return super().decode(node)

    def array(self, node: dict[str, Any]) -> np.ndarray:
        if "offset" not in node:
            return super().array(node)
        return self._reader(node).read(tuple(slice(0, length) for length in node["shape"]))

    def _reader(self, node: dict[str, Any]) -> Any:
        place = (tuple(node["shape"]), self._path, self._stamp, node["offset"])
        return BloscReader(*place) if "blosc2" in node else MappedReader(*place, node["dtype"], fortran=False)

    def _volume(self, node: list[Any]) -> Volume:
        tag, array, dtype, *rest = node[1] if node[0] == "volume" else node
        reader: Reader = self._reader(array)
        device, header = rest or ("cpu", None)
        header = self.with_header(no_voxels(len(reader.shape)), header)
        dtype = named_dtype(dtype) if tag == "tensor" else torch_dtype(dtype)
        return volume_from_reader(reader, dtype, torch.device(device), header)

    def _indices(self, node: Any) -> Any:
        match node:
            case ["list" | "tuple", [*_], *_]:
                return [self._indices(item) for item in node[1:]]
            case ["index", name, ["dict", *items]]:
                return self._index(name, {key: self._mapped(item) for key, item in items})
            case ["dense_index", tensor, grid]:
                return MappedIndices(self.array(tensor[1]), self.decode(grid))
            case ["tensor", array, *_]:
                return self.array(array)
        return self._mapped(node)

    def _mapped(self, node: Any) -> Any:
        return self.array(node[1]) if isinstance(node, list) and node[0] == "ndarray" else self.decode(node)

    def _index(self, name: str, state: dict[str, Any]) -> Any:
        try:
            return from_state(_INDEX_TYPES[name], state)
        except ValueError as error:
            if error.__cause__ is None:  # a newer format, not damage
                raise
            raise DamagedEntryError(f"{self._path} is damaged: {error.__cause__}.") from error
