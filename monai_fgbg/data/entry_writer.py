"""Writing a sample as a patch cache entry."""

from __future__ import annotations

import json
import math
import zlib
from collections.abc import Mapping
from typing import Any, BinaryIO

import numpy as np
import torch
from monai.utils import TraceKeys

from .._core.arrays import numpy_dtype, plain, to_numpy
from .._core.codec import Encoder
from .._core.sample_object import stored_state
from ..index.blocks import BLOCK_VOXELS, plan_blocks, read_block, readable
from ..index.compact import CompactIndex
from ..index.dense import GRID_ATTRIBUTE
from ..volumes.formats.blosc import compress
from ..volumes.sources import Source, header_of
from ..volumes.volume import Volume
from .entry_format import ALIGNMENT, MAGIC, PREFIX, VERSION

INLINE_BYTES = 256
_INTEGERS = [np.iinfo(dtype) for dtype in (np.uint8, np.int8, np.uint16, np.int16, np.uint32, np.int32)]


def write_entry(file: BinaryIO, sample: Any, sources: Any, compressed: bool) -> None:
    file.write(bytes(PREFIX.size))
    tree = _EntryEncoder(file, compressed).sample(sample)
    header = json.dumps({"sources": sources, "sample": tree}, separators=(",", ":")).encode()
    offset = file.tell()
    file.write(header)
    file.seek(0)
    file.write(PREFIX.pack(MAGIC, VERSION, offset, len(header), zlib.crc32(header)))


class _EntryEncoder(Encoder):
    """Puts large arrays in the file, and only their place in the tree."""

    def __init__(self, file: BinaryIO, compressed: bool) -> None:
        self._file = file
        self._compressed = compressed

    def sample(self, sample: Any) -> Any:
        if not isinstance(sample, Mapping):
            return self._top_level(sample)
        items = []
        for key, value in sample.items():
            try:
                items.append([self.encode(key), self._top_level(value)])
            except TypeError as error:
                raise TypeError(
                    f"Cannot cache the key {key!r}: {error}. Turn it into arrays, numbers, strings, lists or dicts, "
                    "or add it after the first random transform."
                ) from error
        return ["dict", *items]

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
        if isinstance(value, CompactIndex):
            return ["index", type(value).__name__, self.encode(stored_state(value))]
        if isinstance(value, torch.Tensor) and hasattr(value, GRID_ATTRIBUTE):
            return ["dense_index", super().encode(value), self.encode(getattr(value, GRID_ATTRIBUTE))]
        return super().encode(value)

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
        grain = source._grain() if isinstance(source, Volume) else None
        blocks = plan_blocks(shape[1:], 8 * BLOCK_VOXELS, grain)
        dtype = smallest_dtype((to_numpy(read_block(source, window)) for _, window in blocks), dtype)
        node = self._begin(dtype, shape)
        values = ((start, window, to_numpy(read_block(source, window))) for start, window in blocks)
        if self._compressed:
            frame = compress(shape, dtype, ((window, block) for _, window, block in values))
            self._file.write(frame)
            return node | {"blosc2": len(frame)}
        for start, _, block in values:
            for number, channel in enumerate(block):
                self._file.seek(node["offset"] + (number * math.prod(shape[1:]) + start) * dtype.itemsize)
                self._file.write(np.ascontiguousarray(channel, dtype).data)
        return node


def smallest_dtype(blocks: Any, dtype: np.dtype) -> np.dtype:
    """The narrowest integer dtype that gives back every value of `blocks` bit for bit, or else `dtype`."""
    dtype = dtype.newbyteorder("=")
    fitting = [info for info in _INTEGERS if info.dtype.itemsize < dtype.itemsize]
    for block in blocks if fitting else ():
        low, high = block.min().item(), block.max().item()
        fitting = [info for info in fitting if info.min <= low and high <= info.max]
        if not fitting:
            return dtype
        if dtype.kind == "f":
            restored = block.astype(fitting[0].dtype).astype(dtype)
            if not (np.array_equal(restored, block) and np.array_equal(np.signbit(restored), np.signbit(block))):
                return dtype
    return fitting[0].dtype if fitting else dtype
