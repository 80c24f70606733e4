"""Reading a patch cache entry. Opening one is cheap, so that a fetch costs the same however many there are."""

from __future__ import annotations

import base64
import mmap
import os
from collections.abc import Collection, Hashable, Mapping
from functools import lru_cache
from typing import Any, BinaryIO

import numpy as np
import torch

from .._core.arrays import torch_dtype
from .._core.codec import Decoder, named_dtype
from .._core.sample_object import NewerFormatError, from_state
from ..index.compact import stored_grid
from ..index.dense import GRID_ATTRIBUTE, MappedIndices
from ..index.packed import PackedIndices
from ..index.region_index import RegionIndex
from ..index.voxel_index import VoxelIndex
from ..volumes.formats.blosc import BloscReader
from ..volumes.formats.mapped import MAX_OPEN_FILES, MappedReader, holding, mapped_file, open_map
from ..volumes.formats.reader import Reader, Stamp, stamp_of
from ..volumes.header import no_voxels
from ..volumes.volume import Volume, volume_from_reader
from .entry_format import (
    DamagedEntryError,
    checksum_of,
    frame_checksum,
    read_header,
    record_dtype,
    require_intact,
    stored_arrays,
    taking_errors_for_damage,
)

_INDEX_TYPES: dict[str, Any] = {"VoxelIndex": VoxelIndex, "RegionIndex": RegionIndex}
_MAX_REMEMBERED = 1 << 18
_sound_indices: set[int] = set()  # hashes of the places of indices whose checksums this process has compared


def open_entry(path: str, status: os.stat_result | None = None) -> Entry:
    """The entry in the file at `path`, of any format version. `status` is that of the file, if the caller has it."""
    stamp = stamp_of(status or os.stat(path))
    if not stamp[0]:
        raise DamagedEntryError(f"{path} is empty.", path)
    data = open_map(path, stamp)
    return _format_1(path, stamp) if data[8:12] == b"\1\0\0\0" else Entry(path, stamp)


def open_unpublished(file: BinaryIO, path: str) -> Entry:
    """The entry that was just written to `file`, which is about to be renamed to `path`."""
    file.flush()
    stamp = stamp_of(os.fstat(file.fileno()))
    return Entry(path, stamp, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


def close_idle_maps() -> None:
    """Close the maps that are only kept for later reads. Windows neither replaces nor removes a file that is mapped."""
    _format_1.cache_clear()
    open_map.cache_clear()


@lru_cache(maxsize=MAX_OPEN_FILES)
def _format_1(path: str, stamp: Stamp) -> Entry:
    """Its indices have no checksums, and checking them in full takes milliseconds."""
    return Entry(path, stamp)


class Entry(Decoder):
    """One stored sample. Values that a cropper consumes are handed over in place; all others are loaded."""

    def __init__(self, path: str, stamp: Stamp, data: mmap.mmap | None = None) -> None:
        self.path, self.stamp = path, stamp
        self._data = holding(data or open_map(path, stamp), path, stamp)
        self.header = read_header(path, self._data)
        self.tree = self.header.pop("sample")
        self._in_place: dict[Hashable, Any] = {}

    def require_intact(self, node: Any = None, checksums: Mapping[str, int] | None = None) -> None:
        """Compare the arrays below `node`, or all arrays, with the `checksums` in the header, or with these."""
        arrays = stored_arrays(self.tree if node is None else node)
        require_intact(
            self.path, mapped_file(self.path, self.stamp), arrays, checksums or self.header.get("checksums", {})
        )

    def checksums(self) -> dict[str, int]:
        return {str(array["offset"]): checksum_of(self._data, array) for array in stored_arrays(self.tree)}

    def sample(self, cropped: Collection[Hashable], consumed: Collection[Hashable], keep_volumes: bool) -> Any:
        """The sample, with Volumes at the `cropped` keys (None for a bare array) and mapped `consumed` indices.

        What was a Volume when it was stored stays one if `keep_volumes`.
        """

        def value(key: Hashable, node: Any) -> Any:
            tag = node[0] if isinstance(node, list) else None
            is_array = tag in ("tensor", "ndarray") and "offset" in node[1] and len(node[1]["shape"]) > 1
            if (is_array and key in cropped) or (tag in ("volume", "link") and keep_volumes):
                make = self._volume
            elif key in consumed:
                make = self._indices
            else:
                return self.decode(node)
            if (key, make.__name__) not in self._in_place:
                self._in_place[key, make.__name__] = make(node)
            return self._in_place[key, make.__name__]

        with taking_errors_for_damage(self.path):
            if not (isinstance(self.tree, list) and self.tree[0] == "dict"):
                return value(None, self.tree)
            items = ((self.decode(key), node) for key, node in self.tree[1:])
            return {key: value(key, node) for key, node in items}

    def decode(self, node: Any) -> Any:
        if type(node) is not list:
            return node
        match node[0]:
            case "record_dict":
                record = np.frombuffer(bytearray(base64.b64decode(node[2])), record_dtype(node[1])).reshape(())
                arrays = map(record.__getitem__, record.dtype.names or ())
                return {
                    key if type(key) is str else self.decode(key): self.decode(item[0]) if item else next(arrays)
                    for key, *item in node[3:]
                }
            case "volume" | "link":
                return self._volume(node).load()
            case "index":
                return self._index(node, self.decode(node[2]))
            case "index_list":
                self._require_sound(node)
                return list(PackedIndices(stored_grid(self.decode(node[1])), *map(np.array, map(self.array, node[2:]))))  # type: ignore[call-overload]
            case "dense_index":
                indices = self.decode(node[1])
                setattr(indices, GRID_ATTRIBUTE, self.decode(node[2]))
                return indices
        return Decoder.decode(self, node)

    def array(self, node: dict[str, Any]) -> np.ndarray:
        if "offset" not in node:
            return super().array(node)
        if "blosc2" not in node:
            return np.ndarray(node["shape"], node["dtype"], self._data, node["offset"])
        return self.reader(node).read(tuple(slice(0, length) for length in node["shape"]))

    def reader(self, node: dict[str, Any]) -> Any:
        place = (tuple(node["shape"]), self.path, self.stamp, node["offset"])
        if "blosc2" not in node:
            return MappedReader(*place, node["dtype"], fortran=False)
        frame = memoryview(self._data)[node["offset"] : node["offset"] + node["blosc2"]]
        if "ends" in node and frame_checksum(frame) != node["ends"]:
            raise DamagedEntryError(f"{self.path} is damaged: a Blosc2 frame does not match its checksum.", self.path)
        return BloscReader(*place)

    def _volume(self, node: list[Any]) -> Volume:
        if node[0] == "link":
            return from_state(Volume, self.decode(node[1]))
        tag, array, dtype, *rest = node[1] if node[0] == "volume" else node
        reader: Reader = self.reader(array)
        device, header = rest or ("cpu", None)
        header = self.with_header(no_voxels(len(reader.shape)), header)
        dtype = named_dtype(dtype) if tag == "tensor" else torch_dtype(dtype)
        return volume_from_reader(reader, dtype, torch.device(device), header)

    def _indices(self, node: Any) -> Any:
        match node:
            case ["index_list", grid, *arrays]:
                self._require_sound(node)
                return PackedIndices(stored_grid(self.decode(grid)), *map(self.array, arrays))
            case ["list" | "tuple", [*_], *_]:
                return [self._indices(item) for item in node[1:]]
            case ["index", _, ["dict", *items]]:
                return self._index(node, {key: self._mapped(item) for key, item in items})
            case ["dense_index", tensor, grid]:
                return MappedIndices(self.array(tensor[1]), self.decode(grid))
            case ["tensor", array, *_]:
                return self.array(array)
        return self._mapped(node)

    def _mapped(self, node: Any) -> Any:
        return self.array(node[1]) if isinstance(node, list) and node[0] == "ndarray" else self.decode(node)

    def _require_sound(self, node: list[Any]) -> None:
        first = next(stored_arrays(node), None)
        if first is not None and (place := hash((self.path, self.stamp, first["offset"]))) not in _sound_indices:
            self.require_intact(node)
            if len(_sound_indices) >= _MAX_REMEMBERED:
                _sound_indices.clear()
            _sound_indices.add(place)

    def _index(self, node: list[Any], state: dict[str, Any]) -> Any:
        kind = _INDEX_TYPES[node[1]]
        damage = None
        if self.header["version"] > 1:
            try:
                self._require_sound(node)
                return from_state(kind, {**state, "trusted": True})
            except DamagedEntryError as error:
                damage = error
        try:
            index = from_state(kind, state)  # its own checks can say what is wrong
        except NewerFormatError:
            raise
        except ValueError as error:
            raise DamagedEntryError(f"{self.path} is damaged: {error.__cause__}.", self.path) from error
        if damage:
            raise damage
        return index
