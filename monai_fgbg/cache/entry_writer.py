"""Writing a sample as a patch cache entry."""

from __future__ import annotations

import base64
import json
import math
import mmap
import zlib
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, BinaryIO

import numpy as np
import torch
from monai.utils import TraceKeys

from .._core.arrays import numpy_dtype, plain, to_numpy
from .._core.codec import Encoder
from .._core.limits import MAX_JSON_DEPTH, require_scannable, require_shallow
from .._core.sample_object import stored_state
from .._core.urls import secrets_in, without_secrets
from ..index.blocks import BLOCK_VOXELS, plan_blocks, read_block, readable
from ..index.compact import CompactIndex
from ..index.dense import GRID_ATTRIBUTE
from ..index.packed import can_pack, packed_arrays
from ..volumes.formats.blosc import compress
from ..volumes.narrow_dtypes import smallest_dtype
from ..volumes.sources import Source, header_of
from ..volumes.volume import Volume
from .entry_format import (
    ALIGNMENT,
    MAGIC,
    PREFIX,
    VERSION,
    checksum_of,
    frame_checksum,
    hiding,
    record_dtype,
    stored_arrays,
    with_strings,
)
from .slides import is_slide

INLINE_BYTES = 256


def write_entry(
    file: BinaryIO,
    sample: Any,
    sources: Any,
    compressed: bool,
    links: bool = True,
    secrets: Sequence[str] | None = None,
    **facts: Any,
) -> None:
    """Write a sample to `file` as an entry of the patch cache.

    `file` must be open for reading too. With `links`, slides stay in their files. `facts` go in the header.
    The `secrets` of the case's URLs are left out. If that is None, the file must be a private one.
    """
    file.write(bytes(PREFIX.size))
    encoder = _EntryEncoder(file, compressed, links)
    tree = encoder.sample(
        require_shallow(sample, f"Cannot cache a sample that is nested past the limit of {MAX_JSON_DEPTH} levels.")
    )
    if secrets:
        tree = with_strings(tree, partial(hiding, secrets))
    if secrets is not None and (urls := [url for url in encoder.linked if not set(secrets_in(url)) <= set(secrets)]):
        raise ValueError(
            f"The entry would hold a password or a token for {without_secrets(urls[0])}. Put that URL into the case, "
            "or give the credentials to fsspec's configuration."
        )
    facts |= {"has_links": True} if encoder.linked else {}
    offset = file.tell()
    file.flush()
    # The channels of a volume are written in turns, so their checksum is taken from the file.
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        checksums = {array["offset"]: checksum_of(data, array) for array in stored_arrays(tree)}
    fields = {"sources": sources, **facts, "checksums": checksums, "sample": tree}
    header = json.dumps(fields, separators=(",", ":")).encode()
    file.write(header)
    file.seek(0)
    file.write(PREFIX.pack(MAGIC, VERSION, offset, len(header), zlib.crc32(header)))


class _EntryEncoder(Encoder):
    """Puts large arrays in the file, and only their place in the tree."""

    def __init__(self, file: BinaryIO, compressed: bool, links: bool) -> None:
        self._links = links
        self.linked: list[str] = []  # the paths and URLs of slides
        self._file = file
        self._compressed = compressed

    def sample(self, sample: Any) -> Any:
        if not isinstance(sample, Mapping):
            return self._top_level(sample)
        items = []
        for key, value in sample.items():
            try:
                is_linked = self._links and is_slide(value, sample)
                items.append([self.encode(key), self._link(value) if is_linked else self._top_level(value)])
            except TypeError as error:
                raise TypeError(
                    f"Cannot cache the key {key!r}: {error}. Turn it into arrays, numbers, strings, lists or dicts, "
                    "or add it after the first random transform."
                ) from error
        return ["dict", *items]

    def _link(self, slide: Volume) -> list[Any]:
        reader = slide._reader.state()
        self.linked += [part.get("url") or part.get("path", "") for part in reader.get("parts", [reader])]
        state = stored_state(slide) | {"reader": _without_inodes(reader)}
        return ["link", Encoder().encode(state)]

    def _top_level(self, value: Any) -> Any:
        """Only these can be cropped, so only these are worth narrowing and compressing."""
        if isinstance(value, torch.Tensor) and value.ndim > 1 and not value.is_complex():
            return self.tensor(value, self._voxels(value), value)
        if isinstance(value, np.ndarray) and value.ndim > 1 and value.dtype.kind in "biuf":
            return ["ndarray", self._voxels(value), value.dtype.str]
        return self.encode(value)

    def encode(self, value: Any) -> Any:
        if isinstance(value, Volume):
            return ["volume", self.tensor(value, self._voxels(value), header_of(value))]
        if can_pack(value):
            return ["index_list", self.encode(value[0]._grid_state()), *map(self.array, packed_arrays(value))]
        if type(value) is dict and len(small := [key for key, item in value.items() if _is_small_array(item)]) > 3:
            return self._with_packed_arrays(value, small)
        if isinstance(value, CompactIndex):
            return ["index", type(value).__name__, self.encode(stored_state(value))]
        if isinstance(value, torch.Tensor) and hasattr(value, GRID_ATTRIBUTE):
            return ["dense_index", super().encode(value), self.encode(getattr(value, GRID_ATTRIBUTE))]
        return super().encode(value)

    def _with_packed_arrays(self, value: dict[Any, Any], small: list[Any]) -> list[Any]:
        """A file header is dozens of tiny arrays, which are decoded far faster as the fields of one record."""
        layout = json.dumps([[value[key].dtype.str, value[key].shape] for key in small], separators=(",", ":"))
        record = np.zeros((), record_dtype(layout))
        for name, key in zip(record.dtype.names or (), small):
            record[name] = value[key]
        items = (
            [self.encode(key)] if key in small else [self.encode(key), self.encode(item)] for key, item in value.items()
        )
        return ["record_dict", layout, base64.b64encode(record.tobytes()).decode(), *items]

    def trace(self, records: Any) -> Any:
        """Object ids mean nothing in another process, and would make `Invertd` refuse the trace."""
        if isinstance(records, dict):
            return {key: TraceKeys.NONE if key == TraceKeys.ID else self.trace(item) for key, item in records.items()}
        return [self.trace(item) for item in records] if isinstance(records, list) else records

    def array(self, array: np.ndarray) -> dict[str, Any]:
        if array.nbytes <= INLINE_BYTES or array.dtype.kind not in "biuf":
            return super().array(array)
        node = self._begin(array.dtype, array.shape)
        self._file.write(np.ascontiguousarray(array).data)
        return node

    def _begin(self, dtype: np.dtype, shape: tuple[int, ...]) -> dict[str, Any]:
        self._file.write(bytes(-self._file.tell() % ALIGNMENT))
        return {"dtype": dtype.str, "shape": list(shape), "offset": self._file.tell()}

    def _voxels(self, data: Source) -> dict[str, Any]:
        source = readable(data)
        shape = tuple(source.shape)
        dtype = source.dtype if isinstance(source, np.ndarray) else numpy_dtype(plain(source).dtype)
        if not math.prod(shape):
            return self.array(np.empty(shape, dtype))
        require_scannable(shape, source if isinstance(source, Volume) else "an array")
        grain = source._grain() if isinstance(source, Volume) else None
        blocks = plan_blocks(shape[1:], 8 * BLOCK_VOXELS, grain)
        dtype = smallest_dtype((to_numpy(read_block(source, window)) for _, window in blocks), dtype)
        node = self._begin(dtype, shape)
        values = ((start, window, to_numpy(read_block(source, window))) for start, window in blocks)
        if self._compressed:
            frame = compress(shape, dtype, ((window, block) for _, window, block in values))
            self._file.write(frame)
            return node | {"blosc2": len(frame), "ends": frame_checksum(frame)}
        for start, _, block in values:
            for number, channel in enumerate(block):
                self._file.seek(node["offset"] + (number * math.prod(shape[1:]) + start) * dtype.itemsize)
                self._file.write(np.ascontiguousarray(channel, dtype).data)
        return node


def _is_small_array(value: Any) -> bool:
    return type(value) is np.ndarray and value.dtype.kind in "biuf" and 0 < value.nbytes <= INLINE_BYTES


def _without_inodes(reader: dict[str, Any]) -> dict[str, Any]:
    """They differ between the machines that mount a file."""
    parts = {"parts": list(map(_without_inodes, reader["parts"]))} if "parts" in reader else {}
    return reader | parts | {name: (*reader[name][:2], 0) for name in reader if name.endswith("stamp")}
