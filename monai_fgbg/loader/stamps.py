"""The stamp of a case: a value that stays equal for as long as nobody changes the case or the files that it names."""

from __future__ import annotations

import os
import stat
import time
import zlib
from collections.abc import Container, Hashable, Iterator, Mapping
from enum import Enum
from numbers import Number
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor

from .._core.arrays import plain
from .._core.file_states import last_change
from .._core.interop import edit_count, meta_state
from ..cache.fingerprint import digest
from ..index.compact import CompactIndex
from ..volumes.formats.companions import files_in, with_companions
from ..volumes.formats.zarr import is_zarr
from ..volumes.volume import Volume

_BY_VALUE = (type(None), Number, bytes, Enum, slice, range, np.generic, np.dtype, torch.dtype, torch.device)
_TICK_SECONDS, _COARSE_TICK_SECONDS = 0.02, 2.0  # of the clocks by which file systems date a change


class UncheckableError(Exception):
    """A case holds something whose changes we cannot see. The message says what."""


class Same:
    """Equals another that holds the very same `value`. Holding it keeps its id from being used again."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Same) and other.value is self.value


def stamp_of(case: Any, read_keys: Container[Hashable] | None, is_thorough: bool) -> list[object]:
    """Folders count only at `read_keys`, or at any key if that is None, since others may be for results.

    A stamp that `is_thorough` reads every voxel in memory, and misses nothing. Any other misses writes through NumPy.
    """
    stamp: list[object] = []
    for key, value in case.items() if isinstance(case, Mapping) else [(None, case)]:
        stamp += key, *_marks(value, read_keys is None or key is None or key in read_keys, is_thorough)
    return stamp


def _marks(value: Any, is_read: bool, is_thorough: bool) -> Iterator[object]:
    if isinstance(value, (str, os.PathLike)):
        yield (name := os.fspath(value))
        if is_thorough and is_read and "://" in name:
            raise UncheckableError("a URL")
        for path in with_companions(os.path.expanduser(name)):
            yield _of_path(path, is_read, is_thorough)
    elif isinstance(value, _BY_VALUE):
        yield repr(value)  # which also equals itself for NaN
    elif isinstance(value, (Mapping, list, tuple)):
        yield type(value), [*value] if isinstance(value, Mapping) else len(value)
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _marks(item, is_read, is_thorough)
    else:
        yield Same(value)
        if is_thorough:
            yield from _contents(value, is_read)
        elif isinstance(value, torch.Tensor):
            yield edit_count(value)


def _contents(value: Any, is_read: bool) -> Iterator[object]:
    if isinstance(value, MetaTensor):
        yield digest(meta_state(value))
    if isinstance(value, np.ndarray) and value.dtype.hasobject:
        yield from _marks(value.tolist(), is_read, True)
    elif isinstance(value, (np.ndarray, torch.Tensor)):
        yield _checksum(value)
    elif isinstance(value, Volume) and (voxels := value._in_memory()) is not None:
        yield _checksum(voxels)
    elif isinstance(value, Volume) and (name := value.meta.get("filename_or_obj")):
        yield from _marks(name, True, True)
    elif is_read and not isinstance(value, CompactIndex):  # the front passes on any other as it is
        raise UncheckableError(f"a {type(value).__name__}")


def _checksum(array: Any) -> tuple[object, ...]:
    form = tuple(array.shape), str(array.dtype)
    if isinstance(array, torch.Tensor):
        voxels = plain(array).detach().cpu()
        array = (voxels.view(torch.int16) if voxels.dtype is torch.bfloat16 else voxels).numpy()
    return *form, zlib.crc32(array.ravel("K").view(np.uint8))


def _of_path(path: str, is_read: bool, is_thorough: bool) -> object:
    try:
        status = os.stat(path)
        if not stat.S_ISDIR(status.st_mode):
            return _of_file(status)
        if is_read and (is_thorough or not is_zarr(path)):  # which may have millions of chunks
            return [(name, _of_file(os.stat(file))) for name, file in files_in(path)]
    except (OSError, ValueError):  # most strings are not paths
        pass
    return None


def _of_file(status: os.stat_result) -> tuple[int, ...]:
    """A second change within one tick of the clock would leave all of these as they are, so that tick is waited out."""
    tick = _TICK_SECONDS if (changed := last_change(status)) % 10**9 else _COARSE_TICK_SECONDS
    if 0 <= (age := time.time() - changed / 1e9) < tick:
        time.sleep(tick - age)
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
